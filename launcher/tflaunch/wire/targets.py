"""What a run runs. One text names it everywhere: `train.py`, `train.ipynb`, `-m pkg.train` or `train()`."""

import re
from pathlib import Path
from typing import Literal

Kind = Literal["script", "notebook", "module", "function"]

_MODULE, _CALL = "-m ", "()"
SENT_CALL = ".tflaunch-call"  # in a host's copy of the project, on its way to the run's folder there


def of_module(name: str) -> str:
    return _MODULE + name


def of_function(function: object) -> str:
    return (re.sub(r"\W", "", name_of(function)) or "function") + _CALL


def name_of(function: object) -> str:
    named = getattr(function, "func", function)  # of a partial
    return str(getattr(named, "__name__", type(named).__name__))


def kind(target: str) -> Kind:
    if target.startswith(_MODULE):
        return "module"
    if re.fullmatch(r"\w+\(\)", target):
        return "function"
    return "notebook" if target.lower().endswith(".ipynb") else "script"


def is_file(target: str) -> bool:
    return kind(target) in ("script", "notebook")


def name(target: str) -> str:
    """Of the module or the function, or of the file without its suffix."""
    return Path(target).stem if is_file(target) else target.removeprefix(_MODULE).removesuffix(_CALL)


def words(target: str) -> list[str]:
    """What stands for it on a command line."""
    return ["-m", name(target)] if kind(target) == "module" else [target]


def import_root(target: str, project: str | Path) -> Path:
    """The folder that Python puts first on `sys.path`."""
    return Path(project, target).resolve().parent if is_file(target) else Path(project).resolve()


def files(target: str, project: str | Path) -> list[Path]:
    """The project's files that run first, in their order. A module that is installed has none, nor has a function."""
    if kind(target) != "module":
        return [Path(project, target)] * is_file(target)
    parts = name(target).split(".")
    last = Path(project, *parts)
    packages = [Path(project, *parts[: count + 1], "__init__.py") for count in range(len(parts))]
    is_package = packages[-1].is_file() or not (module := last.with_name(f"{last.name}.py")).is_file()
    return [path for path in (*packages, last / "__main__.py" if is_package else module) if path.is_file()]
