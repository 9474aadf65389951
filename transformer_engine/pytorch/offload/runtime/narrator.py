"""Tells the user how the first steps are getting on, and then where everything has settled."""

import logging
from typing import NamedTuple

from ..._torch import private
from ..params.offloader import LayeredModel
from ..params.transfer_queue import TransferQueue
from ..platform import terminal
from ..platform.notices import log as logger
from ..policy.fitting import Fitting
from ..policy.step_clock import TimedStep
from ..report import summary, whereabouts
from ..report.whereabouts import Places, Whereabouts
from ..stores.disk_meter import Traffic
from ..tensors.log import PassLog

_SLOW_STEPS = 2  # the first measures, and the second times its plan and pins what that needs
_MOST_SHOWN = 256  # passes, for a loop in which no step ever seems to end
_MATERIAL = 0.1  # of all the weights, gradients and state, that have gone to another place


class _News(NamedTuple):
    """A line that lacks only its step's time, which the device may have yet to reach."""

    where: Whereabouts
    step: TimedStep
    disk: Traffic


class Narrator:
    """Owns one model's progress bar, and what it has said of the plan. It never waits.

    It also tells the step's clock of each pass. A context has no model and says nothing, since it
    is never told that a forward has ended.
    """

    def __init__(
        self, model: LayeredModel | None, fitting: Fitting | None, queue: TransferQueue
    ) -> None:
        self.shows_layers = False  # in the latest pass
        self._layers = 0 if model is None else len(model.layers)
        self._fitting = fitting if fitting is not None and fitting.may_offload_state else None
        self._queue = queue
        self._wait = terminal.Wait()  # a whole step's
        self._name = ""  # of the latest pass
        self._passes = self._step = 0
        self._is_measuring = False
        self._news: _News | None = None
        self._told: Places | None = None
        self._told_ways: set[tuple[bool, ...]] = set()
        self._considered: object = None  # the latest plan that has been compared with those

    # Progress

    def begin_pass(self, previous: PassLog | None) -> None:
        if not self._layers:
            return
        self._passes += 1
        step, microbatch = self._passes, 1
        if (fitting := self._fitting) is not None:
            clock = fitting.clock
            if self._has_stepped_unheard(fitting):
                fitting.end_step(by_an_optimizer=False)
            if clock.is_between_steps and previous is not None:
                self._consider(fitting, previous)
            clock.begin_pass(fitting.input.tokens)
            step, microbatch = clock.number, clock.backwards + 1
            self._tell()
        if step != self._step:
            self._wait.close()
            self._wait, self._step = terminal.Wait(), step
        self._name = f"step {step}" + f", microbatch {microbatch}" * (microbatch > 1)
        self._is_measuring = False
        is_early = step <= _SLOW_STEPS and self._passes <= _MOST_SHOWN
        self.shows_layers = is_early and terminal.is_watched()

    def begin_layer(self, index: int, is_measuring: bool) -> None:
        if is_measuring and self._layers and not self._is_measuring:
            self._is_measuring, self.shows_layers = True, terminal.is_watched()
        if self.shows_layers:
            self._show("forward", index + 1, max(index + 1, self._layers))

    def reach_in_backward(self, index: int, layers: int) -> None:
        self._show("backward", layers - index, layers)

    def pause(self) -> None:
        """Takes the bar away, since the program is about to get control."""
        self._wait.close()

    def end_backward(self) -> None:
        self.pause()
        if self._fitting is not None:
            self._fitting.clock.end_backward(self._is_measuring)
            self._tell()

    def _show(self, direction: str, done: int, total: int) -> None:
        self._wait.title = f"{'measuring ' * self._is_measuring}{self._name}, {direction}"
        self._wait.open()
        self._wait.advance(done, total)

    @staticmethod
    def _has_stepped_unheard(fitting: Fitting) -> bool:
        """A loop with no optimizer of torch's shows where its steps end by clearing gradients."""
        clock = fitting.clock
        if clock.knows_an_optimizer or clock.is_between_steps or not clock.backwards:
            return False
        with private.no_torch_function():
            tensors = fitting.offloader.tensors
            return all(t.grad is None for t in tensors if t.requires_grad and t.is_leaf)

    # The plan

    def _consider(self, fitting: Fitting, log: PassLog) -> None:
        """Takes the step that has ended for news, if it is settled and unlike any that was told."""
        step = fitting.clock.latest
        if step is None or not step.is_settled or not log.is_audited or log.step is None:
            return
        disk = fitting.offloader.resources.stores.meter.in_a_step
        plan = fitting.stepped_plan.decisions, bool(disk.written)
        if plan == self._considered or plan[0] != fitting.plan.decisions or not _has_listener():
            return
        self._considered, where = plan, whereabouts.count(log, fitting, self._queue)
        way = fitting.plan.keeps_everything, log.step.tiles_layers, bool(where.total.disk)
        moved = sum(abs(new - old) for new, old in zip(where.state, self._told or where.state))
        if way not in self._told_ways or moved > 2 * _MATERIAL * sum(where.state):
            self._told_ways.add(way)
            self._told, self._news = where.state, _News(where, step, disk)

    def _tell(self) -> None:
        if (news := self._news) is None:
            return
        seconds = self._queue.device.seconds_if_over(news.step.began, news.step.ended)
        if seconds is not None:
            self._news, line = None, summary.one_line(news.where, news.step, seconds, news.disk)
            logger.info(terminal.PREFIX + line)
            terminal.say(line)


def _has_listener() -> bool:
    return terminal.is_watched() or logger.isEnabledFor(logging.INFO)
