"""Asking a live run where each of its workers is."""

import time
from dataclasses import dataclass

from tflaunch.backends import registry
from tflaunch.backends.kubernetes import backend as kubernetes
from tflaunch.errors import Unanswered, UsageError
from tflaunch.runs import asking, following, relatives
from tflaunch.store import runs
from tflaunch.store.paths import RunPaths

ANSWER_TIME = 6.0  # an agent gives up after three seconds


@dataclass(frozen=True)
class Stack:
    rank: int
    host: str
    pid: int | None = None
    text: str = ""
    why: str = "its host does not answer"  # where there is no text

    def __str__(self) -> str:
        title = f"rank {self.rank} on {self.host}" + f" (process {self.pid})" * bool(self.pid)
        return f"--- {title} ---\n{self.text or f'No stack: {self.why}.'}"


def take(paths: RunPaths) -> list[Stack]:
    """One for each rank. The run must have its supervisor on this machine, or on its file system."""
    found: dict[int, Stack] = {}
    waiting, deadline = set[int](), None
    for reply in asking.ask(paths, "stacks", in_job=bool(registry.of(paths))):
        if reply and reply["type"] == "refused":
            raise Unanswered(f"{paths.root.name} has no stacks to show: {reply['reason']}.")
        if reply and reply["type"] == "asked":
            found = {rank: Stack(rank, host) for rank, host in enumerate(reply["hosts"])}
            waiting, deadline = set(found), time.monotonic() + ANSWER_TIME
        elif reply and reply["type"] == "dump" and (rank := reply["rank"]) in waiting:
            waiting.remove(rank)
            found[rank] = Stack(rank, found[rank].host, reply["pid"], reply["stack"], reply["why"])
        if deadline and (not waiting or (not reply and time.monotonic() > deadline)):
            break
    if not found:
        raise Unanswered(f"{paths.root.name} has just ended, so it has no workers.")
    return list(found.values())


def describe(paths: RunPaths) -> tuple[str, bool]:
    """The stacks of a run and of its searchers as text, and whether any worker has given one."""
    name, summary = paths.root.name, following.summarize(paths)
    if summary.ended:
        raise UsageError(
            f"{name} has {summary.state}, so it has no workers. `tflaunch logs {name}` shows their output."
        )
    if registry.of(paths) is kubernetes:
        return kubernetes.stacks(paths), True
    if not runs.is_supervised(paths):
        raise Unanswered(f"{name} has no workers yet" + f": {summary.message}" * bool(summary.message) + ".")
    stacks = take(paths)
    parts = list(map(str, stacks))
    for searcher in filter(runs.is_supervised, relatives.searchers(paths)):
        parts.append(f"=== the searcher {searcher.root.name} ===")
        try:
            parts += map(str, take(searcher))
        except Unanswered as error:
            parts.append(str(error))
    return "\n\n".join(parts), any(stack.text for stack in stacks)
