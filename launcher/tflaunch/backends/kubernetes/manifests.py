"""The objects of one launch of a run."""

import json
import posixpath
import re
from typing import Any

from tflaunch.config.run import JOIN_SECRET_VARIABLE, RunConfig
from tflaunch.errors import UsageError
from tflaunch.wire import targets
from tflaunch.wire.settings import Training

Object = dict[str, Any]

PORT = 2222
CONTAINER = "worker"
LABEL = "tflaunch/job"
INDEX = "batch.kubernetes.io/job-completion-index"
GRACE = 120  # seconds. A worker needs up to 30 s and three steps to checkpoint.
EXIT_SIGTERM = 143
FINAL_EXITS = [1, 2]
DEFAULT_MOUNT = "/checkpoints"
DEFAULT_USER = 1000
SHARED_MEMORY = "1Gi"  # only what is used counts as the pod's memory
# A pod's host name holds 63 characters, and TF_CONFIG, with two names for each of 1024 workers, 128 KiB.
_MAX_STEM = 24
_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"


def object_name(config: RunConfig, launch: int) -> str:
    """Each launch has its own objects, so pods that linger on a dead node cannot be taken for those of the next."""
    stem = re.sub("[^a-z0-9]+", "-", str(config.name).lower())[:_MAX_STEM].strip("-")
    return "-".join(filter(None, ["tfl", stem, config.token, f"r{launch}" if launch else ""]))


def volume_folder(config: RunConfig) -> str:
    """In the pods. Many users' runs can share a claim, and `restart --fresh` starts in an empty folder."""
    return posixpath.join(_mount(config), config.run_id + (f"-fresh-{config.generation}" if config.generation else ""))


def build(config: RunConfig, env: dict[str, str], name: str, namespace: str | None) -> list[Object]:
    """The Job comes last, so that no pod starts before its Secret and its policy exist."""
    own = {LABEL: name}
    labels = {"app.kubernetes.io/managed-by": "tflaunch", **own}
    metadata = {"name": name, **({"namespace": namespace} if namespace else {}), "labels": labels}

    def make(version: str, kind: str, **body: Any) -> Object:
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    pods = {"podSelector": {"matchLabels": own}}
    policy = {**pods, "policyTypes": ["Ingress"], "ingress": [{"from": [pods]}]}  # on all ports, as NCCL picks its own
    ports = [{"name": "workers", "port": PORT}]
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": own, "ports": ports}
    template = {"metadata": {"labels": labels}, "spec": _pod(config, env, name)}
    return [
        *([make("v1", "Secret", immutable=True, stringData=env)] if env else []),
        make("networking.k8s.io/v1", "NetworkPolicy", spec=policy),
        make("v1", "Service", spec=service),
        make("batch/v1", "Job", spec=_job(config.workers or 1, template)),
    ]


def check(config: RunConfig, env: dict[str, str]) -> None:
    for key, what in (("image", "the image that holds your code"), ("volume_claim", "a claim for the checkpoints")):
        if not config.scheduler_settings.get(key):
            raise UsageError(f'the spec has no "{key}" under "kubernetes". Add it, and name {what}.')
    for key in env.keys() & {"TFLAUNCH_HOME", JOIN_SECRET_VARIABLE, _INDEX_VARIABLE}:
        raise UsageError(f"tflaunch sets {key} in each pod, so it cannot be given. Remove it.")
    texts = {"the script's command": "".join([config.script, *config.args]), **env}
    for what in (what for what, text in texts.items() if re.search("[\ud800-\udfff]", text)):
        raise UsageError(f"{what} holds bytes that are not UTF-8, which Kubernetes cannot pass on. Encode them.")


def _mount(config: RunConfig) -> str:
    return config.checkpoint_dir or DEFAULT_MOUNT


def _volumes(config: RunConfig) -> dict[str, tuple[str, Object]]:
    """Where each is mounted, and its source. Each communicator of NCCL takes half of a pod's usual /dev/shm."""
    settings = config.scheduler_settings
    claim = _mount(config), {"persistentVolumeClaim": {"claimName": settings["volume_claim"]}}
    shared_memory = "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": SHARED_MEMORY}}
    return {"checkpoints": claim, **({"shared-memory": shared_memory} if settings.get("gpus") else {})}


def _job(workers: int, template: Object) -> Object:
    def on_exit(action: str, codes: list[int]) -> Object:
        return {"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": codes}}

    return {
        "completionMode": "Indexed",
        "completions": workers,
        "parallelism": workers,
        "backoffLimit": max(6, 3 * workers),  # a model that is too large takes all the pods down at once
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                on_exit("Ignore", [EXIT_SIGTERM]),
                on_exit("FailJob", FINAL_EXITS),
            ]
        },
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "template": template,
    }


def _pod(config: RunConfig, env: dict[str, str], name: str) -> Object:
    settings = config.scheduler_settings
    user = settings.get("user") or DEFAULT_USER
    pod = {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": GRACE,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "shareProcessNamespace": True,  # as process 1, the worker would ignore an early SIGTERM and collect orphans
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": user,
            "fsGroup": user,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(config, env, name)],
        "volumes": [{"name": name, **source} for name, (_, source) in _volumes(config).items()],
    }
    if selector := settings.get("node_selector"):
        pod["nodeSelector"] = selector
    if tolerations := settings.get("tolerations"):
        pod["tolerations"] = [{key: one[key] for key in one if one[key] not in ("", None)} for one in tolerations]
    if runtime_class := settings.get("runtime_class"):
        pod["runtimeClassName"] = runtime_class
    if secret := settings.get("pull_secret"):
        pod["imagePullSecrets"] = [{"name": secret}]
    return pod


def _container(config: RunConfig, env: dict[str, str], name: str) -> Object:
    settings = config.scheduler_settings
    peers = [f"{name}-{rank}.{name}:{PORT}" for rank in range(config.workers or 1)]
    variables = {
        "TF_CONFIG": json.dumps({"cluster": {"worker": peers}}),
        "TFLAUNCH_HOME": volume_folder(config),
        **({} if "HOME" in env else {"HOME": "/tmp"}),  # the image may not know the user, and Keras writes there
    }
    amounts = {"cpu": settings.get("cpu"), "memory": settings.get("memory"), "nvidia.com/gpu": settings.get("gpus")}
    resources = {key: str(amount) for key, amount in amounts.items() if amount}
    return {
        "name": CONTAINER,
        "image": settings["image"],
        "command": ["tflaunch", "worker", f"--rank=$({_INDEX_VARIABLE})"],
        "args": [
            *map(
                _literal,
                [
                    *_options(config, env),
                    *["--"] * targets.is_file(config.script),
                    *targets.words(config.script),
                    *config.args,
                ],
            )
        ],
        "env": [
            {"name": _INDEX_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}},
            *({"name": key, "value": _literal(value)} for key, value in variables.items()),
        ],
        **({"envFrom": [{"secretRef": {"name": name}}]} if env else {}),
        **({"resources": {"requests": resources, "limits": resources}} if resources else {}),
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in _volumes(config).items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def _options(config: RunConfig, env: dict[str, str]) -> list[str]:
    training = config.training
    values = {
        "cluster": "/dev/null",  # the image may hold an older spec
        "name": config.name,
        "seed": training.seed,
        "checkpoint-dir": posixpath.join(volume_folder(config), "checkpoints"),
        "checkpoint-every": training.checkpoint_every and _interval(*training.checkpoint_every),
        "checkpoint-keep": training.checkpoint_keep,
        "max-restarts": config.max_restarts,
        "hang-timeout": config.hang_timeout and _interval("seconds", config.hang_timeout),
        "cores": config.cores,
        # Named, a GPU that the pod holds but cannot see stops the run.
        "gpus": "none" if config.hosts[0].gpus == [] else "0" if config.scheduler_settings.get("gpus") else None,
        "input": training.input,
    }
    for option in ("collectives", "shares", "compress"):  # an image may hold a tflaunch that does not know them
        if getattr(training, option) != getattr(Training, option):
            values[option] = getattr(training, option)
    switches = {
        "events": True,
        "raw": config.raw,
        "new-args": config.has_new_args,
        "no-guard": not training.guard,
        "no-gradient-check": not training.gradient_check,
        "local-batchnorm": not training.sync_batchnorm,
        "allow-untested-keras": training.allow_untested_keras,
    }
    return [
        *(f"--{option}={value}" for option, value in values.items() if value is not None),
        *(f"--{option}" for option, wanted in switches.items() if wanted),
        *(f"--secret-env={key}" for key in env if key != JOIN_SECRET_VARIABLE),
    ]


def _interval(unit: str, count: float) -> str:
    if unit == "seconds":
        return f"{max(count, 0.001):.3f}".rstrip("0").rstrip(".") + "s"
    return "epoch" if unit == "epoch" else f"{count:.0f}steps"


def _literal(text: str) -> str:
    """The kubelet expands $(NAME), and turns $$ into $."""
    return text.replace("$", "$$")
