"""Where the objects of a run's latest `up` or `restart` are, kept so that any later command finds them."""

from __future__ import annotations

from dataclasses import dataclass

from tflaunch.backends.kubernetes.kubectl import Kubectl
from tflaunch.backends.kubernetes.manifests import LABEL
from tflaunch.store import stored
from tflaunch.store.paths import RunPaths


@dataclass(frozen=True)
class Submission:
    kubectl: Kubectl
    number: int
    name: str  # of every object
    kinds: list[str]
    workers: int
    generation: int
    first_attempt: int  # the pods count from 0 again after `restart --fresh`, and the journal does not

    @classmethod
    def load(cls, paths: RunPaths) -> Submission | None:
        remedy = f"Look for the run's Job with `kubectl get jobs -l {LABEL}`"
        return stored.load(paths.kubernetes_launch, cls, remedy) if paths.kubernetes_launch.exists() else None

    def save(self, paths: RunPaths) -> None:
        stored.save(paths.kubernetes_launch, self)

    @property
    def selector(self) -> str:
        return f"--selector={LABEL}={self.name}"

    def delete(self, *kinds: str) -> None:
        """By name, which needs no right to list Secrets. The pods follow their Job, within their grace period."""
        names = [f"{kind}/{self.name}" for kind in kinds or reversed(self.kinds)]
        self.kubectl.run("delete", *names, "--ignore-not-found", "--wait=false")
