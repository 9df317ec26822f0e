"""This worker's part in a search, and how far the script has come."""

import os
from dataclasses import dataclass
from pathlib import Path

from tflaunch.ports import Reservation
from tflaunch.wire.settings import Search
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import opening, rerun


@dataclass
class _State:
    reservation: Reservation | None = None
    has_begun: bool = False
    is_over: bool = False
    earlier: str = ""  # how far an earlier attempt of the chief came: "open" or "over"


state = per_run(_State)


def is_given() -> bool:
    return run.settings.search is not None


def search() -> Search:
    assert run.settings.search
    return run.settings.search


def is_repeating() -> bool:
    """Whether this is code before the search, which the chief has been through already."""
    return not state().has_begun and (run.is_searcher or bool(state().earlier))


def mark() -> Path:
    return run.paths.internal / "search-state"


def tuner_id(searcher: int) -> str:
    return f"tuner{searcher}" if searcher else "chief"


def ports() -> list[int]:
    """The chief's: that of its line to the searchers, and that of KerasTuner's oracle."""
    reservation = state().reservation
    return reservation.ports if reservation else search().ports


def free_port(port: int) -> None:
    """Just before listening on it."""
    if reservation := state().reservation:
        reservation.release_one(port)


def prepare() -> None:
    """Before the script's first line."""
    given = search()
    if not run.is_searcher:
        try:
            state().reservation = Reservation(2, given.port_range)
        except OSError as error:
            run.refuse(f"cannot open the ports of the search: {error.strerror}")
        state().earlier = mark().read_text() if mark().exists() else ""
    if given.chiefs_folder:
        os.environ["TFLAUNCH_RUN_DIR"] = given.chiefs_folder
    if given.chiefs_folder or state().earlier:
        rerun.begin(Path(given.chiefs_folder or run.paths.root, run.paths.internal.name, "rerun-guard"))
    os.environ["KERASTUNER_TUNER_ID"] = tuner_id(given.searcher)
    os.environ["KERASTUNER_ORACLE_IP"] = f"[{given.address}]" if ":" in given.address else given.address
    os.environ["KERASTUNER_ORACLE_PORT"] = str(ports()[1])


def end() -> None:
    state().is_over = True


def begin() -> bool:
    """At a call that searches. False for all but the script's first, which the chief then makes alone."""
    if state().has_begun:
        if state().is_over:
            run.notice("only the script's first search is shared out. The chief makes this later one alone")
        return False
    state().has_begun = True
    rerun.end()
    opening.share_logs()
    return True
