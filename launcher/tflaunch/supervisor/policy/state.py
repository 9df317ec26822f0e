"""What the policy knows, what it is told, and what it can ask for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

from tflaunch.wire import events, messages, peers
from tflaunch.wire.reports import Phase


@dataclass(frozen=True)
class Limits:
    max_restarts: int | None = None  # None allows any number, while attempts make progress
    hang_timeout: float | None = None
    min_workers: int | None = None
    hosts_are_replaced: bool = False  # by another system, which also decides how often and how long to try


@dataclass(frozen=True)
class HostState:
    remote: bool = False
    spare: bool = False
    slots: int = 1
    status: Literal["connecting", "up", "down", "aside"] = "connecting"
    heard: float = 0.0  # or when its status last changed
    answered: float = -1.0
    tries: int = 0  # connections lost since it was last up
    reason: str = ""  # why it is not up
    aside: bool = False  # not to be used again, unless it only kept failing and the run cannot go on without it
    is_unusable: bool = False
    in_use: bool = False  # by the latest attempt
    has_worked: bool = False


@dataclass(frozen=True)
class Rank:
    host: str
    done_at: float | None = None  # when it gave its word that its script had reached its end
    stopped: bool = False
    exited: bool = False
    has_started: bool = False
    step: int = 0
    ticks: int = 0  # grows with every sign of progress
    phase: Phase = "script"
    # For "peers", for peers in a plain "loop", for its "turn" at the disk, or in a "function" that may need peers.
    waiting: str | None = None
    waited: float = 0.0
    active_at: float = 0.0  # when it last used the CPU, the disk or the network


@dataclass(frozen=True)
class Fault:
    rank: int | None
    host: str | None
    kind: str
    message: str
    detail: str = ""
    retry: bool = True
    signature: str | None = None  # equal for faults that are the same; None for those that come from outside


@dataclass(frozen=True)
class Outcome:
    state: str
    message: str = ""


@dataclass
class State:
    limits: Limits
    workers: int | None
    hosts: dict[str, HostState]
    attempt: int = -1
    # waiting: for hosts, or for a back-off to pass. judging: something failed, and the culprit is not known yet.
    phase: Literal["waiting", "running", "judging", "clearing", "collecting", "ended"] = "waiting"
    deadline: float = 0.0  # of the phase
    waiting_since: float = 0.0
    ranks: list[Rank] = field(default_factory=list)
    suspect: Fault | None = None
    uncleared: frozenset[str] = frozenset()
    outcome: Outcome | None = None  # how the run ends once its workers are cleared
    stop: Literal["user", "scale"] | None = None
    stop_deadline: float = 0.0
    excused_until: float = 0.0  # after a long pause of the supervisor, until hosts that gave up on it have shown
    next_is_restart: bool = False
    restarts: int = 0
    progress_at: float = 0.0
    longest_gap: float = 0.0
    hangs: int = 0
    furthest_step: int = 0  # at any failure
    without_progress: int = 0  # failures since the last one that had made progress
    signature: str | None = None
    repeats: int = 0
    strikes: tuple[tuple[str, float], ...] = ()  # the hosts of the latest failures, and when
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)  # that workers have asked to begin again with

    def copy(self) -> State:
        return replace(self, hosts=dict(self.hosts), ranks=list(self.ranks), plans=dict(self.plans))

    @property
    def step(self) -> int:
        return max((rank.step for rank in self.ranks), default=0)


class Tick(TypedDict):
    """The loop has begun, or some time has passed."""

    type: Literal["begin", "tick"]


class Woke(TypedDict):
    """The supervisor was paused or asleep."""

    type: Literal["woke"]
    seconds: float


class Admitted(TypedDict):
    """A host is ready, and has the same versions as the others."""

    type: Literal["admitted"]
    slots: int


class Skip(TypedDict):
    """A host knows of an attempt that the journal does not, and its number must not be used again."""

    type: Literal["skip"]
    past: int


Input = Tick | Woke | Admitted | Skip | events.UserRequest | peers.Pause | messages.HostNews


@dataclass(frozen=True)
class Connect:
    host: str


@dataclass(frozen=True)
class Disconnect:
    host: str


@dataclass(frozen=True)
class Launch:
    attempt: int
    hosts: tuple[str, ...]  # by rank


@dataclass(frozen=True)
class Send:
    host: str
    order: messages.RunOrder


HostAction = Connect | Disconnect | Launch | Send
Action = HostAction | events.Event  # an event is for the journal
