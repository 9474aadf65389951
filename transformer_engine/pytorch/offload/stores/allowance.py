"""Follows how much of the host's memory, or of a disk, we may take as others take theirs."""


class Allowance:
    """The most that one user may hold of a resource, so that a reserve of it stays free.

    The system counts pages and blocks only once they are written, which may be long after we took
    them. So the allowance falls at once with what is free, but rises only as far as that has risen.
    """

    def __init__(self, free: int, reserve: int) -> None:
        self.nbytes = free - reserve
        self.reserve = reserve
        self._free = free

    def update(self, free: int, held: int) -> None:
        """Takes what is free at this moment, and what the user holds."""
        risen = max(0, free - self._free)
        self.nbytes, self._free = min(free + held - self.reserve, self.nbytes + risen), free
