"""Passing on the questions of `stacks` and `fetch`. They change nothing, so the policy does not hear of them."""

from collections.abc import Iterator

from tflaunch.supervisor.policy.state import Send, State
from tflaunch.wire.events import Inquiry
from tflaunch.wire.messages import Reply


def answer(inquiry: Inquiry, state: State) -> Iterator[Send | Reply]:
    """The orders for the hosts, and what the command can be told at once."""
    return (_stacks if inquiry["type"] == "stacks" else _fetch)(inquiry["id"], state)


def stack_orders(id: str | None, state: State) -> Iterator[Send]:
    """Without an `id`, the stacks go to the workers' logs."""
    for host in dict.fromkeys(rank.host for rank in state.ranks if state.phase in ("running", "judging")):
        ranks = [number for number, rank in enumerate(state.ranks) if rank.host == host]
        if state.hosts[host].status == "up":
            yield Send(host, {"type": "stacks", "id": id, "ranks": ranks})


def _absence(name: str, state: State) -> str:
    reason = state.hosts[name].reason
    return f"{name} is not connected" + f" ({reason})" * bool(reason)


def _stacks(id: str, state: State) -> Iterator[Send | Reply]:
    if state.phase not in ("running", "judging"):
        absent = [_absence(name, state) for name, host in state.hosts.items() if host.status != "up" and not host.spare]
        doing = "is ending" if state.outcome else "is between two attempts" if state.ranks else "is starting"
        yield {"type": "refused", "reason": "; ".join([f"it {doing}, and has no workers at the moment", *absent])}
        return
    yield {"type": "asked", "hosts": [rank.host for rank in state.ranks]}
    for number, rank in enumerate(state.ranks):
        if state.hosts[rank.host].status != "up":
            why = _absence(rank.host, state)
            yield {"type": "dump", "id": id, "rank": number, "pid": None, "stack": "", "why": why}
    yield from stack_orders(id, state)


def _fetch(id: str, state: State) -> Iterator[Send | Reply]:
    chief = state.ranks[0].host if state.ranks else None
    if not chief:
        yield {"type": "refused", "reason": "its workers have not started yet. Try again in a moment"}
    elif not state.hosts[chief].remote or state.phase == "collecting":
        yield {"type": "needless", "is_ending": state.hosts[chief].remote}
    elif state.hosts[chief].status != "up":
        yield {"type": "refused", "reason": f"its chief's host {_absence(chief, state)}"}
    else:
        yield {"type": "asked", "hosts": [chief]}
        yield Send(chief, {"type": "fetch", "id": id})
