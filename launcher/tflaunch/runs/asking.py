"""Putting a question to a live run's supervisor."""

import time
from collections.abc import Iterator
from typing import Literal

from tflaunch.store import replies, runs
from tflaunch.store.paths import RunPaths
from tflaunch.wire.messages import Reply

# NFS may take its time to show a new file to another machine.
TAKING_TIME, TAKING_TIME_IN_JOB = 10.0, 70.0
PAUSE = 0.03


def ask(paths: RunPaths, type: Literal["stacks", "fetch"], *, in_job: bool = False) -> Iterator[Reply | None]:
    """The replies, with None after each pause. It ends with the supervisor, or with a refusal if that says nothing."""
    deadline, has_answered = time.monotonic() + (TAKING_TIME_IN_JOB if in_job else TAKING_TIME), False
    with replies.asking(paths, type) as inbox:
        while True:
            is_live, new = runs.is_supervised(paths), inbox.take()
            has_answered |= bool(new)
            yield from new
            if not is_live:
                return
            if not has_answered and time.monotonic() > deadline:
                reason = "its supervisor does not answer. It may be paused, or of a tflaunch that lacks this command"
                yield {"type": "refused", "reason": reason}
                return
            time.sleep(PAUSE)
            yield None
