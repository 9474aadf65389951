"""The directory that spill files go in, and the room that they may take on its disk."""

import math
import resource
import shutil
import weakref
from pathlib import Path

from ....common import system
from ....common.sizes import GIB, format_bytes
from .allowance import Allowance
from .spill_file import SpillFile

_RESERVED_SHARE = 0.1  # of the space that was free at first
_LEAST_RESERVE = GIB  # or half of that space, if that is less
_MOST_RESERVE = 16 * GIB


class DiskSpace:
    """Owns the room of one device's spill files. A full disk would stop the rest of the desktop."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: weakref.WeakKeyDictionary[SpillFile, int] = weakref.WeakKeyDictionary()
        free = self._free_bytes()
        least = min(_LEAST_RESERVE, free // 2)
        reserve = min(max(least, int(_RESERVED_SHARE * free)), _MOST_RESERVE)
        self._allowance = Allowance(free, reserve)

    def room(self, ranks: int = 1) -> int:
        """How much the files may hold together, if so many ranks share the space that is left."""
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        taken = sum(self._sizes.values())
        room = taken + max(0, self._allowed_bytes() - taken) // ranks
        return int(min(room, math.inf if limit == resource.RLIM_INFINITY else limit))

    def grow(self, file: SpillFile, nbytes: int) -> None:
        """Grants the file so much more, or raises OSError."""
        taken = sum(self._sizes.values())
        if taken + nbytes > self._allowed_bytes():
            raise OSError(
                f"The disk of {self.directory} has no room for more than the {format_bytes(taken)} "
                f"that is offloaded there, beside {format_bytes(self._allowance.reserve)} that is "
                "left for other programs."
            )
        self._sizes[file] = self._sizes.get(file, 0) + nbytes

    def _allowed_bytes(self) -> int:
        written = sum(file.written_bytes() for file in self._sizes)
        self._allowance.update(self._free_bytes(), written)
        return max(0, self._allowance.nbytes)

    def _free_bytes(self) -> int:
        try:
            free = shutil.disk_usage(self.directory).free
        except OSError:  # it has been removed
            return 0
        return min(free, system.available_bytes()) if system.is_in_memory(self.directory) else free
