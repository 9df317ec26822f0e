"""What supervisor, agent and fork server say to each other. `match message["type"]` narrows each union."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tflaunch.wire import reports

if TYPE_CHECKING:
    from typing_extensions import NotRequired

BEAT_INTERVAL = 0.25
# A worker writes this line to its log before its traceback. The view shows only the culprit's, from the journal.
END_OF_OUTPUT = "--- tflaunch: this worker ended with an error ---"


def is_peer_error(text: str) -> bool:
    """Whether an error only says that another worker went away."""
    signs = ("Stream removed", "Socket closed", "Connection reset", "failed to connect to all addresses")
    return "ollective" in text and any(sign in text for sign in (*signs, "Connection refused", "Broken pipe"))


class OfAttempt(TypedDict):
    attempt: int


class OfWorker(OfAttempt):
    rank: int


# Files, in both directions


class FileChunk(TypedDict):
    """A piece of a file of the project, of a checkpoint, or of a remote chief's run folder or working folder."""

    name: str
    offset: int
    data: str  # base64
    last: bool
    mode: int


class ProjectChunk(FileChunk):
    type: Literal["file"]


class OutputChunk(FileChunk):
    type: Literal["run_file", "work_file"]
    stamp: NotRequired[list[int]]  # in mid-run: the file's size and times on its host


class BlobChunk(FileChunk):
    type: Literal["blob"]


class CopyOffer(TypedDict):
    type: Literal["offer"]
    name: str
    content: dict[str, Any]  # the checkpoint's manifest
    void_fits: list[int]  # as the sender's folder marks them


class CopyWant(TypedDict):
    type: Literal["want"]
    blobs: list[str]


class CopyEnd(TypedDict):
    """The sender has sent all blobs (`seal`), or the receiver is ready for the next offer (`taken`)."""

    type: Literal["seal", "taken"]


Copying = CopyOffer | CopyWant | BlobChunk | CopyEnd  # see `store.mirror`

# Agent to worker, and between agent and fork server


class WorkerOrder(TypedDict):
    """Checkpoint and leave (`stop`), or exit now that all are done (`release`)."""

    type: Literal["stop", "release"]


class WorkerStart(TypedDict):
    rank: int
    env: dict[str, str]
    defaults: dict[str, str]  # variables that the user's own override
    cpus: list[int]  # empty where it is not pinned
    gpu: str | None


class ForkSetup(TypedDict):
    """The fork server's first request: what to import."""

    type: Literal["prepare"]
    argv: list[str]
    raw: bool
    import_env: dict[str, str] | None


class ForkRequest(WorkerStart, OfAttempt):
    """Comes with the descriptors of the worker's log and, unless it is raw, of its line to the agent."""

    type: Literal["start"]


class ForkReady(TypedDict):
    type: Literal["ready"]


class WorkerStarted(OfWorker):
    type: Literal["started"]
    pid: int


class ForkExited(OfWorker):
    type: Literal["exited"]
    code: int


ForkReply = ForkReady | WorkerStarted | ForkExited

# Supervisor to agent


class ProjectListing(TypedDict):
    """See `transports.shipment.Shipment`."""

    key: str
    project: str
    files: dict[str, list[int]]


class ConfigureOrder(TypedDict):
    """The run's folders, interpreter and environment. Answered by `HostReady`."""

    type: Literal["configure"]
    host: str
    run_id: str
    run_dir: str
    project: str
    python: str
    argv: list[str]
    env: dict[str, str]
    seed: int
    raw: bool
    launch: int
    checkpoint_dir: str | None
    keep: int
    describe: bool  # whether to report `HostDescription`
    scheduled: bool  # whether a SIGTERM comes from a scheduler
    patient: bool  # whether to bear the supervisor's silence
    cores: int | None
    own_folder: bool  # whether the workers start in a `Workspace`
    is_search: bool  # whose state may lie in files that were sent with the project
    is_searcher: bool  # whose files go to its chief, and not to the supervisor
    # For a host that shares no files with the supervisor:
    workdir: NotRequired[str]
    setup: NotRequired[str | None]
    folder: NotRequired[str]  # the name of the run's folder there
    shipment: NotRequired[ProjectListing]


class ReserveOrder(OfAttempt):
    """Hold ports for an attempt. Answered by `PortsReply`."""

    type: Literal["reserve"]
    count: int
    range: tuple[int, int] | None


class ListenOrder(OfAttempt):
    """Answer callers with a token, until the next order about workers."""

    type: Literal["listen"]
    port: int
    token: str


class DialOrder(OfAttempt):
    """Try these addresses, ports and tokens. Answered by `DialReply`."""

    type: Literal["dial"]
    targets: list[tuple[str, int, str]]


class FlushOrder(OfAttempt):
    """Send any newer checkpoints."""

    type: Literal["flush"]


class LaunchOrder(OfAttempt):
    """Start this host's workers. Each is answered by `WorkerStarted`."""

    type: Literal["launch"]
    workers: list[WorkerStart]
    peers: list[str]


class _Decided(TypedDict, total=False):
    is_last: bool  # among `tflaunch worker` peers: whether the run ends after this


class TellOrder(_Decided):
    """Pass a message on to every worker."""

    type: Literal["tell"]
    message: WorkerOrder


class StackOrder(_Decided):
    """Dump a worker's Python stack. Answered by `WorkerStack`."""

    type: Literal["stack"]
    rank: int


class StacksOrder(_Decided):
    """Take the stacks of these workers for the user. Each is answered by `StackDump`."""

    type: Literal["stacks"]
    id: str | None  # of the inquiry. Without one they go to the workers' logs, ahead of the next `ClearOrder`.
    ranks: list[int]


class FetchOrder(_Decided):
    """Send the run's files: at its end (`collect`), or in its midst (`fetch`), which is answered by `FetchEnd`."""

    type: Literal["collect", "fetch"]
    id: NotRequired[str]  # of the inquiry
    have: NotRequired[dict[str, list[int]]]  # the stamps of those that were fetched before


class ClearOrder(_Decided, OfAttempt):
    """Kill every worker. Answered by `ClearReply`."""

    type: Literal["clear"]


class CleanOrder(TypedDict):
    """Remove old runs. Answered by `CleanReply`."""

    type: Literal["clean"]
    workdir: str
    only: str | None  # the id of one run
    spare: Sequence[str]  # those of live runs
    everything: bool  # project copies and tflaunch too
    own_files_of: NotRequired[dict[str, str | None]]  # for `rm`: the runs' ids, each with its checkpoint folder


class BareOrder(_Decided):
    """Proof of life (`ping`), or the end of the project's files (`shipped`)."""

    type: Literal["ping", "shipped"]


Question = ReserveOrder | ListenOrder | DialOrder | FlushOrder  # each gets one `Answer`
RunOrder = (
    TellOrder | StackOrder | StacksOrder | FetchOrder | ClearOrder | BareOrder
)  # what the policy and the loop send
Order = ConfigureOrder | Question | LaunchOrder | RunOrder | CleanOrder | ProjectChunk | Copying | reports.BoardLine

# Agent to supervisor


class HostDescription(TypedDict, total=False):
    versions: dict[str, str | None]  # of Python, TensorFlow and Keras
    addresses: list[str]
    memory: int | None
    disk: int
    clock: float
    python: str


class HostReady(HostDescription):
    type: Literal["ready"]
    machine: dict[str, Any]  # a `placement.Machine`
    run_dir: str
    folder_id: str  # the same on all hosts that share the run's folder
    disks: list[str]  # see `store.disks`
    project: str
    checkpoint_dir: str
    shares_checkpoints: bool  # whether the supervisor sees the same folder


class HostFault(TypedDict):
    """The host cannot run workers at all (`unusable`), or its connection has ended (`lost`)."""

    type: Literal["unusable", "lost"]
    reason: str
    check: NotRequired[str]  # as `doctor` names it
    detail: NotRequired[str]
    attempt: NotRequired[int]


class FilesNeeded(TypedDict):
    type: Literal["need"]
    names: list[str]


class PortsReply(OfAttempt):
    type: Literal["ports"]
    ports: list[int]


class DialReply(OfAttempt):
    type: Literal["dialed"]
    results: list[str | None]  # the address under which each target saw us, if it answered


class BareReply(OfAttempt):
    type: Literal["listening", "flushed"]


class ClearReply(OfAttempt):
    type: Literal["cleared"]


class CleanReply(TypedDict):
    type: Literal["cleaned"]
    runs: int
    bytes: int
    live: int
    kept: NotRequired[list[str]]  # for `rm`: the folders that still hold files of the script's


class BareNews(TypedDict):
    """All outputs are sent (`collected`), or a scheduler has sent SIGTERM and the run should stop (`terminated`)."""

    type: Literal["collected", "terminated"]


class Beat(TypedDict):
    """Proof of life."""

    type: Literal["beat"]
    workers: list[reports.BeatRow]


class LogChunk(OfWorker):
    """A piece of a remote worker's output."""

    type: Literal["log"]
    data: str  # base64


class WorkerExited(reports.Ending):
    type: Literal["exited"]
    code: int
    asked: bool  # to stop
    oom: bool
    peak: int  # bytes of memory


class WorkerFrozen(reports.Stamped):
    type: Literal["frozen"]


class WorkerStack(OfWorker):
    type: Literal["stack"]
    stack: str


class StackDump(TypedDict):
    type: Literal["dump"]
    id: str
    rank: int
    pid: int | None
    stack: str
    why: str  # there is none


class FilesGone(TypedDict):
    """Of the files that the supervisor has fetched, those that the script has deleted since."""

    type: Literal["gone"]
    keys: list[str]


class FetchEnd(TypedDict):
    type: Literal["fetch_end"]
    unchanged: int
    busy: list[str]  # the keys of files that are being written


Answer = PortsReply | DialReply | BareReply
WorkerNews = WorkerExited | reports.Error | reports.Again | reports.Stopped | reports.Done | WorkerFrozen | WorkerStack
HostNews = WorkerNews | Beat | ClearReply | BareNews | HostFault  # for the policy
News = HostNews | WorkerStarted | StackDump | reports.Journaled
Outputs = OutputChunk | FilesGone | FetchEnd
FromAgent = News | HostReady | Answer | FilesNeeded | LogChunk | Outputs | Copying | reports.BoardLine

# Supervisor to a command that has left an `events.Inquiry`


class Asked(TypedDict):
    type: Literal["asked"]
    hosts: list[str]  # by rank


class Refusal(TypedDict):
    type: Literal["refused"]
    reason: str


class Needless(TypedDict):
    """The chief's files are on this machine, or on their way as the run ends."""

    type: Literal["needless"]
    is_ending: bool


class FetchProgress(TypedDict):
    type: Literal["progress"]
    bytes: int


class Arrived(TypedDict):
    path: str
    bytes: int


class Fetched(TypedDict):
    type: Literal["fetched"]
    host: str
    arrived: list[Arrived]
    unchanged: int
    busy: list[str]
    removed: list[str]
    problems: list[str]


Reply = Asked | Refusal | Needless | StackDump | FetchProgress | Fetched
