"""`sweep` and `report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.errors import UsageError
from tflaunch.runs.flags import Flags, path


def _output(metavar: str, help: str) -> Any:
    return typer.Option("-o", "--output", metavar=metavar, parser=path, help=help)


Values = list[str] | None
_NAMES = typer.Argument(metavar="[NAME]...", help="Runs or sweeps. Default: the latest run.", show_default=False)
_ENV_GRID = "Values to try for a variable. They are shown, so give no secret."
_ARG_GRID = "Values to try for the script's --NAME, or for {NAME} among ARGS. In any list, '\\,' is a comma."
_PARALLEL = "Points at a time, each on its own GPUs, cores or hosts. auto: as many as there is room for."
_BEST = "Name the point with the lowest or highest value of a metric, as in val_loss:min."


@options.with_flags(but=("workers", "cores", "name", *options.WORKER_ONLY))
def sweep(
    *,
    worker_counts: Annotated[
        Values, typer.Option("-n", "--workers", metavar="N,N", help="Worker counts to try.")
    ] = None,
    core_counts: Annotated[Values, typer.Option("--cores", metavar="N,N", help="Cores for each worker to try.")] = None,
    env_grid: Annotated[Values, typer.Option(metavar="KEY=A,B", help=_ENV_GRID)] = None,
    arg_grid: Annotated[Values, typer.Option(metavar="NAME=A,B", help=_ARG_GRID)] = None,
    parallel: Annotated[str, typer.Option(metavar="N|auto", help=_PARALLEL)] = "1",
    best: Annotated[str | None, typer.Option(metavar="METRIC:min|max", help=_BEST)] = None,
    name: Annotated[str | None, typer.Option(help="The sweep's name. Its runs are NAME.1, NAME.2 and so on.")] = None,
    new: Annotated[bool, typer.Option("--new", help="Measure again, though this command has a sweep already.")] = False,
    output: Annotated[Path | None, _output("DIR", "Where the CSV and JSON go. Default: the sweep's folder.")] = None,
    as_json: options.Json = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the points and start nothing.")] = False,
    flags: Flags,
) -> None:
    """Run a grid of settings and compare the results. The same command continues where it stopped."""
    from tflaunch.sweep import exports, grid, planning
    from tflaunch.sweep.runner import Runner
    from tflaunch.ui import sweeps
    from tflaunch.ui.sweep_progress import SweepView

    axes = grid.parse(worker_counts or [], core_counts or [], env_grid or [], arg_grid or [])
    at_once, goal = grid.parse_parallel(parallel), None if best is None else grid.parse_best(best)
    request = planning.request(replace(flags, name=name), axes, new=new, parallel=at_once, best=goal)
    if dry_run:
        sweeps.print_plan(planning.choose(request), as_json=as_json)
        return
    if output:
        exports.check_folder(output)
    with planning.claim(request) as plan:
        view = SweepView(plan, to_stderr=as_json)
        runner = Runner(plan, view, output)
        try:
            code = runner.run()
        finally:
            view.clear()
    view.close(runner.results, runner.files, new=new)
    if as_json:
        print(exports.as_json(runner.results), end="")
    if goal and not code and (problem := runner.results.unknown_metric()):
        raise UsageError(f"{problem}, so type the command again with one of those.")
    raise typer.Exit(code)


def report(
    names: Annotated[Values, _NAMES] = None,
    output: Annotated[Path | None, _output("FILE", "The page, or - for stdout. Default: NAME-report.html.")] = None,
) -> None:
    """Write one self-contained HTML page about one run or several."""
    from tflaunch.ui.report import write_report

    if page := write_report(names or [], output):
        text.say(f"wrote {page}")
