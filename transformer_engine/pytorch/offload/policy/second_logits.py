"""Foresees a loss that compares a model's logits with a teacher's, and so needs more memory."""

import torch

_PADDING = 1.1  # by which two heads for one vocabulary may differ


class SecondLogits:
    """Owns what a model's passes have shown of whether it is its own teacher.

    The logits are made lazy or not before the loss is seen, and often before the teacher has run.
    """

    def __init__(self) -> None:
        self.has_labels = False  # the running forward was given some, so has a loss of its own
        self._last: tuple[int, bool] | None = None  # the tokens of a pass, and if it trained
        self._in_this_step = self._in_the_last_step = False

    def record_pass(self, tokens: int) -> None:
        trains = torch.is_grad_enabled()
        self._in_this_step |= self._last == (tokens, not trains)
        is_an_evaluation = self.has_labels and not trains
        self._last = None if is_an_evaluation else (tokens, trains)

    def after_step(self) -> None:
        self._in_the_last_step, self._in_this_step, self._last = self._in_this_step, False, None

    def are_expected(self, vocabulary: int, others: list[int], has_untried_adapters: bool) -> bool:
        """``others`` are the vocabularies of the device's other models, or 0 before they run."""
        if any(not other or 1 / _PADDING < vocabulary / other < _PADDING for other in others):
            return True
        may_turn_them_off = has_untried_adapters and not self.has_labels
        return self._in_this_step or self._in_the_last_step or may_turn_them_off
