"""What the API server says of a Job and its pods, and the words for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tflaunch.backends.kubernetes.manifests import CONTAINER, EXIT_SIGTERM, INDEX, Object

# The warnings that the cluster has recorded about the object with a given uid.
Warnings = Callable[[str], list[Object]]


def condition(owner: Object, type: str, status: str = "True") -> Object | None:
    conditions = owner.get("status", {}).get("conditions") or []
    return next((one for one in conditions if (one["type"], one["status"]) == (type, status)), None)


def _words(source: Object) -> str:
    return ": ".join(filter(None, (source.get("reason"), source.get("message", "").strip())))


def _event_time(event: Object) -> str:
    return event.get("lastTimestamp") or event.get("eventTime") or ""


@dataclass
class Pod:
    data: Object

    def __post_init__(self) -> None:
        metadata, status = self.data["metadata"], self.data["status"]
        self.name, self.uid, self.created = metadata["name"], metadata["uid"], metadata["creationTimestamp"]
        self.rank = int(metadata["annotations"][INDEX])
        self.leaving = "deletionTimestamp" in metadata
        self.ended = status.get("phase") in ("Succeeded", "Failed")
        # The state is that of the worker's container, and not of one that the cluster has added.
        containers = status.get("containerStatuses") or []
        self.state: Object = next((one.get("state", {}) for one in containers if one["name"] == CONTAINER), {})
        self.has_output = "running" in self.state or "terminated" in self.state
        self.exit_code: int | None = self.state.get("terminated", {}).get("exitCode")

    def loss(self) -> str | None:
        """Why the pod ended, unless the worker ended it with a verdict of its own."""
        if disruption := condition(self.data, "DisruptionTarget"):
            return f"pod {self.name} was evicted ({_words(disruption)})"
        if self.data["status"].get("phase") != "Failed":
            return None
        if self.exit_code in (None, EXIT_SIGTERM):
            return f"pod {self.name} was ended ({_words(self.data['status']) or 'SIGTERM'})"
        ending = self.state["terminated"]
        # Any other message is the end of the pod's output.
        why = _words(ending) if ending.get("reason") in ("StartError", "ContainerCannotRun") else ending.get("reason")
        return f"pod {self.name} ended with code {self.exit_code}" + (f" ({why})" if why not in (None, "Error") else "")

    def obstacle(self, warnings: Warnings) -> str:
        if self.ended:
            return f"waiting for Kubernetes to replace pod {self.name}"
        if self.leaving:
            return f"waiting for pod {self.name} to end"
        if unscheduled := condition(self.data, "PodScheduled", "False"):
            return f"pod {self.name} cannot be scheduled: {unscheduled.get('message') or unscheduled.get('reason')}"
        waiting = self.state.get("waiting", {})
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
            return f"pod {self.name} cannot start: {_words(waiting)}"
        # A volume that does not mount shows only as an event.
        if found := [one for one in warnings(self.uid) if one.get("reason") != "FailedScheduling"]:
            return f"pod {self.name} cannot start: {_words(max(found, key=_event_time))}"
        return f"waiting for pod {self.name} to start"


@dataclass(frozen=True)
class Status:
    job: Object | None  # None once it is deleted
    pods: list[Pod]  # by rank, and then by age

    @classmethod
    def of(cls, items: list[Object]) -> Status:
        jobs = [one for one in items if one["kind"] == "Job" and "deletionTimestamp" not in one["metadata"]]
        pods = [Pod(one) for one in items if one["kind"] == "Pod" and INDEX in one["metadata"].get("annotations", {})]
        return cls(jobs[0] if jobs else None, sorted(pods, key=lambda pod: (pod.rank, pod.created, not pod.ended)))

    @property
    def outcome(self) -> tuple[str, str] | None:
        """Known as soon as the Job's fate is, when pods may still be ending."""
        job = self.job or {}
        if condition(job, "Complete") or condition(job, "SuccessCriteriaMet"):
            return "succeeded", ""
        failure = condition(job, "Failed") or condition(job, "FailureTarget")
        return ("failed", _words(failure)) if failure else None

    def obstacle(self, workers: int, warnings: Warnings) -> str | None:
        """What keeps the workers from all running."""
        if self.job is None:
            return None
        if self.job["spec"].get("suspend"):
            return "the Job is suspended, as when it waits in a queue"
        latest = {pod.rank: pod for pod in self.pods}
        vacant = [rank for rank in range(workers) if rank not in latest or latest[rank].ended]
        if vacant:
            newest = max((pod.created for pod in self.pods), default="")
            refusals = [one for one in warnings(self.job["metadata"]["uid"]) if _event_time(one) >= newest]
            if refusals:
                return f"Kubernetes cannot create a pod: {max(refusals, key=_event_time).get('message')}"
        stuck = [pod for pod in latest.values() if (pod.ended and pod.loss()) or pod.leaving or not pod.has_output]
        if stuck:
            # Only one pod's events are fetched, so a pod that gives its reason by itself goes first.
            reasons = [pod.obstacle(lambda _: []) for pod in stuck]
            reason = next((one for one in reasons if not one.startswith("waiting")), None)
            more = f" (and {len(stuck) - 1} more)" if len(stuck) > 1 else ""
            return f"{reason or stuck[0].obstacle(warnings)}{more}"
        missing = [rank for rank in vacant if rank not in latest]
        return f"waiting for Kubernetes to create the pod of rank {missing[0]}" if missing else None
