"""Putting what happened to a worker into words."""

from __future__ import annotations

import re
import signal
from typing import Any

from tflaunch import text
from tflaunch.supervisor.state import Fault, State
from tflaunch.wire.protocol import Message

# Pattern in the error, kind of failure, whether another attempt can help, and what it means.
KNOWN_ERRORS = [
    (
        r"No registered '\w+' OpKernel for 'GPU'.*Collective",
        "exception",
        False,
        "This accelerator has no kernels for TensorFlow's collectives, as with Apple's Metal. Run with `--gpus none`.",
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


def _fault(state: State, index: int, kind: str, what: str, tail: str = "", **rest: Any) -> Fault:
    rank = state.ranks[index]
    when = f" at step {rank.step:,}" if rank.step else ""
    message = f"rank {index} on {rank.host} {what}{when}{tail}"
    return Fault(index, rank.host, kind, message if message.endswith((".", "?")) else message + ".", **rest)


def _signature(kind: str, cause: str) -> str:
    return f"{kind} {re.sub(r'0x[0-9a-f]+|[0-9]+', '', cause)}"


def raised(state: State, event: Message) -> Fault:
    kind, retry, cause, detail = event["kind"], event["retry"], event["message"], event["detail"]
    signature = _signature(kind, cause)
    for pattern, known_kind, known_retry, meaning in KNOWN_ERRORS:
        if re.search(pattern, f"{cause}\n{detail}", re.DOTALL):
            kind, retry, cause = known_kind, known_retry, f"{cause.rstrip('.')}. {meaning}"
            break
    if event.get("missing"):
        retry, cause = False, f"{cause.rstrip('.')}. {event['missing']}"
    what = {"oom": "ran out of memory", "diverged": "parted from the others"}.get(kind, "failed")
    return _fault(
        state,
        event["blame" if "blame" in event else "rank"],
        kind,
        what,
        f": {cause}",
        detail=detail,
        retry=retry,
        signature=signature,
    )


def exited(state: State, event: Message) -> Fault:
    """A worker that ended without a word of its own."""
    index, code, tail = event["rank"], event["code"], event.get("tail", "")
    if event.get("oom"):
        peak = f" (peak {text.size(event['peak'])})" if event.get("peak") else ""
        advice = f"{peak}. Lower the batch size, or put fewer workers on the host"
        return _fault(state, index, "oom", "ran out of memory", advice, signature="oom")
    if code == 0 and event.get("asked"):
        return _fault(state, index, "killed", "was told to stop", ", and its script left with exit code 0")
    if code == 0:
        return _fault(
            state, index, "exit", "ended with exit code 0", ", before the end of its script", signature="exit 0"
        )
    if code < 0:
        name = _signal_name(-code)
        if name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"):
            return _fault(state, index, "killed", f"was killed by {name}")
        return _fault(state, index, "killed", f"crashed with {name}", detail=_last_words(tail, index), signature=name)
    _, header, traceback = tail.rpartition("Traceback (most recent call last):")
    if header:
        cause = next((line for line in traceback.splitlines() if line[:1].strip()), "an exception")
        return raised(
            state, {**event, "kind": "exception", "retry": True, "message": cause, "detail": header + traceback}
        )
    if event.get("missing"):
        return _fault(
            state,
            index,
            "exit",
            f"exited with code {code}",
            f". {event['missing']}",
            detail=_last_words(tail, index),
            retry=False,
        )
    return _fault(
        state, index, "exit", f"exited with code {code}", detail=_last_words(tail, index), signature=f"exit {code}"
    )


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


def preempted(state: State, index: int) -> Fault:
    return _fault(state, index, "killed", "was sent SIGTERM", ", so all workers saved a checkpoint and left")


def frozen(state: State, index: int) -> Fault:
    return _fault(state, index, "hang", "froze", ": its process was stopped by a signal")


def hung(state: State, index: int, seconds: float) -> Fault:
    rank, waited = state.ranks[index], text.duration(seconds)
    advice = ". If it is only slow, raise --hang-timeout"
    if rank.phase == "script" and not rank.step:
        return _fault(
            state, index, "startup", f"did not join the others in {waited}", advice, signature=f"absent {index}"
        )
    return _fault(state, index, "hang", f"made no progress for {waited}", advice, signature=f"hang {index} {rank.step}")


def host_lost(state: State, host: str, reason: str) -> Fault:
    index = next(index for index, rank in enumerate(state.ranks) if rank.host == host)
    return _fault(state, index, "host_lost", "was lost", f": {reason}")
