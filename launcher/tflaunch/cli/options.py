"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tflaunch.runs.flags import Flags
from tflaunch.store import runs
from tflaunch.wire import targets


def _run_names(incomplete: str) -> list[str]:
    return [paths.root.name for paths in runs.all_runs() if paths.root.name.startswith(incomplete)]


_NAME = typer.Argument(metavar="NAME", autocompletion=_run_names, help="The run.", show_default=False)
RequiredName = Annotated[str, _NAME]
Name = Annotated[str | None, typer.Argument(autocompletion=_run_names, help="The run. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
Command = Callable[..., None]
WORKER_ONLY = ("checkpoint_dir", "checkpoint_keep")  # the other commands take these from the spec
_AS_MODULE = typer.Option("-m", "--module", help="SCRIPT names a module, which runs as under `python -m`.")
_MODULE = inspect.Parameter(
    "module", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, _AS_MODULE]
)


def with_flags(*, but: tuple[str, ...]) -> Callable[[Command], Command]:
    """Give a command the fields of `Flags` as options, in the place of its parameter `flags`, which receives them."""
    shared = {name: one for name, one in inspect.signature(Flags).parameters.items() if name not in but}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**given: Any) -> None:
            if given.pop(_MODULE.name):
                given["script"] = targets.of_module(given["script"])
            command(flags=Flags(**{name: given.pop(name) for name in shared}), **given)

        own = inspect.signature(command, eval_str=True).parameters.values()
        every = (one for entry in own for one in ([_MODULE, *shared.values()] if entry.name == "flags" else [entry]))
        call.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in every])  # type: ignore[attr-defined]
        return call

    return decorate
