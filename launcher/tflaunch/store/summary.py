"""The fold of a run's journal: what `status`, `ls` and the live view show."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from tflaunch.store.checkpoints import Position
from tflaunch.wire import events, reports

ENDED = ("succeeded", "failed", "stopped")
EXIT_CODES = {"succeeded": 0, "failed": 1, "stopped": 130}
LOSS_POINTS = 120
MAX_NOTICES = 50
MAX_MARKS = 8
_PRIVATE = {"launched", "attempt_pace", "losses", "loss_stride", "loss_count", "epoch_step"}
_PRIVATE |= {"plans", "void_fits", "marks", "halted_at", "is_recovering", "search", "has_searched"}


@dataclass
class Worker:
    rank: int
    host: str
    pid: int | None = None
    state: str = "starting"  # starting, running, finished, failed or stopped
    step: int = 0
    step_time: float | None = None  # seconds
    wait_time: float | None = None  # the part of a step spent in exchanges, waiting for peers included
    wait_share: float | None = None  # the same as a share of all its steps' time
    cpu: float | None = None  # percent of one core
    memory: int | None = None  # resident bytes
    device: str | None = None  # "CPU" or "GPU", once TensorFlow has started in it
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it
    gpu_model: str | None = None
    gpu_use: int | None = None  # percent of the time in which the card ran a kernel, for any process
    gpu_memory: int | None = None  # bytes in use on the card, by all processes
    transport: str | None = None  # "nccl" or "ring", once it has met the others


@dataclass
class Failure:
    attempt: int
    rank: int | None  # None where no worker is to blame, as when the supervisor is killed
    host: str | None
    kind: str
    message: str
    detail: str = ""  # the culprit's traceback or stack
    time: float = 0.0


@dataclass
class Mark:
    """The last checkpoint of a training call, to which the figures go back if the next call is void."""

    fit: int
    step: int
    time: float
    loss_count: int


class Start(TypedDict):
    """The way to an attempt's first step, from the command or from the end of the attempt before."""

    attempt: int
    seconds: float
    parts: dict[str, float]  # by `reports.StartPart`, and "launch" for all that came before the chief's process


@dataclass
class Summary:
    name: str = ""
    dir: str = ""
    script: str = ""
    seed: int | None = None
    raw: bool = False
    state: str = "starting"
    message: str = ""  # why the run ended, where it did not succeed, or what it waits for
    launched: bool = False  # whether any attempt has begun
    attempt: int = 0
    restarts: int = 0
    step: int = 0
    total_steps: int | None = None  # the step at which the current `fit` will end, where known
    epoch: int | None = None  # counted from 1
    epochs: int | None = None
    supervisor_pid: int | None = None
    job: str | None = None  # Slurm's id
    created: float = 0.0
    updated: float = 0.0
    elapsed: float = 0.0  # seconds under a supervisor, up to `updated`
    samples: int = 0  # the rows of the steps that were timed, which are all but those that trace
    training_time: float = 0.0  # the seconds of those steps
    samples_per_second: float | None = None
    attempt_pace: list[float] = field(default_factory=lambda: [0, 0.0])  # the latest attempt's part of those two
    metrics: dict[str, float | None] = field(default_factory=dict)  # None stands for NaN or infinity
    losses: list[float] = field(default_factory=list)  # thinned, from the first step to the latest
    loss_stride: int = 1
    loss_count: int = 0
    epoch_step: int = -1  # at which the latest epoch ended, since the last start or resume
    checkpoint_step: int | None = None
    checkpoint_time: float | None = None
    resumed_from: int | None = None
    start: Start | None = None  # the latest that followed no failure
    recovery: Start | None = None  # the latest that did
    halted_at: float | None = None  # since when the run has been on its way to a first step
    is_recovering: bool = False
    notices: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # what Keras wrote for the script
    trackers: dict[str, str] = field(default_factory=dict)  # the ids of its tracker runs, and notes on them
    search: reports.Searching | None = None  # the latest word of a chief of `tune` that is still there
    has_searched: bool = False
    sharing: list[reports.Shared] = field(default_factory=list)
    shares: list[int] | None = None  # each rank's weight in a batch, once an epoch of the latest attempt has ended
    straggler: reports.Straggler | None = None
    ring_cause: str = ""  # why the latest attempt's GPUs do not use NCCL
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `WorkerSettings`, as for the next
    void_fits: list[int] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)  # of the latest calls, in their order
    workers: list[Worker] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def next_attempt(self) -> int:
        return self.attempt + 1 if self.launched else 0

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Summary:
        summary = cls(**data)
        summary.workers = [Worker(**worker) for worker in data["workers"]]
        summary.failures = [Failure(**failure) for failure in data["failures"]]
        summary.marks = [Mark(**mark) for mark in data.get("marks", [])]
        return summary

    def public(self) -> dict[str, Any]:
        """The journal's part of what `status --json` prints."""
        return {key: value for key, value in asdict(self).items() if key not in _PRIVATE}

    def apply(self, event: events.Event) -> None:
        """Fold one event in. Unknown types are passed over, so that a format can grow without a new version."""
        if self.updated and event["type"] != "supervisor":
            self.elapsed += max(0.0, event["time"] - self.updated)
        self.updated = event["time"]
        if event["type"] in ("supervisor", "attempt", "failure", "again"):
            self.search = None
        match event["type"]:
            case "run":
                self.name, self.script, self.created = event["name"], event["script"], event["time"]
                self.seed, self.raw = event["seed"], event["raw"]
            case "supervisor":
                self._note_supervisor(event)
            case "job":
                self.job = event["id"]
            case "queued":
                self.state, self.message, self.workers, self.supervisor_pid = "starting", event["message"], [], None
            case "attempt":
                self.launched, self.attempt, self.resumed_from = True, event["attempt"], None
                self.restarts += bool(event["restart"])
                self.attempt_pace, self.epoch_step = [0, 0.0], -1
                self.halted_at, self.is_recovering = self.halted_at or event["time"], bool(event["restart"])
                self.ring_cause, self.shares, self.straggler = "", None, None
                self.workers = [Worker(rank, host) for rank, host in enumerate(event["hosts"])]
            case "state":
                self.state, self.message = event["state"], event.get("message", "")
                for worker in self.workers:
                    if self.ended and worker.state in ("starting", "running"):
                        worker.state = "finished" if self.state == "succeeded" else "stopped"
            case "worker":
                worker = self.workers[event["rank"]]
                worker.state, worker.pid = event["state"], event.get("pid", worker.pid)
            case "progress":
                self._note_progress(event)
            case "epoch":
                self.metrics, self.epoch_step = dict(event["metrics"]), event.get("step", -1)
            case "checkpoint":
                self._note_checkpoint(event)
            case "resumed":
                self.resumed_from = self.step = event["step"]
                self.epoch_step = -1
            case "first_step":
                self._note_first_step(event)
            case "notice":
                self.notices = [*self.notices, event["message"]][-MAX_NOTICES:]
            case "file":
                self.files = [*(path for path in self.files if path != event["path"]), event["path"]][-MAX_NOTICES:]
            case "tracker":
                self.trackers[event["name"]] = event["id"]
            case "search":
                self.search, self.has_searched = event, True
            case "sharing":
                self._note_sharing(event)
            case "shares":
                self.shares, self.straggler = event["shares"], event["straggler"]
            case "device":
                self._note_device(event)
            case "again":
                self.halted_at = event["time"]
                self.plans[event["key"]] = event["plan"]
                if event["void_fit"] is not None:
                    self._void(event["void_fit"])
            case "failure":
                self.halted_at = event["time"]
                rank, said = event["rank"], (event["kind"], event["message"], event["detail"])
                self.failures.append(Failure(event["attempt"], rank, event["host"], *said, event["time"]))
                if rank is not None and rank < len(self.workers):
                    self.workers[rank].state = "failed"

    def _note_supervisor(self, event: events.Supervisor) -> None:
        if event.get("takeover"):  # of a job that has gone on elsewhere
            self.supervisor_pid = event["pid"]
            return
        self.supervisor_pid, self.state, self.message = event["pid"], "starting", ""
        self.notices, self.workers, self.halted_at = [], [], event["time"]
        if event.get("fresh"):
            self.step, self.losses, self.loss_stride, self.loss_count = 0, [], 1, 0
            self.metrics, self.checkpoint_step, self.checkpoint_time = {}, None, None
            self.samples, self.training_time, self.samples_per_second, self.trackers = 0, 0.0, None, {}
            self.sharing, self.plans, self.void_fits, self.marks = [], {}, [], []
            self.start = self.recovery = None

    def _note_first_step(self, event: reports.FirstStep) -> None:
        if event["attempt"] != self.attempt or self.halted_at is None:
            return
        own = sum(event["parts"].values())
        launch = max(0.0, event["time"] - self.halted_at - own)
        parts = {**event["parts"], "launch": round(launch, 3)}
        start = Start(attempt=self.attempt, seconds=round(launch + own, 3), parts=parts)
        self.start, self.recovery = (self.start, start) if self.is_recovering else (start, self.recovery)
        self.halted_at = None

    def _note_checkpoint(self, event: reports.Checkpoint) -> None:
        if position := Position.parse(event.get("name", "")):
            if position.fit in self.void_fits:  # it was being written when its call was found void
                return
            mark = Mark(position.fit, event["step"], event["time"], self.loss_count)
            self.marks = [*(earlier for earlier in self.marks if earlier.fit < mark.fit), mark][-MAX_MARKS:]
        self.checkpoint_step, self.checkpoint_time = event["step"], event["time"]
        self.step = max(self.step, event["step"])

    def _note_sharing(self, event: reports.Sharing) -> None:
        known = {(one["site"], one["what"]): one for one in self.sharing}
        site, what = event["site"], event["what"]
        known[site, what] = {"site": site, "what": what, "way": event["way"], "cause": event["cause"]}
        self.sharing = list(known.values())[-MAX_NOTICES:]

    def _note_device(self, event: reports.Device) -> None:
        if event["attempt"] == self.attempt and event["rank"] < len(self.workers):
            worker, self.ring_cause = self.workers[event["rank"]], event["cause"] or self.ring_cause
            worker.device, worker.gpu, worker.gpu_model = event["device"], event["gpu"], event["gpu_model"]
            worker.transport = event["transport"]

    def _void(self, fit: int) -> None:
        """Take the figures back to the end of the call before."""
        self.void_fits = sorted({*self.void_fits, fit})
        self.marks = [mark for mark in self.marks if mark.fit < fit]
        last = self.marks[-1] if self.marks else None
        self.checkpoint_step, self.checkpoint_time = (last.step, last.time) if last else (None, None)
        self.step, self.loss_count = (last.step, last.loss_count) if last else (0, 0)
        self.losses = self.losses[: math.ceil(self.loss_count / self.loss_stride)]
        self.loss_stride, self.metrics = self.loss_stride if self.losses else 1, {}
        self.epoch = self.epochs = self.total_steps = None

    def _note_progress(self, event: events.Progress) -> None:
        for row in event["workers"]:
            worker = self.workers[row["rank"]]
            for key in ("step", "step_time", "wait_time", "wait_share", "cpu", "memory", "gpu_use", "gpu_memory"):
                setattr(worker, key, row.get(key, getattr(worker, key)))
        moved = event.get("step", self.step) != self.step
        for key in ("step", "total_steps", "epoch", "epochs"):
            setattr(self, key, event.get(key, getattr(self, key)))
        if event.get("samples"):
            self.samples += event["samples"] - int(self.attempt_pace[0])
            self.training_time = round(self.training_time + event["training_time"] - self.attempt_pace[1], 6)
            self.attempt_pace = [event["samples"], event["training_time"]]
            self.samples_per_second = round(self.samples / self.training_time, 2) if self.training_time else None
        if self.step > self.epoch_step:  # progress is sampled, so a sample may arrive after its epoch's own result
            self.metrics.update(event.get("metrics", {}))
        loss = self.metrics.get("loss")
        if moved and loss is not None:
            self._add_loss(loss)

    def _add_loss(self, loss: float) -> None:
        if self.loss_count % self.loss_stride == 0:
            self.losses.append(loss)
        self.loss_count += 1
        if len(self.losses) > LOSS_POINTS:
            self.losses, self.loss_stride = self.losses[::2], self.loss_stride * 2
