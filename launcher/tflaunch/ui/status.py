"""One run, as a table or as JSON."""

from __future__ import annotations

import json

from tflaunch.store import runs


def show_status(name: str | None, *, as_json: bool) -> None:
    summary = runs.summarize(runs.find(name))
    if as_json:
        print(json.dumps(summary.public(), indent=2))
    else:
        from tflaunch.ui.tables import print_status

        print_status(summary)
