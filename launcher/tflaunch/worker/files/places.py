"""Where in the script a worker is, and whether it can still come to the place at which another waits for it."""

import dis
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tflaunch.worker.core.frames import CELLS, PACKAGE, STANDARD_LIBRARY, TUNERS, is_user_file
from tflaunch.worker.core.runtime import run

# For each call, outermost first: its function, its line, its instruction, and the first one that can follow that.
Place = list[tuple[str, int, int, int]]

STALL = 1.0  # seconds
IDLE = 0.05  # of a core

_PATCH = os.path.join(PACKAGE, "worker", "patches", "registry", "patch.py")
FILES = os.path.join(PACKAGE, "worker", "files", "")
# These see to it themselves that one worker writes: trackers through their adapters, and tf-keras by its strategy.
_OWN_WAY = ("clearml", "mlflow", "wandb", "tf_keras")


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_pythons(file: str) -> bool:
    return file.startswith((STANDARD_LIBRARY, "<frozen")) and "-packages" not in file


class Asker(NamedTuple):
    is_script: bool  # also through most libraries
    through_tempfile: bool


def asker() -> Asker:
    """Who has called the patched function."""
    frames = _frames(sys._getframe(1))
    first = next((frame for frame in frames if frame.f_code.co_filename == _PATCH), None)
    is_direct, through_tempfile = True, False
    for frame in frames:
        file, package = frame.f_code.co_filename, _package(frame)
        if file == _PATCH or file.startswith(FILES) or _passes_on(frame, first):
            continue
        through_tempfile |= is_direct and package == "tempfile"
        # Under `tune` they share their files among processes themselves, and Optuna's locks must always be real.
        is_tuners = (package in TUNERS and run.settings.search) or (package == "optuna" and run.world == 1)
        if package in _OWN_WAY or is_tuners or (is_direct and package == "tflaunch"):
            return Asker(False, through_tempfile)
        if package in ("keras", "tflaunch") or is_user_file(file):
            break
        is_direct = is_direct and _is_pythons(file)
    return Asker(True, through_tempfile)


def _passes_on(frame: FrameType, inner: FrameType | None) -> bool:
    """Whether this is a second patch of the function that the inner one wraps."""
    outer = frame.f_back
    if not (inner and outer and outer.f_code is inner.f_code):
        return False
    return getattr(outer.f_locals["original"], "__wrapped__", None) is inner.f_locals["original"]


def _calls(frame: FrameType | None) -> list[tuple[CodeType, int, int]]:
    return [(one.f_code, one.f_lineno, one.f_lasti) for one in _frames(frame)]


def _begins(file: str) -> bool:
    return file == CELLS or is_user_file(file)


def _place(calls: list[tuple[CodeType, int, int]]) -> Place:
    found: Place = []
    for code, line, offset in reversed(calls):
        if not code.co_filename.startswith(PACKAGE) and (found or _begins(code.co_filename)):
            function = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            found.append((function, line, offset, _earliest(code, offset)))
    return found


def here() -> Place:
    return _place(_calls(sys._getframe(1)))


def is_in_a_loop() -> bool:
    """Whether the innermost line of the user's code can come again within its function."""
    frame = next((one for one in _frames(sys._getframe(1)) if is_user_file(one.f_code.co_filename)), None)
    if not frame:
        return False
    # Python compiles the condition of a `while` twice, and only the second copy lies inside the loop.
    return _earliest(frame.f_code, frame.f_lasti) <= frame.f_lasti or frame.f_lineno in _loops(frame.f_code).lines


class _Loops(NamedTuple):
    code: CodeType  # kept, so that its id stays its own
    jumps: list[tuple[int, int]]  # backward, from and to, the last one first
    lines: set[int | None]  # that have such a jump


_found: dict[int, _Loops] = {}  # by id, since the hash of a code object takes as long as the code is


def _loops(code: CodeType) -> _Loops:
    if id(code) not in _found:
        jumping = (one for one in dis.get_instructions(code) if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs)
        jumps = sorted(((one.offset, one.argval) for one in jumping if one.argval <= one.offset), reverse=True)
        lines = {line for start, end, line in code.co_lines() for at, _ in jumps if start <= at < end}
        _found[id(code)] = _Loops(code, jumps, lines)
    return _found[id(code)]


def _earliest(code: CodeType, offset: int) -> int:
    """The first instruction that can run after the one at `offset`, by any of the jumps that lie further on."""
    first = offset + 1
    for source, target in _loops(code).jumps:
        if source >= first - 1:
            first = min(first, target)
    return first


def has_passed(theirs: Any, mine: Any) -> bool:
    """Whether a worker at the first place can no longer come to the second."""
    for (function, line, offset, first), (own_function, own_line, own_offset, _) in zip(theirs, mine, strict=False):
        if function != own_function:
            return False
        if line != own_line:
            return bool(own_offset < first <= offset + 1)
        if first <= offset:  # a loop, in which either may be ahead
            return False
    return False


class MainThread:
    """For another thread that watches it."""

    def __init__(self) -> None:
        self._place: Place | None = None
        self._since = self._cpu = 0.0

    def look(self) -> tuple[Place, bool]:
        """Where it is, and whether the looks so far show it standing idle inside TensorFlow."""
        # The frames are let go at once, since they would keep the files of a function that has returned open.
        calls = _calls(sys._current_frames().get(threading.main_thread().ident or 0))
        place, now, cpu = _place(calls), time.monotonic(), time.process_time()
        innermost = next((code.co_filename for code, _, _ in calls if not _is_pythons(code.co_filename)), "")
        is_inside = f"{os.sep}tensorflow{os.sep}python{os.sep}" in innermost
        if not (is_inside and place == self._place and cpu - self._cpu <= IDLE * max(STALL, now - self._since)):
            self._place, self._since, self._cpu = place, now, cpu
        return place, now - self._since > STALL
