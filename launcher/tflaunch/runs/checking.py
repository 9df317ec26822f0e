"""Finding what is wrong with a run's script, notebook or module before any worker starts."""

import ast
import os
import sys
import traceback
import warnings
from pathlib import Path

from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs.interpreter import succeeds
from tflaunch.wire import targets
from tflaunch.wire.settings import ALLREDUCE_PROGRAM

_COMPILES = "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"
_FINDS = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def check_target(config: RunConfig, env: dict[str, str]) -> None:
    target, kind = config.script, targets.kind(config.script)
    project = "." if config.project == os.getcwd() else config.project
    local = [host.python for host in config.hosts if host.is_local or config.in_allocation]
    python = next(iter(local), sys.executable)
    if config.raw and kind in ("notebook", "function"):
        raise UsageError(f"--raw loads nothing into Python, so it cannot run a {kind}. Give it a script or a module.")
    if kind == "function" and config.scheduler and not config.in_allocation:
        raise UsageError("a function cannot be sent to a pod. Put it in a script or a module of the image.")
    if kind == "module":
        # On other machines, a module may be installed that is not here.
        is_known = bool(local) and (config.in_allocation or not config.scheduler) and "PYTHONPATH" not in env
        _check_module(targets.name(target), project, python if is_known else None)
    if kind == "notebook":
        _check_notebook(Path(project, target), is_our_python=python == sys.executable)
    elif target != ALLREDUCE_PROGRAM:
        for path in targets.files(target, project):
            _check_script(path, python)


def _check_module(name: str, project: str, python: str | None) -> None:
    parts = name.split(".")
    if "/" in name or not all(parts) or (name.endswith((".py", ".ipynb")) and Path(project, name).is_file()):
        meant = Path(name.strip("./") or "train").with_suffix("").as_posix().replace("/", ".")
        raise UsageError(f'-m takes the name of a module, as in `-m {meant}`, and "{name}" is none.')
    found = targets.files(targets.of_module(name), project)
    if found and found[-1].name != "__init__.py":
        return
    if found and found[-1].parent == Path(project, *parts):
        raise UsageError(f"-m {name}: that is a package without a __main__.py. Name one of its modules.")
    if found:
        raise UsageError(f"-m {name}: there is no {Path(project, *parts)}.py.")
    if python and not succeeds(python, _FINDS, parts[0]):
        raise UsageError(f"-m {name}: {parts[0]} is neither in {os.path.abspath(project)} nor installed for {python}.")


def _check_script(path: Path, python: str) -> None:
    with cannot(f"read the script {path}"):
        source = path.read_bytes()
    # The workers' Python may know newer syntax than ours.
    if (error := _syntax_error(source, str(path))) and (
        python == sys.executable or not succeeds(python, _COMPILES, str(path))
    ):
        line = f":{error.lineno}" if getattr(error, "lineno", None) else ""
        raise UsageError(f"{path}{line}: the script has a syntax error.\n{_details(error)}")


def _check_notebook(path: Path, *, is_our_python: bool) -> None:
    with cannot(f"read the notebook {path}"):
        data = path.read_bytes()
    try:
        from tflaunch.wire import notebooks
    except ImportError:
        fix = f"Install them with `{sys.executable} -m pip install ipython nbformat`, or tflaunch with `[notebook]`."
        raise UsageError(f"{path} is a notebook, which needs IPython and nbformat. {fix}") from None
    try:
        cells = notebooks.code_cells(data)
    except ValueError as problem:
        raise UsageError(f"cannot run {path}: {problem}.") from None
    for number, cell in enumerate(cells if is_our_python else [], 1):
        name, source = notebooks.cell_name(str(path), number), notebooks.as_python(cell)
        is_one_line = "\n" not in cell.strip()  # which may be a magic without its %, as `pip install x` is
        if not is_one_line and (error := _syntax_error(source, name, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
            raise UsageError(f"{name}, line {error.lineno or 1}: the cell has a syntax error.\n{_details(error)}")


def _syntax_error(source: str | bytes, name: str, flags: int = 0) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, name, "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return error if isinstance(error, SyntaxError) else SyntaxError(str(error))
    return None


def _details(error: SyntaxError) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()
