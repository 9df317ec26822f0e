"""`sweep` and `report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tflaunch import text
from tflaunch.cli import options
from tflaunch.runs.flags import Flags, path


@options.with_flags(but=("workers", "cores", "name", *options.WORKER_ONLY))
def sweep(
    *,
    worker_counts: Annotated[
        list[str] | None, typer.Option("-n", "--workers", metavar="N,N", help="Worker counts to try.")
    ] = None,
    core_counts: Annotated[
        list[str] | None, typer.Option("--cores", metavar="N,N", help="Cores for each worker to try.")
    ] = None,
    env_grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try for a variable. They are shown, so give no secret."),
    ] = None,
    arg_grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="Values to try for the script's --NAME, or for {NAME} among ARGS. In any list, '\\,' is a comma.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The sweep's name. Its runs are NAME.1, NAME.2 and so on.")] = None,
    new: Annotated[bool, typer.Option("--new", help="Measure again, though this command has a sweep already.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            parser=path,
            help="Where the CSV and JSON go. Default: the sweep's folder.",
        ),
    ] = None,
    as_json: options.Json = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the points and start nothing.")] = False,
    flags: Flags,
) -> None:
    """Run a grid of settings and compare their speed. The same command continues where it stopped."""
    from tflaunch.sweep import exports, grid, planning
    from tflaunch.sweep.runner import Runner
    from tflaunch.ui import sweeps

    axes = grid.parse(worker_counts or [], core_counts or [], env_grid or [], arg_grid or [])
    request = planning.request(replace(flags, name=name), axes, new=new)
    if dry_run:
        sweeps.print_plan(planning.choose(request), as_json=as_json)
        return
    if output:
        exports.check_folder(output)
    with planning.claim(request) as plan:
        view = sweeps.SweepView(plan, to_stderr=as_json)
        runner = Runner(plan, view, output)
        code = runner.run()
    view.close(runner.results, runner.files, new=new)
    if as_json:
        print(exports.as_json(runner.results), end="")
    raise typer.Exit(code)


def report(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Runs or sweeps. Default: the latest run.", show_default=False),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            parser=path,
            help="The page, or - for stdout. Default: NAME-report.html.",
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page about one run or several."""
    from tflaunch.ui.report import write_report

    if page := write_report(names or [], output):
        text.say(f"wrote {page}")
