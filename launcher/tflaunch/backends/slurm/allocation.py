"""The supervisor as a batch job. When Slurm takes the nodes away, it checkpoints and goes back to the queue."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from tflaunch.backends.slurm import jobs
from tflaunch.backends.slurm.jobs import Job
from tflaunch.errors import UsageError
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths
from tflaunch.supervisor.loop import Supervisor
from tflaunch.supervisor.state import Outcome
from tflaunch.transports.slurm import call

MAX_BARREN = 3


class BatchSupervisor(Supervisor):
    def __init__(self, paths: RunPaths) -> None:
        self.job = Job.of(paths)
        super().__init__(paths, fresh=False, launch=self.job.launch)
        self.first_checkpoint = self.summary.checkpoint_step
        self.is_out_of_time = False
        signal.signal(signal.SIGUSR1, self._on_warning)

    def _on_warning(self, *_: object) -> None:
        self.is_out_of_time = True
        self.events.append({"type": "stop"})

    def conclude(self, outcome: Outcome) -> None:
        if outcome.state != "stopped" or self.was_asked_to_stop or runs.wants_stop(self.paths):
            super().conclude(outcome)
            return
        # A cancellation, a preemption and a requeue by hand all arrive as SIGTERM.
        facts: dict[str, str] = {}
        with suppress(UsageError):
            facts = jobs.ask(self.paths, self.job)
        restarts = facts.get("Restarts", "")
        if restarts.isdigit() and int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            self._wait_in_queue("Slurm has requeued the job")
        elif facts.get("PreemptTime", "None") != "None":
            self._requeue("the job was preempted")
        elif facts.get("Reason") == "TimeLimit" or (self.is_out_of_time and facts.get("JobState") in (None, "RUNNING")):
            self._requeue_if_useful()
        else:
            super().conclude(Outcome("stopped", f"Slurm job {self.job.id} was cancelled"))

    def _requeue_if_useful(self) -> None:
        # Under --raw the script keeps its own checkpoints, and nothing is known of them.
        advanced = self.config.raw or self.summary.checkpoint_step != self.first_checkpoint
        self.job.barren = 0 if advanced else self.job.barren + 1
        self.job.save(self.paths)
        if self.job.barren < MAX_BARREN:
            self._requeue("the time limit is near")
        else:
            why = f"{MAX_BARREN} allocations in a row ran out of time before a new checkpoint. Raise slurm.time"
            super().conclude(Outcome("failed", why))

    def _requeue(self, why: str) -> None:
        self._wait_in_queue(why)  # first, since Slurm may end this process at once
        try:
            call("scontrol", "requeue", self.job.id)
        except UsageError as error:
            if "pending" not in str(error):  # else Slurm has done it meanwhile
                super().conclude(Outcome("stopped", f"{why}, and Slurm did not requeue it: {error}"))

    def _wait_in_queue(self, why: str) -> None:
        step = self.summary.checkpoint_step
        resume = "" if step is None else f" from step {step:,}"
        self.recorder.record("queued", {"message": f"{why}. The run goes on{resume} in the next allocation"})
