"""Shows long waits, and single lines, to a person at a terminal or in a notebook.

A file or a pipe gets nothing, and neither does any rank but the first. The bar is drawn below any
of tqdm's, by the thread that does the work, from the host's clock. It never takes tqdm's lock: a
Ctrl-C can leave that held by the main thread, and backward's thread would then wait for ever.
"""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import torch

from ....common.sizes import format_bytes
from .weak import WeakList

_Item = TypeVar("_Item")
_SWITCH = "NVTE_OFFLOAD_PROGRESS"
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"
_LONG = 2.0  # seconds, before which a wait shows nothing
_BETWEEN_DRAWS = 0.1
_USUAL_COLUMNS, _BAR_COLUMNS = 80, 20
_UP = "\x1b[A"
_GONE = OSError, ValueError  # from a terminal that has been closed, which must not end a run
PREFIX = "Offloading: "


def is_watched() -> bool:
    """Returns whether somebody is likely to be looking at this process's standard error."""
    if os.environ.get(_SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return False
    try:
        return (_is_a_notebook() or sys.stderr.isatty()) and is_first_rank()
    except (AttributeError, ValueError):  # there is no such stream, or it has been closed
        return False


def is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return all(os.environ.get(name, "").strip() in ("", "0") for name in _RANK_VARIABLES)


def _is_a_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def say(line: str) -> None:
    """Prints a line that stays, above any bars."""
    if is_watched():
        with bars_cleared():
            _write(f"{PREFIX}{line}\n")


@contextlib.contextmanager
def bars_cleared() -> Iterator[None]:
    """Takes all bars off the terminal, so that the block can print."""
    _line.erase()
    bars = _tqdm_bars() if is_watched() else []
    with contextlib.suppress(*_GONE):
        for bar in bars:
            bar.clear(nolock=True)
    try:
        yield
    finally:
        with contextlib.suppress(*_GONE):
            for bar in bars:
                bar.refresh(nolock=True)


def _tqdm_bars() -> list[Any]:
    """Returns those that are open on the terminal, as text. A widget has a container."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    try:
        bars = [bar for bar in getattr(tqdm, "_instances", ()) if hasattr(bar, "start_t")]
    except RuntimeError:  # another thread has just opened one
        return _tqdm_bars()
    return [b for b in bars if b.fp in (sys.stdout, sys.stderr) and not hasattr(b, "container")]


def _write(text: str) -> None:
    with contextlib.suppress(*_GONE):
        sys.stderr.write(text)
        sys.stderr.flush()


class Wait:
    """Something that may take long. It counts the time for which it has been open.

    It has to be closed whenever the program gets control, since that may print. Waits nest: the
    innermost is described, and the outermost is timed.
    """

    def __init__(self, title: str = "", unit: str = "layer") -> None:
        self.title, self.unit = title, unit
        self.done = self.total = 0
        self._earlier = 0.0  # seconds, before it was last opened
        self._opened: float | None = None

    @property
    def seconds(self) -> float:
        return self._earlier + (0 if self._opened is None else time.monotonic() - self._opened)

    def open(self) -> None:
        if self._opened is None:
            _line.waits.add(self)
            self._opened = time.monotonic()

    def close(self) -> None:
        if self._opened is not None:
            _line.waits.remove(self)
            if not _line.waits.alive():
                _line.erase()
                _line.pinned = 0, 0
            self._earlier, self._opened = self.seconds, None

    def advance(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        _line.draw()

    def over(self, items: Collection[_Item]) -> Iterator[_Item]:
        """Yields the items, and counts them."""
        for done, item in enumerate(items):
            self.advance(done + 1, len(items))
            yield item

    def __enter__(self) -> "Wait":
        self.open()
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()


def record_pinned(nbytes: int, expected: int) -> None:
    """Has the wait that is open say how much RAM is pinned, of so much as is ``expected``."""
    if _line.waits.alive():
        _line.pinned = nbytes, max(nbytes, expected)
        _line.draw()


class _StatusLine:
    """Owns the one bar that all the process's waits share."""

    def __init__(self) -> None:
        self.waits: WeakList[Wait] = WeakList()
        self.pinned = 0, 0
        self._drawn = 0.0  # when
        self._row = self._width = 0  # of what is showing. The row counts down from the cursor's.

    def draw(self) -> None:
        if not 0 <= (now := time.monotonic()) - self._drawn < _BETWEEN_DRAWS:
            waits = self.waits.alive()
            if waits and waits[0].seconds >= _LONG:
                self._drawn = now
                if (row := _free_row()) is not None:
                    self._put(self._text(waits[-1], waits[0].seconds), row)

    def erase(self) -> None:
        if self._width:
            self._put("", self._row)

    def _put(self, text: str, row: int) -> None:
        """Leaves the cursor at the start of its row, where tqdm expects it."""
        if row != self._row:
            self.erase()
        padded = text.ljust(self._width)
        self._row, self._width = row, len(padded)
        _write("\n" * row + f"\r{padded}\r" + _UP * row)
        self._width = len(text)

    def _text(self, wait: Wait, seconds: float) -> str:
        parts, (done, total) = [wait.title], (wait.done, wait.total) if wait.total else self.pinned
        if wait.total:
            parts.append(f"{wait.unit} {done}/{total}")
        if self.pinned[0]:
            parts.append(f"{format_bytes(self.pinned[0])} pinned")
        text = "{}{} [{:02}:{:02}]".format(PREFIX, ", ".join(parts), *divmod(int(seconds), 60))
        columns = _columns() - 1  # a line that wrapped could not be taken back
        if total and (width := min(_BAR_COLUMNS, columns - len(text) - 3)) > 0:
            text += f" |{'#' * (width * min(done, total) // total):<{width}}|"
        return text[:columns]


def _free_row() -> int | None:
    """Returns None if there is none: a notebook cannot go up a row, and rich keeps every line."""
    if not is_watched() or hasattr(sys.stderr, "rich_proxied_file"):
        return None
    row = max((abs(bar.pos) + 1 for bar in _tqdm_bars()), default=0)
    return None if row and _is_a_notebook() else row


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    except (AttributeError, *_GONE):
        return _USUAL_COLUMNS


_line = _StatusLine()
