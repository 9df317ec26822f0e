"""Waiting for another worker, and telling when it will not come."""

import threading
import time
from collections.abc import Iterator

from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import places
from tflaunch.worker.files.board import WATCH_INTERVAL, Arrival, Sighting, board

PATIENCE = 30.0  # seconds, for a worker of which nothing tells whether it will come. It is less than a hang's.
FOR_THE_BUSY = 900.0  # for one that is computing at an earlier line
BUSY = 0.25  # of a core
POLLS = 5  # a worker that looks for one missing file so often is waiting for it

_absent = per_run(dict[int, tuple[int, Arrival | None]])  # those waited for in vain: the meeting, and their last change


def pending(rank: int) -> Arrival | None:
    """The change at which a worker waits."""
    theirs = board().arrivals.get(rank)
    is_current = theirs and theirs.turn.startswith(f"{run.progress.meetings} ")
    return theirs if theirs and is_current and theirs.key not in board().claims else None


def looks() -> Iterator[float]:
    """Read the board again and again, less often as time goes by. Gives the seconds so far."""
    began = time.monotonic()
    while True:
        board().read()
        yield (waited := time.monotonic() - began)
        time.sleep(min(0.02, waited / 10))


class Wait:
    """One wait for other workers, and what shows that one of them will not come."""

    def __init__(self) -> None:
        self.place = places.here()
        self._is_main = threading.current_thread() is threading.main_thread()
        self._waited = self._idle_since = 0.0
        self._before = board().sightings.copy()
        self._polls: dict[int, int] = {}
        self._cpu: dict[int, tuple[float, float]] = {}  # at each worker's first answer, with the time of that

    def looks(self) -> Iterator[None]:
        asked = 0.002 - WATCH_INTERVAL
        for self._waited in looks():
            yield
            if self._waited - asked > max(WATCH_INTERVAL, min(1.0, self._waited / 10)):
                asked = self._waited
                board().post("where")

    def _seen(self, rank: int) -> Sighting | None:
        """A worker's latest answer, if it has come during this wait."""
        seen = board().sightings.get(rank)
        return None if seen is self._before.get(rank) else seen

    def may_come(self, rank: int) -> bool:
        if rank in board().ended:
            return False
        if not self._is_main:
            return True
        known = board().arrivals.get(rank), board().sightings.get(rank)
        if any(one and places.has_passed(one.place, self.place) for one in known):
            return False
        if not (seen := self._seen(rank)):
            return True
        return seen.exchange <= run.progress.exchange and seen.polls < self._polls.setdefault(rank, seen.polls) + POLLS

    def is_stuck(self, rank: int) -> bool:
        return bool((seen := self._seen(rank)) and seen.is_stuck)

    def _is_catching_up(self, rank: int) -> bool:
        if not (seen := self._seen(rank)):
            return False
        cpu, since = self._cpu.setdefault(rank, (seen.cpu, self._waited))
        return places.has_passed(self.place, seen.place) and seen.cpu - cpu > BUSY * (self._waited - since)

    def is_over(self, rank: int) -> bool:
        """Whether to give up on a worker. That holds until it next comes to a change or a meeting."""
        arrival = board().arrivals.get(rank)
        if arrival and (claim := board().claims.get(arrival.key)) and claim.outcome is None:
            self._idle_since = self._waited  # it is busy with a change of its own, such as a download
        if self._waited - self._idle_since > (FOR_THE_BUSY if self._is_catching_up(rank) else PATIENCE):
            _absent()[rank] = run.progress.meetings, arrival
        return _absent().get(rank) == (run.progress.meetings, arrival)
