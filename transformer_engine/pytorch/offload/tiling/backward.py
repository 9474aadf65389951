"""The gradients of what was recorded, found by running each tile again under autograd."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._torch import autograd_state, data_assignments, kernel_settings
from . import shortcuts, sizes, sums
from .edits import SourceEdits
from .graph import Input, Op, RowValue, is_saved_by, ops_behind
from .host import Host, TileRequest
from .program import Program, run_op
from .rules import is_in_order
from .sums import ExactSums, RunningSums


def _passes_gradient_on(inp: Input) -> bool:
    return inp.requires_grad and inp.value is not None and not inp.value.is_watched


class Edit(NamedTuple):
    """Holds what a tensor has become since forward. See Note [Writes around tiles]."""

    values: Tensor  # of its memory
    new_data: Tensor | None


def _with_edits(
    program: Program, sources: Mapping[Input, tuple[Tensor, SourceEdits | None]]
) -> tuple[dict[Input, Tensor], dict[Input | RowValue, Edit]]:
    """Returns the sources as forward read them, and the edits that backward has to see."""
    tensors: dict[Input, Tensor] = {}
    edited: dict[Input | RowValue, Edit] = {}
    uses: dict[SourceEdits, list[Input]] = {}
    for inp in program.sources:
        tensors[inp], edits = sources[inp]
        if edits is not None:
            uses.setdefault(edits, []).append(inp)
    for edits, inputs in uses.items():
        saved = tensors[inputs[0]]
        is_saved = (is_saved_by(program.ops, inp) for inp in inputs)
        as_recorded, is_edited = edits.for_backward(saved, functools.partial(any, is_saved))
        tensors |= dict.fromkeys(inputs, as_recorded)
        edited |= dict.fromkeys(inputs if is_edited else (), Edit(saved, edits.new_data))
    values = [inp.value for op in program.ops for inp in op.inputs if inp.value is not None]
    for value in {*values, *program.targets}:
        if value.edits is not None and (now := value.edits.edited()) is not None:
            edited[value] = Edit(now, value.edits.new_data)
    return tensors, edited


class TiledBackward:
    """Takes the gradients of some values, its *roots*, to the *ends* of what was recorded.

    An end is an input that is a source, or a value that is watched. It owns the ends' gradients.
    """

    def __init__(
        self,
        roots: Mapping[RowValue, Tensor],
        sources: Mapping[Input, tuple[Tensor, SourceEdits | None]],
    ) -> None:
        self._program = program = Program(list(roots))
        tensors, self._edited = _with_edits(program, sources)
        self._roots = list(roots.values())
        self._matrices = program.as_matrices(tensors)
        live = ops_behind(roots, _passes_gradient_on)
        self.live = set(live)
        self._trained = [op for op in live if op.trained_weights]
        self._row_ends = {
            inp: op.rows if inp.value is None else inp.value.op.rows
            for op in live
            for inp in op.inputs
            if inp.requires_grad and inp.by_rows and not _passes_gradient_on(inp)
        }
        self._unread = shortcuts.UnreadProducts(program.ops, self.live)
        self._totals: dict[Input, Tensor] = {}

    def run(self, host: Host) -> dict[Input, Tensor]:
        """Returns the gradient of each end that got one. Rows' gradients may be matrices."""
        program = self._program
        program.check(self._matrices)
        host.checks.submit()
        if torch.is_grad_enabled():  # the graph that it builds would hold every tile anyway
            reason = "a second derivative through tiles adds up its terms in another order"
            host.trials.record_inexact(reason if host.is_exact else None)
            return self._run_whole()
        is_in_memory_order = all(map(is_in_order, self._roots))  # in which torch sums
        if self._edited or (host.is_exact and not is_in_memory_order):
            host.make_room(TileRequest(0, program.tile_bytes(program.total_rows)))
            return self._run_whole()
        pairs = zip(program.targets, self._roots)
        self._roots = [root.reshape(-1, value.width) for value, root in pairs]
        tiling, rounds = self._plan(host)
        for number, parts in enumerate([[]] if rounds is None else rounds):
            adder = (
                RunningSums(self._trained, self._matrices, self._totals)
                if rounds is None
                else ExactSums(parts, self._totals, program.skips_rows)
            )
            for tile in program.tiles(tiling.rows):
                arguments = tile, adder, number == 0, host
                kernel_settings.run_under(tiling.settings, self._run_tile, *arguments)
            adder.finish(self._matrices)
            host.after_tile()
        return self._totals

    def _run_whole(self) -> dict[Input, Tensor]:
        """Runs backward untiled, so each operation meets its recorded shapes and layouts."""
        ends: dict[Input, Tensor] = {}
        builds_graph = torch.is_grad_enabled()
        edited: list[tuple[Tensor, Edit]] = []

        def runner(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
            for place, inp in enumerate(op.inputs):
                operand, edit = operands[place], self._edited.get(inp.value or inp)
                if edit is not None and inp.value is None:
                    with torch.set_grad_enabled(builds_graph):
                        operand = operand.clone()
                operand = operand.reshape(*op.leading, inp.width) if inp.by_rows else operand
                if not inp.requires_grad:
                    operand = operand.detach()
                elif op in self.live and not _passes_gradient_on(inp):
                    is_linked = builds_graph and operand.requires_grad
                    operand = operand.view_as(operand) if is_linked else operand.detach()
                    ends[inp] = operand.requires_grad_()
                operands[place] = operand
                if edit is not None:
                    edited.append((operand, edit))
            results = run_op(op, operands, tile)
            for value, edit in self._edited.items():
                if isinstance(value, RowValue) and value.op is op:
                    edited.append((results[value.key[1]], edit._replace(new_data=None)))
            return results

        program = self._program
        with torch.enable_grad():
            targets = program.run(self._matrices, range(program.total_rows), runner)
            targets = [target.reshape(root.shape) for target, root in zip(targets, self._roots)]
        for tensor, edit in edited:
            tensor.data.copy_(edit.values.detach().reshape(tensor.shape))
        for tensor, edit in edited:
            if edit.new_data is not None:
                data_assignments.assign_unheard(tensor, edit.new_data.reshape(tensor.shape))
        found = autograd_state.gradients(targets, self._roots, list(ends.values()), builds_graph)
        return {inp: grad for inp, grad in zip(ends, found) if grad is not None}

    def _plan(self, host: Host) -> tuple[sizes.Tiling, list[list[sums.SumPart]] | None]:
        """Makes room, and returns the rounds of exact sums, or None for running sums."""
        trained, program = self._trained, self._program
        whole = sum(inp.width * inp.dtype.itemsize * r.count for inp, r in self._row_ends.items())
        weights = [inp for op in trained for inp in op.trained_weights]
        late = sum(inp.shape.numel() * inp.dtype.itemsize for inp in weights)
        whole += late
        gathered, summed = sums.whole_bytes(trained), RunningSums.bytes_for(trained)
        tiling = sizes.choose_tiling(program, host, whole, self.live)
        tile = program.tile_bytes(tiling.rows)
        if host.is_exact:
            parts = sizes.choose_parts(trained, host, whole + tile)
            least = max((sums.bytes_of([part]) for part in parts), default=0)
        elif summed < gathered:
            host.make_room(TileRequest(tile, whole + summed))
            return tiling, None
        else:  # few rows make exact sums the cheaper
            parts, least = [sums.SumPart(op, range(op.results[0][0])) for op in trained], gathered
        available = host.make_room(TileRequest(tile, whole, gathered, least, summed, late))
        return tiling, sums.rounds(parts, available)

    def _run_tile(
        self, tile: range, adder: ExactSums | RunningSums, is_first_round: bool, host: Host
    ) -> None:
        leaves: dict[Input, Tensor] = {}
        edges: dict[Op, object] = {}  # to the results whose gradients the adder wants

        def runner(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
            for place, inp in enumerate(op.inputs):
                if op in self.live and _passes_gradient_on(inp):
                    continue
                operands[place] = operands[place].detach()
                if inp in adder.leaves or (is_first_round and inp in self._row_ends):
                    leaves[inp] = operands[place].requires_grad_()
            if op in self._unread:
                results = [self._unread.stand_in(op, operands)]
            else:
                results = list(self._program.run_on_a_tile(op, operands, tile))
            if not host.device.is_accelerator:
                # glibc may put each tensor in new pages, so a tile could take as much as them all.
                host.trim()
                for node in filter(None, (result.grad_fn for result in results)):
                    node.register_prehook(lambda _: host.trim())
            if op in adder.ops:
                adder.take_operands(op, operands, op.rows.span(tile))
                if not results[0].requires_grad:
                    results[0] = results[0].detach().requires_grad_()
                edges[op] = get_gradient_edge(results[0])
            return results

        with torch.enable_grad():
            targets = self._program.run(self._matrices, tile, runner)
        host.after_tile()
        pairs = [
            (get_gradient_edge(target), root[value.op.rows.span(tile)])
            for value, target, root in zip(self._program.targets, targets, self._roots)
            if target.requires_grad
        ]
        del targets
        if not (pairs and (leaves or edges)):
            return
        outputs, given = zip(*pairs)
        found = autograd_state.gradients(outputs, given, [*leaves.values(), *edges.values()])
        for inp, gradient in zip(leaves, found):
            if gradient is not None and inp.by_rows:
                self._fill(inp, gradient, tile)
            elif gradient is not None and isinstance(adder, RunningSums):
                adder.take_weight_gradient(inp, gradient)
        for op, gradient in zip(edges, found[len(leaves) :]):
            if gradient is not None:
                adder.take_gradient(op, gradient, op.rows.span(tile))
        host.after_tile()

    def _fill(self, end: Input, gradient: Tensor, tile: range) -> None:
        rows = self._row_ends[end]
        if end not in self._totals:
            make = gradient.new_zeros if self._program.skips_rows else gradient.new_empty
            self._totals[end] = make(rows.count, end.width)
        self._totals[end][rows.span(tile)] = gradient
