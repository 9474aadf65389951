"""Follows how much of the host's memory, or of a disk, we may take as others take theirs."""


class Allowance:
    """Tracks the most that we may hold of a resource, so that ``reserve`` bytes stay free.

    The system counts pages and blocks only once they are written, which may be long after we took
    them. So the allowance falls at once with what is free, but rises only as far as that has risen.
    """

    def __init__(self, free: int, reserve: int) -> None:
        self.nbytes = free - reserve
        self.reserve = reserve
        self._free = free

    def update(self, free: int, held: int) -> None:
        """Updates the allowance, given the bytes that are ``free`` now and those ``held`` by us."""
        risen = max(0, free - self._free)
        self.nbytes, self._free = min(free + held - self.reserve, self.nbytes + risen), free
