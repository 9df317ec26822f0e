"""`status`, `ls` and `logs`."""

import json
import sys
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.api.run import Run
from tflaunch.cli import options
from tflaunch.errors import UsageError
from tflaunch.store import arguments, runs


def status(name: options.Name = None, as_json: options.Json = False) -> None:
    """Show one run."""
    from tflaunch.runs.following import summarize

    run = Run(name)
    if as_json:
        print(json.dumps(run.status(), indent=2))
    else:
        from tflaunch.ui.tables import print_status

        print_status(summarize(run.paths))


def ls(as_json: options.Json = False) -> None:
    """List all runs."""
    from tflaunch.runs.following import summarize

    summaries = []
    for paths in runs.all_runs():
        try:
            summaries.append(summarize(paths))
        except (UsageError, OSError) as error:
            print(f"tflaunch: warning: {text.printable(str(error))}", file=sys.stderr)
    if as_json:
        print(json.dumps([arguments.public(summary) for summary in summaries], indent=2))
    else:
        from tflaunch.ui.tables import print_runs

        print_runs(summaries)


def logs(
    name: options.Name = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank.")] = None,
    attempt: Annotated[int | None, typer.Option(min=0, help="Only this attempt.")] = None,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing until the run ends.")] = False,
) -> None:
    """Print the workers' raw output. By default, every rank and attempt."""
    from tflaunch.ui.logs import print_logs

    print_logs(runs.find(name), rank, attempt, follow=follow)
