"""`init` and `clean`."""

from pathlib import Path
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.runs.flags import Cluster, path


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", parser=path, help="Where to write.")] = Path(),
) -> None:
    """Write a commented cluster.yaml and the example workloads. Existing files are left as they are."""
    from tflaunch.store.examples import copy_examples

    for file, written in copy_examples(folder):
        print(text.printable(f"{'wrote' if written else 'kept '} {file}"))
    print("Next, in that folder: tflaunch up --workers 2 workloads/ionosphere.py")


def clean(
    name: Annotated[str | None, typer.Argument(help="Only this run. Default: every run that is not live.")] = None,
    cluster: Cluster = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also remove the project copies, with what setup built.")
    ] = False,
) -> None:
    """Remove old run data from the remote hosts. What has come back to this machine stays."""
    from tflaunch.runs.cleaning import clean_runs

    results = clean_runs(name, cluster, everything=everything)
    for host, result in results.items():
        if isinstance(result, dict):
            kept = f", kept {text.plural(result['live'], 'live run')}" if result["live"] else ""
            print(f"{host}: removed {text.plural(result['runs'], 'run')} ({text.size(result['bytes'])}){kept}")
        else:
            print(text.printable(f"{host}: {result.reason}."))
    if not results:
        print("There are no remote hosts, so there is nothing to clean.")
    raise typer.Exit(0 if all(isinstance(result, dict) for result in results.values()) else 1)
