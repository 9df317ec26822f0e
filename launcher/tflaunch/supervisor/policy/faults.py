"""Putting what happened to a worker into words."""

import re
import signal
from functools import partial
from typing import Any

from tflaunch import text
from tflaunch.supervisor.policy.state import Fault, State
from tflaunch.wire.messages import WorkerExited
from tflaunch.wire.reports import Again, Error

# Pattern in the error, kind of failure, whether another attempt can help, and what it means.
KNOWN_ERRORS = [
    (
        r"NotFoundError: [^\n]*tensorflow-plugins/libmetal_plugin",
        "exception",
        False,
        "TensorFlow cannot be imported, because the tensorflow-metal plugin does not fit it. For Apple's GPU, run "
        '`pip install "tensorflow==2.19.*" "tensorflow-metal==1.2.*"` under Python 3.12 or older. '
        "For the CPU, run `pip uninstall tensorflow-metal`.",
    ),
    (
        r"NotFoundError: [^\n]*/tensorflow-plugins/",
        "exception",
        False,
        "TensorFlow cannot be imported, because a plugin in tensorflow-plugins does not load. "
        "Uninstall the plugin's package, or install a TensorFlow that it was built for.",
    ),
    (
        r"No registered '\w+' OpKernel for 'GPU'.*Collective",
        "exception",
        False,
        "This accelerator has no kernels for TensorFlow's collectives, as with Apple's Metal. Run with `--gpus none`.",
    ),
    (
        r"\bBdbQuit\b",
        "exception",
        False,
        "The debugger has no terminal here. Run with `--workers 1` and without `--raw`, or add `--env PYTHONBREAKPOINT=0`.",
    ),
    (r"Could not start gRPC server", "startup", True, "Another program took its port. Each attempt gets new ports."),
    (
        r"\bMemoryError\b|OOM when allocating|CUDA_ERROR_OUT_OF_MEMORY|std::bad_alloc",
        "oom",
        True,
        "Lower the batch size, or put fewer workers on the host.",
    ),
    (r"No space left on device", "exception", True, "The disk is full."),
    (
        r"ncclInvalidUsage|NCCL.*(unhandled|invalid usage)",
        "exception",
        True,
        "NCCL could not connect the GPUs. `--env NCCL_DEBUG=INFO` puts its reasons in the logs.",
    ),
    (
        r"(?i)driver version is insufficient|DNN library (is not found|initialization failed)",
        "exception",
        False,
        "The GPU's driver or cuDNN does not fit this TensorFlow. Mend them, or run with `--gpus none`.",
    ),
]


def meaning_in(message: str) -> str:
    """The part of a failure's message that explains a known error, or nothing."""
    return next((meaning for *_, meaning in KNOWN_ERRORS if meaning in message), "")


def _fault(state: State, index: int, kind: str, what: str, tail: str = "", **rest: Any) -> Fault:
    rank = state.ranks[index]
    when = f" at step {rank.step:,}" if rank.step else ""
    message = f"rank {index} on {rank.host} {what}{when}{tail}"
    return Fault(index, rank.host, kind, message if message.endswith((".", "?")) else message + ".", **rest)


def _signature(kind: str, cause: str) -> str:
    return f"{kind} {re.sub(r'0x[0-9a-f]+|[0-9]+', '', cause)}"


def raised(state: State, error: Error) -> Fault:
    index, missing = error.get("blame", error.get("rank", 0)), error.get("missing")
    return _explained(state, index, error["kind"], error["retry"], error["message"], error["detail"], missing)


def _explained(state: State, index: int, kind: str, retry: bool, cause: str, detail: str, missing: str | None) -> Fault:
    signature = _signature(kind, cause)
    for pattern, known_kind, known_retry, meaning in KNOWN_ERRORS:
        if re.search(pattern, f"{cause}\n{detail}", re.DOTALL):
            kind, retry, cause = known_kind, known_retry, f"{cause.rstrip('.')}. {meaning}"
            break
    if missing:
        retry, cause = False, f"{cause.rstrip('.')}. {missing}"
    what = {"oom": "ran out of memory", "diverged": "parted from the others"}.get(kind, "failed")
    return _fault(state, index, kind, what, f": {cause}", detail=detail, retry=retry, signature=signature)


def exited(state: State, event: WorkerExited) -> Fault:
    """For a worker that ended without a word of its own."""
    index, code, tail, missing = event["rank"], event["code"], event.get("tail", ""), event.get("missing")
    fault, said = partial(_fault, state, index), _last_words(tail, index)
    if event.get("oom"):
        peak = f" (peak {text.size(event['peak'])})" if event.get("peak") else ""
        advice = f"{peak}. Lower the batch size, or put fewer workers on the host"
        return fault("oom", "ran out of memory", advice, signature="oom")
    if code == 0 and event.get("asked"):
        return fault("killed", "was told to stop", ", and its script left with exit code 0")
    if code == 0:
        return fault("exit", "ended with exit code 0", ", before the end of its script", signature="exit 0")
    if code < 0:
        name = _signal_name(-code)
        if name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"):
            return fault("killed", f"was killed by {name}")
        return fault("killed", f"crashed with {name}", detail=said, signature=name)
    _, header, traceback = tail.rpartition("Traceback (most recent call last):")
    if header:
        cause = next((line for line in traceback.splitlines() if line[:1].strip()), "an exception")
        return _explained(state, index, "exception", True, cause, header + traceback, missing)
    if missing:
        return fault("exit", f"exited with code {code}", f". {missing}", detail=said, retry=False)
    return fault("exit", f"exited with code {code}", detail=said, signature=f"exit {code}")


def _last_words(tail: str, index: int) -> str:
    """The chief's own output has been shown already."""
    if index == 0:
        return ""
    _, crash, report = tail.rpartition("Fatal Python error")
    lines = [line for line in tail.splitlines() if line and not re.search(r"\.(cc|h):\d+|^=== Source Location", line)]
    return crash + report if crash else "\n".join(lines[-3:])


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def left_early(state: State, index: int) -> Fault:
    why = ", while the others still needed it. Every worker must make the same calls to fit and train_on_batch"
    return _fault(state, index, "exit", "ended with exit code 0", why, signature=f"early {index}")


def asked_in_vain(state: State, request: Again) -> Fault:
    why = f": {request['message'].rstrip('.')}. The workers had already begun again for this"
    return _fault(state, request.get("rank", 0), "exception", "failed", why, retry=False)


def preempted(state: State, index: int) -> Fault:
    return _fault(state, index, "killed", "was sent SIGTERM", ", so all workers saved a checkpoint and left")


def frozen(state: State, index: int) -> Fault:
    return _fault(state, index, "hang", "froze", ": its process was stopped by a signal")


def hung(state: State, index: int, seconds: float) -> Fault:
    rank, waited = state.ranks[index], text.duration(seconds)
    advice = ". If it is only slow, raise --hang-timeout"
    if rank.phase == "script" and not rank.step:
        what = f"did not join the others in {waited}"
        return _fault(state, index, "startup", what, advice, signature=f"absent {index}")
    return _fault(state, index, "hang", f"made no progress for {waited}", advice, signature=f"hang {index} {rank.step}")


def host_lost(state: State, host: str, reason: str) -> Fault:
    index = next(index for index, rank in enumerate(state.ranks) if rank.host == host)
    return _fault(state, index, "host_lost", "was lost", f": {reason}")
