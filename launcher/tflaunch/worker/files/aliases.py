"""One path for a name that the clock has made differ between workers or attempts.

`stamps` makes most such names equal. For the others, such as one from `time.time()`, the first name counts, and the
later ones become links to it. Those of the chief stay, since it may have printed them.
"""

import os
from contextlib import suppress

from tflaunch.store.files import append_record
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import names
from tflaunch.worker.files.history import history

_first_names = per_run(dict[str, str])
_unlinked = per_run(list[str])


def followed(path: str) -> str:
    for own, first in list(_first_names().items()):
        if names.is_within(path, own):
            return first + path[len(own) :]
    return path


def is_free(own: str, first: str) -> bool:
    """Whether this worker's name is still unused, so that it can come to stand for the first."""
    link, target = names.parting(own, first)
    return not os.path.lexists(link) or os.path.realpath(link) == os.path.realpath(target)


def adopt(own: str, first: str) -> None:
    link, target = names.parting(own, first)
    _first_names()[link] = target
    _unlinked().append(link)


def link_up() -> None:
    while _unlinked():
        own = _unlinked().pop()
        link(own, _first_names()[own])


def link(own: str, first: str) -> None:
    """The agent removes the link when the attempt ends, unless the chief has it too."""
    append_record(run.scratch / ("kept-links" if run.is_chief else "links"), own)
    with suppress(OSError):
        os.makedirs(os.path.dirname(own), exist_ok=True)
        os.symlink(os.path.relpath(os.path.realpath(first), os.path.realpath(os.path.dirname(own))), own)


def as_in_earlier_attempt(site: str, path: str) -> str:
    """The path under which an earlier attempt made the same change, or else this one."""
    first = history().name_at(site, path)
    if not first or not os.path.lexists(first) or not is_free(path, first):
        return path
    adopt(path, first)
    link_up()
    return first
