"""One time in the names of a run's files. The first times that a line formats are the same on all workers, and in later
attempts too if one of them has named a path.
"""

import calendar
import re
import time
from collections import Counter
from typing import Any

from tflaunch.worker.core.frames import call_site, caller
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import names, places
from tflaunch.worker.files.board import board, inside
from tflaunch.worker.files.history import history

NOW = 2.0  # seconds
SHARED = 16  # of each line's times
SHORTEST = 4  # a shorter text may be in a path by chance

_draws = per_run(Counter[str])
_changed = per_run(dict[tuple[str, str], tuple[Any, str]])  # by format and text: the moment, and the text in its place
_given = per_run(dict[tuple[str, int], str])  # by line and count, until they have named a path


def format_time(original: Any, form: str, *moment: Any) -> str:
    """For `time.strftime`, in which the formatting of a `datetime` ends too."""
    text: str = original(form, *moment)
    is_now = not moment or _is_now(moment[0])
    then, other = _changed().get((form, text), (None, None))
    if not (is_now or then == moment) or inside.get() or caller().f_globals.get("__name__") == "logging":
        return text
    if other:
        return other
    if run.progress.expects_a_step() or not run.reporter.is_worker or not places.asker().is_script:
        return text
    if not (lines := call_site()):
        return text
    with inside.set(True):
        agreed = _agree(f"{lines} {re.sub('[0-9]', '', form)}", text)  # `datetime` has filled in the microseconds
    if agreed != text:
        _changed()[form, text] = moment, agreed
    return agreed


def _is_now(moment: Any) -> bool:
    now, seconds = time.time(), calendar.timegm(moment) if moment[0] > 2000 and moment[1] else 0
    return abs(seconds - now) < NOW or abs(seconds - calendar.timegm(time.localtime(now))) < NOW


def _agree(site: str, text: str) -> str:
    _draws()[site] += 1
    if (count := _draws()[site]) > SHARED:
        return text
    earlier = history().stamp_at(site, count)
    if board().is_needed:
        board().post("stamp", f"{site} {count}", earlier or text)
    text = earlier or board().stamps.get(f"{site} {count}", text)
    if len(text) >= SHORTEST:
        _given()[site, count] = text
        names.formatted().add(text)
    return text


def note_use(path: str) -> None:
    """Tell later attempts of the times that are part of this path."""
    for key, text in list(_given().items()):
        if text in path:
            _given().pop(key, None)
            history().note("stamp", *key, text, of=path)
