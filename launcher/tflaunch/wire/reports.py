"""What a worker says. Its agent passes all but `ToAgent` on, and the supervisor journals what is `Journaled`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# What a worker is doing decides how long it may take: see `supervisor.policy.hangs`.
Phase = Literal["script", "prepare", "train", "callback", "loop"]
ErrorKind = Literal["exception", "exit", "diverged"]
Work = Literal["training", "validation", "loop"]
Way = Literal[1, 2, 3]  # the whole step is cut by rows, only the calls of models and layers are, or nothing is
StartPart = Literal["script", "setup", "restore", "check", "trace", "first_run"]
Metrics = dict[str, "float | None"]  # None for NaN and infinity


class Stamped(TypedDict, total=False):
    """What is added to a report on its way. Every event in a journal has `time`."""

    attempt: int  # by the agent
    rank: int
    time: float  # by the journal's writer
    origin: list[str | int]  # of an event that is copied from a pod: the pod, and the place in its log


class Plan(TypedDict, total=False):
    """How far the current loop has to go, where that is known."""

    epoch: int
    epochs: int
    total_steps: int | None


class ChiefRow(Plan, total=False):
    """The figures of the whole run, which are the chief's."""

    step: int
    samples: int
    training_time: float
    metrics: Metrics


class WorkerRow(TypedDict, total=False):
    """One worker's figures, which `store.summary.Worker` explains. The agent adds the rank and what it uses."""

    rank: int
    step: int
    step_time: float | None
    wait_time: float | None
    wait_share: float | None
    cpu: float | None
    memory: int | None
    gpu_use: int | None
    gpu_memory: int | None


class BeatRow(WorkerRow, ChiefRow, total=False):
    begun: bool
    ticks: int  # counts every sign of life
    phase: Phase
    waiting: str | None  # for what
    waited: float
    attempt: int  # added by the agent, like the next
    active: bool  # whether it has used the CPU, the disk or the network of late


class Progress(BeatRow):
    type: Literal["progress"]


class Done(Stamped):
    """The script has reached its end, with its threads and exit hooks. A run succeeds only on this word.

    The agent says it for a worker without our code in it, which has exited with 0 though nobody asked it to stop.
    """

    type: Literal["done"]


class Stopped(Stamped):
    """The worker has left at an agreed step."""

    type: Literal["stopped"]
    signalled: int | None  # the rank whose SIGTERM asked for it


class Ending(Stamped, total=False):
    tail: str  # added by the agent: the end of the worker's log
    missing: str | None  # added by the supervisor: why a file that the log names is not on that host


class Error(Ending):
    type: Literal["error"]
    kind: ErrorKind
    message: str
    detail: str
    victim: bool  # whether it only says that another worker went away
    retry: bool
    blame: NotRequired[int]  # the rank that differs


LOOPS_ALONE = "loops"  # the key of the plan by which each worker runs the script's own loops without the others
NOT_ALL_IN_LOOP = "the workers do not all make the same calls in the script's own loop"


def loops_alone(cause: str) -> tuple[str, dict[str, Any], None, str]:
    """The key, plan, void call and message of that request."""
    return LOOPS_ALONE, {"cause": cause}, None, f"{cause}, so the run resumes by another way"


class Again(Stamped):
    """The worker asks for a new attempt, which is given the plan. It is no failure. The policy journals it."""

    type: Literal["again"]
    key: str
    plan: dict[str, Any]  # only workers read it
    void_fit: int | None  # the training call whose steps so far may be wrong
    message: str


class Epoch(Stamped):
    type: Literal["epoch"]
    fit: int
    epoch: int
    step: int
    metrics: Metrics


class Checkpoint(Stamped):
    type: Literal["checkpoint"]
    step: int
    name: str
    cost: float  # seconds


class Resumed(Stamped):
    type: Literal["resumed"]
    step: int
    finished: bool


class FirstStep(Stamped):
    """The chief has taken the first step of its attempt."""

    type: Literal["first_step"]
    parts: dict[str, float]  # the seconds since its start, by `StartPart`


class File(Stamped):
    """The script has written a model or a log."""

    type: Literal["file"]
    path: str


class Tracker(Stamped):
    """The script has begun a task in an experiment tracker, which later attempts continue."""

    type: Literal["tracker"]
    name: str
    id: str


SearchStage = Literal["open", "over"]


class Searching(Stamped):
    """The chief of `tflaunch tune` waits for searchers, or needs them no longer."""

    type: Literal["search"]
    stage: SearchStage
    library: str
    ports: list[int]
    folder: str  # its run folder
    joined: list[int]  # the searchers that have taken part


class Shared(TypedDict):
    """How a step is shared out among the workers."""

    site: str  # the script's lines, such as "train.py:40"
    what: Work
    way: Way
    cause: str  # the layer or line that forced the way, or "" for the first


class Sharing(Stamped, Shared):
    type: Literal["sharing"]


class Straggler(TypedDict):
    rank: int
    gain: float  # the part of its work in a step that better shares would save


class Shares(Stamped):
    """How batches are divided. The chief says it after an epoch, if it has changed."""

    type: Literal["shares"]
    shares: list[int]
    straggler: Straggler | None  # left to the user, where the shares are not `auto`


GPU_UNUSABLE = "TensorFlow cannot use"  # begins the error of a worker that was given a GPU in vain


class Device(Stamped):
    """What the worker computes on, as `store.summary.Worker` explains. It is said again once it has met the others."""

    type: Literal["device"]
    device: Literal["CPU", "GPU"]
    gpu: str | None
    gpu_model: str | None
    transport: Literal["nccl", "ring"] | None
    cause: str  # why GPUs take the ring


class Notice(Stamped):
    type: Literal["notice"]
    message: str
    level: NotRequired[str]  # "info", or else it is a warning


class BoardLine(Stamped):
    """A line for the workers that share a disk with this one, but not its run folder. See `worker.files.board`."""

    type: Literal["board"]
    line: str


class ImportEnv(TypedDict):
    """The variables under which the script imports TensorFlow."""

    type: Literal["import_env"]
    env: dict[str, str]


class Leaving(TypedDict):
    """The script replaces itself with another program, or has ended after it handled a SIGTERM by itself."""

    type: Literal["exec", "interrupted"]


Journaled = Epoch | Checkpoint | Resumed | FirstStep | File | Tracker | Searching | Sharing | Shares | Device | Notice
ToAgent = ImportEnv | Leaving
Report = Progress | Done | Stopped | Error | Again | Journaled | ToAgent | BoardLine
