"""One time in the names of a run's files. The first time that a line formats is the same on all workers, and in later
attempts too if a path was named by it.
"""

import calendar
import re
import time
from collections import Counter
from typing import Any

from tflaunch.worker.core.frames import call_site, caller
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import places
from tflaunch.worker.files.board import board, inside
from tflaunch.worker.files.history import history

NOW = 2.0  # seconds

_draws = per_run(Counter[str])
_changed = per_run(dict[tuple[str, str], tuple[Any, str]])  # by format and text: the moment, and the text in its place
given = per_run(set[str])


def format_time(original: Any, form: str, *moment: Any) -> str:
    """For `time.strftime`, in which the formatting of a `datetime` ends too."""
    text: str = original(form, *moment)
    is_now = not moment or _is_now(moment[0])
    then, other = _changed().get((form, text), (None, None))
    if not (is_now or then == moment) or inside.get() or caller().f_globals.get("__name__") == "logging":
        return text
    if other:
        return other
    if run.progress.expects_a_step() or not run.reporter.is_worker or places.asker() != "script":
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
    if _draws()[site] == 2:
        history().note("stamp", site, None)
    if _draws()[site] > 1:
        return text
    text = history().stamp_at(site) or text
    if board().peers:
        board().post("stamp", site, text)
        text = board().stamps[site]
    history().note("stamp", site, text)
    given().add(text)
    return text
