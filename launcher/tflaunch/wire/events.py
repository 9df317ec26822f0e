"""The events of a run's journal. `match event["type"]` narrows an `Event` to one of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tflaunch.wire import reports
from tflaunch.wire.reports import Journaled

if TYPE_CHECKING:
    from typing_extensions import NotRequired

EVENT_MARK = "tflaunch-event "  # starts a line of `tflaunch worker --events`


class Stop(TypedDict):
    type: Literal["stop"]
    force: NotRequired[bool]  # without waiting for a checkpoint


class Scale(TypedDict):
    type: Literal["scale"]
    workers: int
    id: NotRequired[str]  # by which a waiting `tflaunch scale` knows its own


class Abort(TypedDict):
    """End the run as failed."""

    type: Literal["abort"]
    message: str


class Inquiry(TypedDict):
    """A question that leaves no trace in the journal. See `store.replies`."""

    type: Literal["stacks", "fetch"]
    id: str


UserRequest = Stop | Scale | Abort  # what a command leaves in the run's folder, as it does an `Inquiry`


class _Stamped(TypedDict, total=False):
    time: float  # see `reports.Stamped`
    origin: list[str | int]


class Run(_Stamped):
    """The first line."""

    type: Literal["run"]
    format: int
    version: str
    name: str
    script: str
    seed: int
    raw: bool


class Supervisor(_Stamped):
    """A process has taken charge of the run."""

    type: Literal["supervisor"]
    pid: int | None  # None while a job waits in the queue
    fresh: bool
    takeover: NotRequired[bool]  # of a job that has gone on elsewhere


class Job(_Stamped):
    type: Literal["job"]
    id: str


class Queued(_Stamped):
    """The job has gone back to the scheduler's queue."""

    type: Literal["queued"]
    message: str


class Attempt(_Stamped):
    type: Literal["attempt"]
    attempt: int
    restart: bool
    hosts: list[str]  # by rank


class State(_Stamped):
    type: Literal["state"]
    state: str  # starting, running, recovering, succeeded, failed or stopped
    message: NotRequired[str]


class Worker(_Stamped):
    type: Literal["worker"]
    rank: int
    state: str  # starting, running or finished
    pid: NotRequired[int | None]


class Progress(_Stamped, reports.ChiefRow):
    """A sample of the workers that have reported."""

    type: Literal["progress"]
    workers: list[reports.WorkerRow]


class Failure(_Stamped):
    type: Literal["failure"]
    attempt: int
    rank: int | None
    host: str | None
    kind: str
    message: str
    detail: str


class Request(_Stamped):
    """The supervisor has taken a command's request."""

    type: Literal["request"]
    request: UserRequest


class Recap(_Stamped):
    """Stands for events that are lost."""

    type: Literal["recap"]
    summary: dict[str, Any]  # for `Summary.from_dict`


class Log(_Stamped):
    """Only in the output of `tflaunch worker --events`: the lines that follow are this attempt's."""

    type: Literal["log"]
    attempt: int
    rank: int


Decided = Attempt | State | Failure | reports.Again
Event = Run | Supervisor | Job | Queued | Decided | Worker | Progress | Request | Recap | Journaled


def state_event(state: str, message: str = "") -> State:
    return {"type": "state", "state": state, "message": message}


def notice(message: str, level: str = "warning") -> reports.Notice:
    return {"type": "notice", "message": message, "level": level}


def failure(attempt: int, rank: int | None, host: str | None, kind: str, message: str, detail: str = "") -> Failure:
    return Failure(type="failure", attempt=attempt, rank=rank, host=host, kind=kind, message=message, detail=detail)
