"""What the commands call for a run on Kubernetes."""

import base64
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from tflaunch import text
from tflaunch.backends.kubernetes import manifests
from tflaunch.backends.kubernetes.kubectl import Kubectl, KubectlError
from tflaunch.backends.kubernetes.status import Status
from tflaunch.backends.kubernetes.submission import Submission
from tflaunch.config.run import JOIN_SECRET_VARIABLE, RunConfig
from tflaunch.errors import Unanswered, UsageError
from tflaunch.store import runs, supervision
from tflaunch.store.journal import fold
from tflaunch.store.locks import Lock
from tflaunch.store.paths import RunPaths
from tflaunch.wire.events import State, state_event

SHARES_FILES = IN_ALLOCATION = False
FIXED_SIZE = "a Job has a fixed size"
WATCHER = "tflaunch.kubernetes"


def describe(config: RunConfig, env: dict[str, str]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_text(self, value: str) -> yaml.ScalarNode:
            # kubectl takes more words for numbers and booleans than PyYAML does, such as 1e5 and y.
            plain = len(value) > 1 and value[0].isalpha()
            return self.represent_scalar("tag:yaml.org,2002:str", value, None if plain else '"')

    Dumper.add_representer(str, Dumper.represent_text)
    manifests.check(config, env)
    # Manifests that are applied by hand must not have "***" for a secret. Without one, pods are known by address.
    objects = _draft(config, env, config.scheduler_settings.get("namespace"))
    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=2**20)


def check(config: RunConfig, env: dict[str, str]) -> str:
    manifests.check(config, env)
    env = _with_join_secret(config, env)
    with _refusals(env):
        kubectl = _pin(config)
        kubectl.create(_draft(config, env, kubectl.namespace), "--dry-run=server")
    return "Kubernetes would accept the job"


def submit(paths: RunPaths, config: RunConfig, env: dict[str, str], lock: int, *, fresh: bool) -> None:
    previous, summary = Submission.load(paths), fold(paths)
    number = previous.number + 1 if previous else 0
    name = manifests.object_name(config, number)
    first_attempt = summary.next_attempt
    if previous and previous.generation == config.generation:
        first_attempt = previous.first_attempt
    manifests.check(config, env)
    env = _with_join_secret(config, env)
    with _refusals(env):
        kubectl = previous.kubectl if previous else _pin(config)
        objects = manifests.build(config, env, name, kubectl.namespace)
        if previous:  # first, since its objects count against a quota
            previous.delete()
        # kubectl goes on past an object that is refused, and the Job must not start without the others.
        kubectl.create(objects, "--dry-run=server")
        kinds = [one["kind"].lower() for one in objects]
        launch = Submission(kubectl, number, name, kinds, config.workers or 1, config.generation, first_attempt)
        launch.save(paths)
        _create(launch, objects)
    supervision.detach(paths, lock, WATCHER, ["--fresh"] if fresh else [])


def has_job(paths: RunPaths) -> bool:
    return paths.kubernetes_launch.exists()


def look(paths: RunPaths) -> State | None:
    if Submission.load(paths) is None:
        return state_event("failed", "`up` was ended before it had submitted the job")
    with closing(Lock(paths.supervisor_lock)) as lock:
        while not lock.take():
            if lock.fd is None and (runs.is_supervised(paths) or lock.has_live_holder):
                return None
            time.sleep(0.02)  # the last watcher's machine is lost
        if lock.fd is not None and not fold(paths).ended:
            supervision.detach(paths, lock.fd, WATCHER, ["--takeover"])
    if runs.is_supervised(paths) or fold(paths).ended:
        return None
    return state_event("failed", f"the job may still run, but its watcher does not start (see {paths.supervisor_log})")


def stop(paths: RunPaths, *, force: bool) -> None:
    """While the run is live only its Job goes. The watcher deletes the rest once the pods have checkpointed."""
    if (launch := Submission.load(paths)) is None:
        return
    unwatched = not fold(paths).ended and not runs.is_supervised(paths) and look(paths)
    ended = fold(paths).ended
    try:
        launch.delete(*([] if ended or unwatched else ["job"]))
    except KubectlError as error:
        if force and not ended:  # the watcher ends the run, and says what may be left
            return
        outlook = "Try again" if ended else "tflaunch goes on trying in the background, until `down --now`"
        raise UsageError(f"cannot delete the job {launch.name}: {error}\n{outlook}.") from None


def stacks(paths: RunPaths) -> str:
    """What `tflaunch stacks` prints in the pod of rank 0, which supervises the others."""
    name, launch = paths.root.name, Submission.load(paths)
    try:
        pods = Status.of(launch.kubectl.read("get", "jobs,pods", launch.selector)["items"]).pods if launch else []
        if not launch or not (chiefs := [pod.name for pod in pods if pod.rank == 0 and "running" in pod.state]):
            raise Unanswered(f"{name} has no stacks to show: the pod of its rank 0 is not running.")
        command = "exec", chiefs[0], f"--container={manifests.CONTAINER}", "--", "tflaunch", "stacks", name
        return launch.kubectl.run(*command).decode(errors="replace").rstrip()
    except KubectlError as error:
        needs = "That needs the right to `kubectl exec`, and an image whose tflaunch has `stacks`"
        raise Unanswered(f"cannot ask the pod of rank 0 for the stacks of {name}. {needs}.\n{error}") from None


def _with_join_secret(config: RunConfig, env: dict[str, str]) -> dict[str, str]:
    """Each launch has a new one, which is kept nowhere but in its Secret."""
    return {**env, JOIN_SECRET_VARIABLE: secrets.token_hex(32)} if (config.workers or 1) > 1 else env


def _pin(config: RunConfig) -> Kubectl:
    return Kubectl.pin(config.scheduler_settings.get("context"), config.scheduler_settings.get("namespace"))


def _draft(config: RunConfig, env: dict[str, str], namespace: str | None) -> list[manifests.Object]:
    """For a run that does not exist yet."""
    config = replace(config, name=runs.likely_name(config), token="0" * 8)
    return manifests.build(config, dict.fromkeys(env, "***"), manifests.object_name(config, 0), namespace)


@contextmanager
def _refusals(env: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except KubectlError as error:
        encoded = [base64.b64encode(os.fsencode(value)).decode() for value in env.values()]
        escaped = [json.dumps(value, ensure_ascii=False)[1:-1] for value in env.values()]
        reason = text.mask(str(error), [*env.values(), *encoded, *escaped])
        raise UsageError(f"cannot start the job on Kubernetes: {reason}") from None


def _create(launch: Submission, objects: list[manifests.Object]) -> None:
    try:
        launch.kubectl.create(objects)
    except KubectlError as error:
        try:
            launch.delete()
        except KubectlError:
            command = f"kubectl delete {','.join(launch.kinds)} {launch.name} --ignore-not-found"
            raise KubectlError(f"{error}\nSome of its objects may be left. Remove them with `{command}`.") from None
        raise
