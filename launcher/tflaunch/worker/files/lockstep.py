"""Making each change to a file once, at a moment when every worker that shares the disk has come to it.

The lowest rank makes the change, and the others get its result or its error. So no worker ever looks at a disk that
is ahead of its own script or behind it, and reading needs no help. A change that the others do not come to is the
worker's own, and it makes that alone. If all have one at the same line, as with a temporary name, none goes on before
all are made. Threads and child processes have no order, so there the first to come makes the change.
"""

import base64
import hashlib
import os
import pickle
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from tflaunch.store import disks
from tflaunch.worker.core.frames import call_site
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import aliases, names, own_folder, places, rerun
from tflaunch.worker.files.board import Arrival, Claim, board, inside
from tflaunch.worker.files.history import history
from tflaunch.worker.files.waiting import PATIENCE, Wait, looks, pending

ALONE = 2  # a line to which no other worker has come waits so many times, and then no more

_UNKNOWN = "?"  # an outcome that cannot be handed over


@dataclass
class Change:
    kind: str
    paths: list[str]  # those that it changes. The last one names it.
    detail: str = ""
    site: str = field(default_factory=call_site)
    key: str = ""
    turn: str = ""
    is_mine: bool = True  # whether this worker is the one that has made it
    is_ordered: bool = field(
        default_factory=lambda: run.reporter.is_worker and threading.current_thread() is threading.main_thread()
    )


@dataclass
class _Memory:
    meeting: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # since that meeting
    alone: Counter[str] = field(default_factory=Counter)  # by line
    temporary: set[str] = field(default_factory=set)


_memory = per_run(_Memory)


def begin(kind: str, *given: Any, detail: str = "") -> Change | None:
    """The change that a call is about to make to these paths. None if it concerns nobody else."""
    own_folder.before_change(kind, *given)
    if inside.get() or None in (paths := list(map(names.local_path, given))):
        return None
    asker, last = places.asker(), str(paths[-1])
    if is_drawn := asker.through_tempfile and kind in ("make", "create") and not os.path.lexists(last):
        _memory().temporary.add(last)
    is_seen = (is_drawn or kind == "remove") and _lies_among_the_users(last)
    if not asker.is_script or (is_private(last) and not is_seen) or run.rank in board().ended:
        return None
    change = Change(kind, [aliases.followed(str(path)) for path in paths], detail)
    with inside.set(True):
        history().note_change(kind, change.paths)
    if kind not in ("remove", "move") and change.is_ordered:
        with inside.set(True):
            change.paths[-1] = aliases.as_in_earlier_attempt(change.site, change.paths[-1])
    return change


def is_private(path: str) -> bool:
    if path.startswith(_no_files()):
        return True
    while path not in _memory().temporary:
        if path == (path := os.path.dirname(path)):
            return False
    return True


def _lies_among_the_users(path: str) -> bool:
    """Whether the others would see a temporary name come and go, if they listed a folder of the script's."""
    folder, system = os.path.dirname(path), (tempfile.tempdir, os.environ.get("TMPDIR"), "/tmp", "/dev/shm")
    return path in _memory().temporary and not is_private(folder) and folder not in map(names.local_path, system)


@per_run
def _no_files() -> tuple[str, ...]:
    devices = ("/dev/null", "/dev/tty", "/dev/std", "/dev/fd/", "/dev/pts/", "/dev/nvidia", "/proc/", "/sys/")
    return (*devices, f"{run.paths.internal}{os.sep}")


def once(
    change: Change,
    perform: Callable[[], Any],
    *,
    overrule: Callable[[Claim], bool] = lambda claim: False,
    tidy: Callable[[], None] = lambda: None,
    usual: Any = None,
) -> Any:
    """What `perform` gives or raises on the one worker that calls it, unless this one finds it must `overrule` that.

    `tidy` is called if another worker has succeeded with other paths than this one's. `usual` stands for the result of a
    change that the chief of a search has made long before.
    """
    with inside.set(True):
        if rerun.is_done(change.kind, change.paths):
            change.is_mine = False
            return usual
        if not (board().is_needed if change.is_ordered else board().peers):
            return perform()
        claim = _gather(change) if change.is_ordered else _claim_at_once(change)
        try:
            if claim.rank == run.rank and (claim.outcome is None or not change.is_ordered):
                return _hand_over(change, perform)
            _wait_for_outcome(change, claim)
            if claim.outcome == _UNKNOWN or overrule(claim):
                return perform()
            change.is_mine = False
            value, error = pickle.loads(base64.b64decode(str(claim.outcome)))
            if error:
                raise error
            if claim.paths != change.paths:
                tidy()
            return value
        finally:
            if change.is_ordered and claim.outcome is not None:
                _leave_together(change, claim)


def _wait_for_outcome(change: Change, claim: Claim) -> None:
    board().missed.pop(change.key, None)
    with run.progress.waiting("turn") if change.is_ordered else nullcontext():
        next(_ for _ in looks() if claim.outcome is not None)
    aliases.link_up()
    _refresh(change.paths)


def _leave_together(change: Change, claim: Claim) -> None:
    """Wait for what the others change at this turn. Unless all have come, one of them may be waiting for this one."""
    if claim.paths != change.paths:
        board().post("tidied", change.key)
    _hear_of_all(claim)
    came = board().turns.get(change.turn, {})
    if len(came) <= len(board().peers) or all(_is_through(rank, came[rank]) for rank in board().peers):
        return
    wait = Wait()
    with run.progress.waiting("turn"):
        for _ in wait.looks():
            if all(_is_through(rank, came[rank]) or wait.is_over(rank) for rank in board().peers):
                return


def _hear_of_all(claim: Claim) -> None:
    """Each worker's lines travel to other hosts by themselves, so a claim can overtake the arrivals that led to it."""

    def unheard() -> set[int]:
        return set(claim.came).intersection(board().peers).difference(board().turns.get(str(claim.turn), {}).copy())

    if unheard():
        with run.progress.waiting("turn"):
            next(waited for waited in looks() if not unheard() or waited > PATIENCE)


def _is_through(rank: int, theirs: Arrival) -> bool:
    if rank in board().ended or board().arrivals[rank].turn != theirs.turn:
        return True
    claim = board().claims.get(theirs.key)
    return bool(claim and claim.outcome is not None and (claim.paths == theirs.paths or rank in claim.tidied))


def _refresh(paths: list[str]) -> None:
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened."""
    for path in paths:
        with suppress(OSError):
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))


def _hand_over(change: Change, perform: Callable[[], Any]) -> Any:
    outcome: tuple[Any, Exception | None] | None = None
    try:
        outcome = perform(), None
        return outcome[0]
    except Exception as error:
        outcome = None, error
        raise
    finally:
        text = _UNKNOWN
        with suppress(Exception):
            if outcome and pickle.loads(data := pickle.dumps(outcome)):
                text = base64.b64encode(data).decode()
        board().post("done", change.key, text, is_local=not change.is_ordered)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def _identity(change: Change) -> str:
    return _digest(change.kind, change.site, change.detail, change.paths[-1], disks.disk_of(change.paths[-1]))


def _claim(change: Change, late: list[int], gone: list[int], turn: str | None) -> Claim:
    if change.key not in board().claims:
        came = sorted(board().turns.get(turn or "", ()))
        board().post("claim", change.key, change.paths, late, gone, turn, came, is_local=not change.is_ordered)
    return board().claims[change.key]


def _claim_at_once(change: Change) -> Claim:
    # Each rank's threads append in an order of their own, so the first rank to append makes all such changes.
    identity = _identity(change)
    change.key = identity if change.kind == "append" else f"{identity} {board().count(identity)}"
    board().read()
    return _claim(change, [], [], None)


def _count(what: str) -> str:
    memory = _memory()
    if memory.meeting != run.progress.meetings:
        memory.meeting, memory.counts = run.progress.meetings, Counter()
        board().forget(memory.meeting)
    memory.counts[what] += 1
    return f"{memory.meeting} {what} {memory.counts[what]}"


def _gather(change: Change) -> Claim:
    """Wait until a worker has claimed the change, or claim it once nobody else is still on the way to it."""
    memory, wait, line = _memory(), Wait(), _digest(change.kind, change.site)
    turn = change.turn = _count(line)
    # Of two that wait for each other, the likelier to be alone goes first: by its past, and else by the script's order.
    order = [line in board().lines, memory.counts[line], [offset for _, _, offset, _ in wait.place], run.rank]

    def arrive() -> Arrival:
        change.key = _count(_identity(change))
        while run.rank in getattr(board().claims.get(change.key), "gone", ()):  # another's own, at an earlier time
            change.key = _count(_identity(change))
        disk = disks.disk_of(change.paths[-1])
        arrival = Arrival(change.key, line, turn, change.paths.copy(), disk, os.getpid(), wait.place, order)
        board().post("at", vars(arrival))
        return arrival

    mine = arrive()

    def settle() -> Claim | None:
        nonlocal mine
        if first := _named_earlier(mine):
            aliases.adopt(mine.paths[-1], first)
            change.paths[-1] = first
            mine = arrive()
        if change.key not in board().claims:
            company = [rank for rank, one in board().arrivals.items() if one.key == mine.key]
            others = [rank for rank in board().peers if rank not in company]
            is_lonely = memory.alone[line] >= ALONE and line not in board().lines
            gone = [rank for rank in others if is_lonely or not wait.may_come(rank)]
            awaited = [rank for rank in others if not (rank in gone or wait.is_stuck(rank) or _lets_go(rank, mine))]
            if min(company) < run.rank or not all(map(wait.is_over, awaited)):
                return None
            memory.alone[line] += 1
            _refuse_stale(change)
            _claim(change, awaited, gone, turn)
        if run.rank in (claim := board().claims[change.key]).gone:
            mine = arrive()
            return None
        memory.counts[line] = int(str(claim.turn).rpartition(" ")[2])
        return claim

    with run.progress.waiting("turn"):
        return next(filter(None, (board().steadily(settle) for _ in wait.looks())))


def _named_earlier(mine: Arrival) -> str | None:
    """The path that a lower rank has for the same change, if only the clock has made this one differ."""
    for rank, theirs in sorted(board().turns.get(mine.turn, {}).copy().items()):
        own, first = mine.paths[-1], theirs.paths[-1]
        if rank == run.rank or first == own:
            return None
        workers = [(run.rank, rank), (mine.pid, theirs.pid)]
        if theirs.disk == mine.disk and names.differ_by_the_clock(own, first, workers):
            return first if aliases.is_free(own, first) else None
    return None


def _lets_go(rank: int, mine: Arrival) -> bool:
    """Whether a worker has had another path at this turn, or waits at another change that comes after this one."""
    if rank in board().turns.get(mine.turn, {}):
        return True
    if not (theirs := pending(rank)) or run.rank in board().turns.get(theirs.turn, {}):
        return False
    return not places.has_passed(mine.place, theirs.place) and mine.order < theirs.order


def _refuse_stale(change: Change) -> None:
    """Stop a worker that is about to destroy what another has changed while this one was too far behind to know."""
    for claim in list(board().missed.values()) if change.kind in ("remove", "move") else ():
        for path in claim.paths:
            if any(names.is_within(path, own) for own in change.paths):
                run.diverge(
                    run.rank,
                    f"it would {change.kind} {change.paths[0]} at {change.site}, but rank {claim.rank} had changed "
                    f"{path} without it, after a long wait. Have all workers come to the change at about the same time, or "
                    "leave it to one rank",
                )


def wait_until_closed(change: Change) -> None:
    """Hold back a worker that has closed its stand-in for a file until the file itself is whole."""
    claim = board().claims.get(change.key)
    if not claim or (change.kind == "append" and not change.is_ordered):
        return
    with inside.set(True):
        wait = Wait()
        for _ in wait.looks():
            if claim.is_closed or claim.rank == run.rank or not wait.may_come(claim.rank) or wait.is_stuck(claim.rank):
                return
            if wait.is_over(claim.rank) or (
                pending(claim.rank) and threading.current_thread() is threading.main_thread()
            ):
                return
