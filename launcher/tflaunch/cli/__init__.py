"""The commands. Each imports what it needs when it runs, so that `--help` and `status` start fast."""

from collections.abc import Callable
from typing import Annotated

import typer

from tflaunch import __version__
from tflaunch.cli import checks, control, inspect, project, start, studies, tools, tuning

app = typer.Typer(
    name="tflaunch",
    help="Run an unchanged Keras script on many workers, with the single-process answer and fast recovery.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Options end at the script's name, so that all after it reaches the script untouched.
_SCRIPT_LAST = {"allow_interspersed_args": False}

for _launcher in (start.up, checks.verify, studies.sweep, tuning.tune, start.worker):
    app.command(context_settings=_SCRIPT_LAST)(_launcher)
_COMMANDS: list[Callable[..., None]] = [
    *(inspect.status, inspect.ls, inspect.logs, studies.report),
    *(control.attach, control.wait, control.down, control.scale),
    *(tools.export, tools.fetch, tools.stacks, tools.rm),
    *(checks.doctor, project.clean, project.init),
]
for _command in _COMMANDS:
    app.command()(_command)
app.command(cls=start.WithScriptArguments)(start.restart)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tflaunch {__version__}")
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(version: _Version = False) -> None:
    pass
