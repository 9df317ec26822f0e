"""Which of the user's files go to remote hosts."""

import hashlib
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from tflaunch import text
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.store import runs
from tflaunch.store.files import is_environment
from tflaunch.wire import targets

IGNORE_FILES = (".gitignore", ".tflaunchignore")  # the later wins
_NEVER = (".git", ".hg", "__pycache__", ".ipynb_checkpoints")
_SOURCE_LIMIT = 2**20
_NOTEBOOK_LIMIT = 2**25

Rules = list[tuple[Path, str, list[str], GitIgnoreSpec]]  # folder, file name, lines and their patterns


@dataclass
class Shipment:
    """Paths are relative to `root`, which holds the project, the script and all that is included."""

    root: Path
    project: str
    script: str
    files: dict[str, list[int]] = field(default_factory=dict)  # size, time of change and mode
    left_out: dict[Path, str] = field(default_factory=dict)  # and by which rule
    sources: dict[str, bytes] = field(default_factory=dict)  # as launched, for hosts that join later
    call: Path | None = None  # of a function, which lies in the run's folder

    def path(self, name: str) -> Path:
        return self.call if self.call and name == targets.SENT_CALL else self.root / name

    @property
    def key(self) -> str:
        """Names the project's copy on a host, which runs of the same project share."""
        name = re.sub(r"[^\w.-]", "_", (self.root / self.project).name)[:40]
        origin = os.fsencode(f"{socket.gethostname()} {self.root} {self.project}")
        return f"{name}-{hashlib.sha256(origin).hexdigest()[:10]}"

    def explain_missing(self, error: str, remote_project: str) -> str | None:
        """If an error mentions a file that is here but was not sent, say why not."""
        project, fix = self.root / self.project, "List it under `include` in the spec"
        beside_script = (project / self.script).parent
        matches = re.findall(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'":;,]+)""", error.replace(remote_project + "/", ""))
        for word in filter(None, (part for match in matches for part in match)):
            named = Path(os.path.normpath(project / word))
            for path in filter(os.path.exists, (named, beside_script / word, beside_script / f"{word}.py")):
                for rule in filter(None, map(self.left_out.get, (path, *path.parents))):
                    return f"{os.path.relpath(path, project)} was not sent to the host, because of {rule}. {fix}"
            is_elsewhere = os.path.isabs(word) or not named.is_relative_to(project)
            if is_elsewhere and len(named.parts) > 2 and os.path.exists(named) and not word.endswith(".py"):
                return f"{word} is on this machine only. {fix}, and give the script a relative path to it"
        return None


def gather(config: RunConfig) -> Shipment:
    project, include = Path(config.project), [Path(path) for path in config.remote.include]
    own = [Path(os.path.normpath(path)) for path in targets.files(config.script, project)]
    folders = [project, *(path.parent for path in own if not path.is_relative_to(project))]
    for path in include:
        if not path.exists():
            raise UsageError(f"include: {path} does not exist.")
    root = Path(os.path.commonpath([*folders, *(path.parent for path in include if path != project)]))
    script = os.path.relpath(own[0], project) if targets.is_file(config.script) else config.script
    shipment = Shipment(root, os.path.relpath(project, root), script)
    for folder in folders:
        _walk(shipment, folder, _inherited_rules(folder), frozenset())
    for path in (*own, *include):
        _walk(shipment, path, None, frozenset())
    for path in [path for path in shipment.left_out if any(map(path.is_relative_to, include))]:
        del shipment.left_out[path]
    if targets.kind(config.script) == "notebook" and own[0].stat().st_size < _NOTEBOOK_LIMIT:
        shipment.sources[os.path.relpath(own[0], root)] = own[0].read_bytes()  # Jupyter may save it again at any time
    if targets.kind(config.script) == "function" and config.token:  # which only a run that exists has
        shipment.call = runs.named(str(config.name)).call
        shipment.files[targets.SENT_CALL] = _stamp(shipment.call)
    _refuse_huge(shipment, config.remote.max_upload)
    return shipment


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_mode & 0o777]


def _rules_in(folder: Path) -> Rules:
    names = [name for name in IGNORE_FILES if (folder / name).is_file()]
    files = [(name, (folder / name).read_text("utf-8-sig", "replace").splitlines()) for name in names]
    try:
        return [(folder, name, lines, GitIgnoreSpec.from_lines(lines)) for name, lines in files]
    except ValueError as error:
        raise UsageError(f"an ignore file in {folder} has a bad pattern: {error}") from None


def _inherited_rules(folder: Path) -> Rules:
    """Those from the top of the repository down, unless they ignore the project itself."""
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    rules = [rule for parent in reversed(folder.parents) if parent.is_relative_to(top) for rule in _rules_in(parent)]
    return [] if _ignoring_rule(folder, rules) else rules


def _ignoring_rule(path: Path, rules: Rules) -> str | None:
    for folder, name, lines, spec in reversed(rules):
        result = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir())
        if result.include is not None:
            pattern = getattr(spec.patterns[result.index or 0], "pattern", None) or lines[result.index or 0]
            return f'the rule "{pattern}" in {folder / name}' if result.include else None
    return None


def _walk(shipment: Shipment, path: Path, rules: Rules | None, ancestors: frozenset[Path]) -> None:
    if path.is_file():
        name = os.path.relpath(path, shipment.root)
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {path} to send it to the hosts. List it in .tflaunchignore.")
        shipment.files[name] = _stamp(path)
        if path.suffix == ".py" and shipment.files[name][0] < _SOURCE_LIMIT:
            shipment.sources[name] = path.read_bytes()
    elif path.is_dir() and (real := path.resolve()) not in ancestors:
        rules = None if rules is None else rules + _rules_in(path)
        for child in sorted(path.iterdir()):
            if child.name in _NEVER or child == runs.runs_folder():
                continue
            if is_environment(child):
                shipment.left_out[child] = "the rule that environments stay here"
            elif rule := _ignoring_rule(child, rules or []):
                shipment.left_out[child] = rule
            else:
                _walk(shipment, child, rules, ancestors | {real})


def _refuse_huge(shipment: Shipment, limit: int) -> None:
    total = sum(size for size, *_ in shipment.files.values())
    if total > limit:
        largest = sorted(shipment.files.items(), key=lambda item: -item[1][0])[:5]
        listing = "".join(f"\n  {text.size(size):>9}  {name}" for name, (size, *_) in largest)
        raise UsageError(
            f"this would send {text.size(total)} to each host, and the limit is {text.size(limit)}. List what they do not "
            f"need in .tflaunchignore, or raise `max_upload` in the spec. The largest files:{listing}"
        )
