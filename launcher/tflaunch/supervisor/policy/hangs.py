"""Telling a hung worker from a slow one.

In a hang the victims wait for their peers and the culprit does not. A heartbeat proves nothing, so only finished
batches and changes of phase count as progress.
"""

from tflaunch.supervisor.policy.state import Rank, State

MIN_TIMEOUT = 60.0
GAP_FACTOR = 10
PATIENCE = 10  # timeouts, for work that is allowed to be slow


def timeout(state: State) -> float:
    if state.limits.hang_timeout is not None:
        return state.limits.hang_timeout
    # It doubles after each hang, so that work which is only slow gets through in the end.
    return max(MIN_TIMEOUT, GAP_FACTOR * state.longest_gap) * 2**state.hangs


def find_hung(state: State, now: float) -> int | None:
    limit = timeout(state)
    if now - state.progress_at <= limit:
        return None
    live = [index for index, rank in enumerate(state.ranks) if rank.done_at is None]
    laggards = [index for index in live if not state.ranks[index].waiting]
    awaited = 0 < len(laggards) < len(live)
    # Where all are inside a step, one that still burns CPU is the likeliest culprit.
    suspects = laggards or sorted(live, key=lambda index: -state.ranks[index].active_at)
    if suspects and all(_overdue(state.ranks[index], awaited, state.progress_at, limit, now) for index in suspects):
        return suspects[0]
    return None


def _overdue(rank: Rank, awaited: bool, progress_at: float, limit: float, now: float) -> bool:
    idle = now - max(rank.active_at, progress_at)
    if rank.phase == "train":
        return True
    if rank.phase in ("callback", "loop"):
        # Nothing tells the end of a custom loop from a pause in it, so there only a waiting peer shows a hang.
        out_of_patience = now - progress_at > PATIENCE * limit and (awaited or rank.phase == "callback")
        return (awaited and idle > limit) or out_of_patience
    # A download, a trace or an export may take any time while it does something.
    return (awaited or rank.phase == "prepare") and idle > PATIENCE * limit
