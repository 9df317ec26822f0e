"""The clock of a loop that judges others by their silence."""

import time

STALL = 2.0
_ROUND = 0.1  # what a round counts for in which the loop stalled, so that its time still moves


class Clock:
    """Counts the seconds in which this process has run. Those under SIGSTOP or asleep must not count against others."""

    def __init__(self) -> None:
        self.now = 0.0
        self._steady, self._wall = time.monotonic(), time.time()

    def advance(self) -> float:
        """Call once in each round. Returns how long the process was paused since the last call, or 0."""
        steady, wall = time.monotonic(), time.time()
        passed = steady - self._steady
        away = max(passed, wall - self._wall)  # the monotonic clock stands still while the machine sleeps
        self._steady, self._wall = steady, wall
        self.now += passed if passed < STALL else _ROUND
        return away if away >= STALL else 0.0
