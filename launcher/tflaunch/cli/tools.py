"""`export`, `fetch`, `stacks` and `rm`."""

from pathlib import Path
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.api.run import Run
from tflaunch.cli import options
from tflaunch.config.values import parse_duration
from tflaunch.errors import UsageError, value_of
from tflaunch.runs.flags import path
from tflaunch.store import runs

_OUTPUT = typer.Option("-o", "--output", metavar="FILE", parser=path, help="A name ending in .keras or .weights.h5.")


def export(
    output: Annotated[Path, _OUTPUT],
    name: options.Name = None,
    fit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The script's Nth training call. Default: the latest.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="KEY", help="Which of the models that were given to tflaunch.track.")
    ] = None,
) -> None:
    """Write the model of a run's newest checkpoint, also from a failed or live run."""
    run = Run(name)
    done = run.export(output, fit=fit, model=model)
    trained = f"the model {done.model}" + f", trained at {done.site}" * bool(done.site)
    text.say("\n".join([f"exported step {done.step:,} of {run.name} to {done.path} ({trained})", *done.notes]))


def fetch(name: options.Name = None) -> None:
    """Bring the files that a remote chief has written so far to this machine."""
    done = Run(name).fetch()
    text.say(done.message)
    raise typer.Exit(0 if done.is_complete else 1)


def stacks(name: options.Name = None) -> None:
    """Print where every worker of a live run is in its Python code. The run goes on."""
    from tflaunch.runs.stacks import describe

    said, has_any = describe(runs.find(name))
    print(text.printable(said))
    raise typer.Exit(0 if has_any else 1)


def rm(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Runs, sweeps or searches.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="All that ended longer ago than this, such as 30d.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Name what would be deleted, and delete nothing.")] = False,
) -> None:
    """Delete ended runs: their checkpoints, logs and records. Files that the script wrote are kept."""
    from tflaunch.runs import removing
    from tflaunch.sweep.families import of_sweeps

    if bool(names) == (older_than is not None):
        raise UsageError("rm takes either the names of runs, or --older-than, as in `tflaunch rm --older-than 30d`.")
    sweeps = of_sweeps()
    chosen = removing.select(names, sweeps) if names else removing.older_than(_age(older_than or ""), sweeps)
    if not chosen:
        text.say(f"no ended run is older than {older_than}, so nothing was deleted")
    elif dry_run:
        text.say(f"would delete {', '.join(family.name for family in chosen)}")
    else:
        done = removing.remove(chosen, sweeps)
        text.say(f"deleted {text.plural(len(done.names), 'run')} and freed {text.size(done.freed)}")
        raise typer.Exit(0 if done.is_complete else 1)


def _age(given: str) -> float:
    """Elsewhere a bare number counts seconds, which here would delete far more than was meant."""
    with value_of("--older-than"):
        seconds = parse_duration(given)
        if not given.strip()[-1].isalpha():
            raise ValueError(f"{given} has no unit. Write it like {given.strip()}d or {given.strip()}h.")
    return seconds
