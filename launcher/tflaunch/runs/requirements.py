"""Reading a project's requirements.txt and pyproject.toml for `setup: auto`.

pip on the host judges each line. They are read here to flatten the files, and to keep TensorFlow and Keras as they are.
"""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tflaunch.config.recipe import Recipe, Requirements
from tflaunch.errors import UsageError, cannot

LIST, PYPROJECT = "requirements.txt", "pyproject.toml"
# These put the same files in place as `tensorflow`, which has wheels for more machines and also uses a GPU.
OTHER_TENSORFLOWS = ("tensorflow-cpu", "tensorflow-gpu", "tensorflow-macos", "tensorflow-intel")
_BUILD_SETTINGS = (PYPROJECT, "setup.py", "setup.cfg")
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])[\s=]*(.*)")
_OWN_OPTIONS = re.compile(r"\s+(?=--?[a-zA-Z])")  # follow a requirement, as --hash does
_IS_TFLAUNCH = re.compile(r"(?i)(#egg=|/)tflaunch(\.git)?($|[@#&\[]|-\d[^/]*$)")


def read(project: Path, recipe: Recipe, is_installed: Callable[[str], bool]) -> Requirements:
    """`is_installed` is asked whether this machine has the project itself, by its name."""
    reader = _Reader(project, recipe)
    if has_list := (project / LIST).exists():
        reader.found.sources.append(LIST)
        reader.read_list(project / LIST, reader.found.packages, ())
    if (project / PYPROJECT).exists():
        reader.read_pyproject(is_installed, has_list=has_list)
    return reader.found


class _Reader:
    def __init__(self, project: Path, recipe: Recipe) -> None:
        self._project, self._recipe, self.found = project, recipe, Requirements()

    def read_list(self, path: Path, into: list[str], including: tuple[Path, ...]) -> None:
        name = os.path.relpath(path, self._project)
        if path.resolve() in including:
            raise UsageError(f"{name} includes itself. Remove the -r or -c line that leads back to it.")
        for number, line in _lines(_text(path, name)):
            option = _OPTION.fullmatch(line)
            flag, value = (option[1], _unquoted(option[2])) if option else ("", line)
            if flag in ("-r", "--requirement", "-c", "--constraint") and "://" not in value:
                target = self.found.constraints if flag in ("-c", "--constraint") else self.found.packages
                self.read_list(path.parent / value, target, (*including, path.resolve()))
            elif flag in ("-f", "--find-links") and os.path.exists(path.parent / value):
                folder = value if os.path.isabs(value) else os.path.relpath(path.parent / value, self._project)
                self.found.options.append(f"--find-links {shlex.quote(folder)}")
            elif flag in ("", "-e", "--editable"):
                self._add(line, value, into, f"{name}:{number}")
            elif flag != "--require-hashes":  # pip turns it on for the lines that have hashes
                self.found.options.append(line)

    def read_pyproject(self, is_installed: Callable[[str], bool], *, has_list: bool) -> None:
        data = _toml(self._project / PYPROJECT)
        project, poetry = _table(data, "project"), _table(data, "tool", "poetry")
        listed = project.get("dependencies", [])
        if not isinstance(listed, list) or not all(isinstance(line, str) for line in listed):
            raise UsageError(f'{PYPROJECT}: "dependencies" must be a list of strings, such as ["pandas>=2"].')
        elsewhere = set(map(canonicalize_name, _table(data, "tool", "uv", "sources"))) - {"tflaunch"}
        for line in map(" ".join, map(str.split, listed)):
            if (name := _name(line)) not in elsewhere:
                self._add(line, line, self.found.packages, PYPROJECT)
            elif not has_list:  # the index may have a stranger's package of that name
                advice = f"Write a {LIST} with `uv export -o {LIST}`."
                raise UsageError(f"{PYPROJECT} takes {name} from [tool.uv.sources], which pip does not read. {advice}")
        own_name = canonicalize_name(str(project.get("name") or poetry.get("name") or ""))
        is_dynamic = isinstance(project.get("dynamic"), list) and "dependencies" in project["dynamic"]
        if not has_list and not listed and (is_dynamic or "dependencies" in poetry):
            self.found.packages.append("-e .")  # only its build backend can tell what it needs
        elif own_name != "tflaunch" and "-e ." not in self.found.packages:
            is_package = bool(own_name) or any((self._project / name).exists() for name in _BUILD_SETTINGS[1:])
            self.found.itself = is_installed(own_name) or (is_package and "build-system" in data)
        if is_built := self.found.itself or "-e ." in self.found.packages:
            self._note_files(".")
        if listed or is_built:
            self.found.sources.append(PYPROJECT)

    def _add(self, line: str, target: str, into: list[str], place: str) -> None:
        wanted, *options = _OWN_OPTIONS.split(target, maxsplit=1)
        if (requirement := _parse(wanted)) and not wanted.endswith((".whl", ".tar.gz", ".zip")):
            name = canonicalize_name(requirement.name)
            self._refuse_other_version(requirement, name, place)
            if name in (*OTHER_TENSORFLOWS, "tflaunch"):  # tflaunch brings its own code
                return
            if name == "tensorflow-metal" and not requirement.marker:
                line, options = f'{wanted} ; sys_platform == "darwin"', []
        elif _name(wanted) == "tflaunch" or _IS_TFLAUNCH.search(wanted):
            return
        elif (path := re.sub(r"\[[^\]]*\]$", "", wanted)) and self._note_files(path):
            # An installed copy of a folder would miss the user's later edits.
            line, options = f"-e {shlex.quote(wanted)}", []
        if options and "--hash" in options[0]:
            line = wanted
            if into is self.found.packages:
                self.found.hashed.append(target)
        into.append(line)

    def _refuse_other_version(self, requirement: Requirement, name: str, place: str) -> None:
        recipe = self._recipe
        ours = {"keras": recipe.keras, **dict.fromkeys(("tensorflow", *OTHER_TENSORFLOWS), recipe.tensorflow)}.get(name)
        applies = not requirement.marker or requirement.marker.evaluate()
        if ours and applies and not requirement.specifier.contains(ours, prereleases=True):
            raise UsageError(
                f"{place} asks for {name}{requirement.specifier}, but `setup: auto` gives the hosts {recipe.pins}, as "
                "this machine had when the run was started. Change that line, or install its version here and use `up`."
            )

    def _note_files(self, given: str) -> bool:
        """Have a change to a local wheel, or to a local package's settings, build anew. True for a folder."""
        path = self._project / given
        is_folder = os.path.isdir(path)
        for file in [path / name for name in _BUILD_SETTINGS] if is_folder else [path]:
            with suppress(OSError, ValueError):
                self.found.digests[os.path.relpath(file, self._project)] = hashlib.sha256(file.read_bytes()).hexdigest()
        return is_folder


def _text(path: Path, name: str) -> str:
    with cannot(f"read {name} for `setup: auto`"):
        data = path.read_bytes()
    # PowerShell writes the output of `pip freeze` as UTF-16.
    return data.decode(json.detect_encoding(data), errors="replace")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """As pip reads them: joined where one ends in a backslash, and without comments."""
    begun, first = "", 0
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        first, is_comment = first if begun else number, line.lstrip().startswith("#")
        if line.endswith("\\") and not is_comment:
            begun += line[:-1]
            continue
        whole, begun = re.sub(r"(^|\s)#.*", "", begun + " " * is_comment + line).strip(), ""
        if whole:
            yield first, whole


def _unquoted(value: str) -> str:
    with suppress(ValueError):
        return " ".join(shlex.split(value))
    return value


def _parse(line: str) -> Requirement | None:
    """None for a path or a URL, and for what pip will refuse in its own words."""
    with suppress(InvalidRequirement):
        return Requirement(line)
    return None


def _name(line: str) -> str | None:
    return canonicalize_name(requirement.name) if (requirement := _parse(line)) else None


def _toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(_text(path, PYPROJECT))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{PYPROJECT} is not valid TOML, so `setup: auto` cannot read it: {error}.") from None


def _table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}
