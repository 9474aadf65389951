"""Says what would make a job faster, going by where its time went and what is set already."""

from collections.abc import Iterator
from typing import NamedTuple

from ....common.sizes import GIB, format_bytes
from .whereabouts import Whereabouts

_WORTH_SAYING = 0.05  # of a step, spent waiting
_MUCH = 0.15  # of a step, spent on work that can only be made less
_UNUSED_SHARE = 0.2  # of the GPU. The margin takes half as much anyway.


class JobFacts(NamedTuple):
    """What advice goes by. The times are shares of a step."""

    where: Whereabouts
    waiting: float = 0  # for copies, in forward and backward
    recomputing: float = 0
    stepping: float = 0  # after the last backward, in clipping and the optimizer
    microbatches: int = 1
    is_settled: bool = True
    is_one_sequence: bool = False
    in_tiles: bool = False  # the layers
    has_exact_sums: bool = False  # of weights' gradients over those tiles
    disk_written: int = 0  # in a step
    unused_ram: int = 0  # that is free, and that a host_budget rules out
    unused_device: float = 0  # the share that a memory_budget rules out
    may_recompute: bool = True
    loosening: str = ""  # how to keep more activations, if the user has limited them
    has_warnings: bool = False


def advise(job: JobFacts) -> list[str]:
    """Returns whole sentences, of which there is always one."""
    if found := [*_on_the_disk(job), *_on_the_batch(job), *_on_the_arguments(job)]:
        return found
    where = job.where
    if not job.is_settled:
        return ["Run a few more steps, and ask again."]
    if job.has_warnings and job.waiting < _WORTH_SAYING:
        return ["See the warnings. Apart from those, there is nothing to do."]
    if not (where.total.offloaded or where.recomputed or job.in_tiles):
        return ["Nothing to do: no tensor of the layers is offloaded or recomputed."]
    if job.waiting < _WORTH_SAYING:
        return ["Nothing to do: a step spends almost no time waiting for copies."]
    return ["No setting is likely to help: the speed of the copies is the limit."]


def _on_the_disk(job: JobFacts) -> Iterator[str]:
    where, nbytes = job.where, job.where.total.disk
    if not nbytes or not (job.disk_written or job.waiting >= _WORTH_SAYING):
        return
    held = f"The disk holds {where.held_by('disk')}"
    if job.disk_written:
        held += f", and each step writes {format_bytes(job.disk_written)} to it"
    more = format_bytes(nbytes)
    if not where.has_gpu:
        if job.waiting + job.stepping >= _MUCH:
            yield f"{held}. Give offload_dir a folder on your fastest disk."
    elif job.unused_ram >= min(nbytes, GIB):
        usable = format_bytes(min(nbytes, job.unused_ram))
        yield f"Raise host_budget by {usable}, since that much more RAM is free. {held}."
    else:
        yield f"More RAM would help, up to {more} more. {held}."


def _on_the_batch(job: JobFacts) -> Iterator[str]:
    where = job.where
    streamed = {"weights": where.weights.offloaded, "gradients": where.gradients.offloaded}
    names = " and ".join(name for name, nbytes in streamed.items() if nbytes)
    if job.waiting >= _WORTH_SAYING and sum(streamed.values()) > where.activations.offloaded:
        why = f"The offloaded {names} are copied for each microbatch, however small it is"
        why += f", and waiting for that takes {job.waiting:.0%} of a step."
        if job.microbatches > 1:
            yield f"Use a larger batch with fewer gradient accumulation steps. {why}"
        else:
            yield f"Use a larger batch. {why}"
    elif job.recomputing >= _MUCH and not (names or job.is_one_sequence or job.loosening):
        yield (
            "Use a smaller batch with more gradient accumulation steps, so that more of its "
            f"activations fit. Recomputing them takes {job.recomputing:.0%} of a step."
        )
    if job.stepping >= _MUCH and where.optimizer_state.offloaded:
        yield (
            "Train on more tokens between two steps of the optimizer, or use one with less state. "
            f"Its step takes {job.stepping:.0%} of the time, since "
            f"{format_bytes(where.optimizer_state.offloaded)} of state is copied in and out."
        )


def _on_the_arguments(job: JobFacts) -> Iterator[str]:
    stepping = job.stepping * bool(job.where.optimizer_state.offloaded)
    if job.waiting + job.recomputing + stepping >= _WORTH_SAYING or job.in_tiles:
        if job.unused_device >= _UNUSED_SHARE:
            yield f"Raise memory_budget, which leaves {job.unused_device:.0%} of the GPU unused."
        if job.loosening:
            yield f"If memory allows, {job.loosening}, so that more activations are kept."
    if job.waiting >= _MUCH and not job.may_recompute and job.where.activations.offloaded:
        yield "Leave out recompute=False, since recomputing may be faster than these copies."
    if job.has_exact_sums:
        yield (
            "exact=False would be faster, if the gradients may be rounded differently. The layers "
            "run in tiles of tokens, and keeping their gradients' bits takes extra passes."
        )
