"""What a worker says. Its agent adds `attempt` and `rank`, and passes all but `ToAgent` on to the supervisor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# What a worker is doing decides how long it may take: see `supervisor.hangs`.
Phase = Literal["script", "prepare", "train", "callback", "loop"]
ErrorKind = Literal["exception", "exit", "diverged"]
Metrics = dict[str, "float | None"]  # None for NaN and infinity


class Plan(TypedDict, total=False):
    """How far the current loop has to go, where that is known."""

    epoch: int
    epochs: int
    total_steps: int | None


class Progress(Plan):
    type: Literal["progress"]
    begun: bool
    step: int
    ticks: int  # counts every sign of life
    phase: Phase
    waiting: str | None  # for what
    waited: float
    step_time: float | None
    wait_time: float | None
    wait_share: float | None
    samples: int
    training_time: float
    metrics: Metrics


class Done(TypedDict):
    """The script has reached its end, with its threads and exit hooks. A run succeeds only on this word."""

    type: Literal["done"]


class Stopped(TypedDict):
    """The worker has left at an agreed step."""

    type: Literal["stopped"]
    signalled: int | None  # the rank whose SIGTERM asked for it


class Error(TypedDict):
    type: Literal["error"]
    kind: ErrorKind
    message: str
    detail: str
    victim: bool  # whether it only says that another worker went away
    retry: bool
    blame: NotRequired[int]  # the rank that differs


class Epoch(TypedDict):
    type: Literal["epoch"]
    fit: int
    epoch: int
    step: int
    metrics: Metrics


class Checkpoint(TypedDict):
    type: Literal["checkpoint"]
    step: int
    name: str
    cost: float  # seconds


class Resumed(TypedDict):
    type: Literal["resumed"]
    step: int
    finished: bool


class File(TypedDict):
    """The script has written a model or a log."""

    type: Literal["file"]
    path: str


class Tracker(TypedDict):
    """The script has begun a task in an experiment tracker, which later attempts continue."""

    type: Literal["tracker"]
    name: str
    id: str


class Notice(TypedDict):
    type: Literal["notice"]
    message: str
    level: str


class ImportEnv(TypedDict):
    """The variables under which the script imports TensorFlow."""

    type: Literal["import_env"]
    env: dict[str, str]


class Exec(TypedDict):
    """The script replaces itself with another program."""

    type: Literal["exec"]


class Interrupted(TypedDict):
    """The script has ended after it handled a SIGTERM by itself."""

    type: Literal["interrupted"]


Journaled = Epoch | Checkpoint | Resumed | File | Tracker | Notice
ToAgent = ImportEnv | Exec | Interrupted
Report = Progress | Done | Stopped | Error | Journaled | ToAgent
