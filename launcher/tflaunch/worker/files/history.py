"""What the earlier attempts of a run did to files. A recovery runs the script from its first line, and must neither
trip over that, nor do it twice, nor destroy what the steps before the checkpoint wrote.
"""

import hashlib
import os
from collections import Counter, defaultdict
from typing import Any

from tflaunch.store import disks
from tflaunch.store.files import append_record, read_records
from tflaunch.worker.core.runtime import per_run, run
from tflaunch.worker.files import names
from tflaunch.worker.files.board import board

MAX_OUTPUTS = 200
_STAMP_LAG = 0.05  # seconds: files are stamped by a coarser clock


class History:
    def __init__(self) -> None:
        self._file = run.paths.changes
        self._is_fresh = run.attempt == run.settings.launch and run.settings.expected_step is None
        self._ever: set[tuple[str, str]] = set()  # what was made or removed, also before a fresh start
        self._records: dict[str, list[tuple[Any, ...]]] = defaultdict(list)  # by kind: the attempt, and the rest
        for attempt, kind, *rest in read_records(self._file):
            if attempt < run.attempt:
                self._ever.update([(kind, rest[0])] if kind in ("made", "removed", "moved") else [])
                self._records.clear() if kind == "fresh" else self._records[kind].append((attempt, *rest))
        if self._is_fresh:
            self._records.clear()
        self._moves = {(old, new): (attempt, inode) for attempt, old, new, inode in self._records["moved"]}
        self._moved_to = {target for (_, target), (attempt, _) in self._moves.items() if attempt >= run.settings.launch}
        self._sought = {
            (site, path)
            for _, site, path in self._records["sought"]
            if not any(names.is_within(target, path) for _, target in self._moves)
        }
        self.sought_names = {os.path.basename(path) for _, path in self._sought}
        self._names: dict[str, set[str]] = defaultdict(set)
        for _, key, path in self._records["named"]:
            self._names[key].add(path)
        self._done: set[tuple[str, str]] = set()  # in this attempt
        self._has_altered = False  # whether this attempt has changed or removed a file that was there
        self._has_run = False  # a command, on which all later ones may build
        self._named = Counter[str]()
        self._noted: dict[tuple[str, bool], tuple[int, int]] = {}  # the next step at which to note a write, and the gap
        self._outputs: set[str] = set()

    def begin(self) -> None:
        if run.is_first_in_folder:
            board().on_note = lambda note: append_record(self._file, note)
            if self._is_fresh and [run.attempt, "fresh"] not in read_records(self._file):
                append_record(self._file, [run.attempt, "fresh"])

    def note(self, kind: str, *rest: Any, of: str | None = None) -> None:
        """Add to the history of a path, `of` or else the first of `rest`, on each host that has that path."""
        append_record(self._file, note := [run.attempt, kind, *rest])
        if run.settings.neighbours and disks.disk_of(of or rest[0]) in run.settings.common_disks:
            board().post("note", note)

    def earlier(self, kind: str) -> list[tuple[Any, ...]]:
        """The notes of earlier attempts since the last fresh start, each with its attempt first."""
        return self._records[kind]

    def repeats(self, kind: str, path: str) -> bool:
        """Whether an earlier attempt has made, removed or moved this path, and this one comes to that just now."""
        is_first = (kind, path) not in self._done
        self._done.add((kind, path))
        return is_first and ((kind, path) in self._ever or self._has_mark(kind, path))

    def _has_mark(self, kind: str, path: str) -> bool:
        """The first release left a file for each such change."""
        if run.attempt == 0:
            return False
        name = repr(("mkdir" if kind == "made" else "remove", path)).encode(errors="replace")
        return (run.paths.internal / "done" / hashlib.sha256(name).hexdigest()[:32]).exists()

    def has_made(self, path: str) -> bool:
        """In this attempt, on any worker."""
        return [run.attempt, "made", path] in read_records(self._file)

    # A notebook's shell commands

    def note_change(self, kind: str, paths: list[str]) -> None:
        """Before any change by the script. Those that training makes are looked after by its checkpoints."""
        if self._has_altered or kind == "make" or run.progress.is_in_fit or run.progress.expects_a_step():
            return
        if any(map(os.path.lexists, paths)):
            self._has_altered = True
            self.note("altered", paths[-1])

    def note_command(self, key: str, outcome: Any) -> None:
        self._has_run = True
        append_record(self._file, [run.attempt, "ran", key, outcome])

    def outcomes_of(self, key: str) -> list[Any]:
        """Of a command in earlier attempts since `up` or `restart`, if what it left still stands."""
        altered, ran = (
            [one for one in self._records[kind] if one[0] >= run.settings.launch] for kind in ("altered", "ran")
        )
        return [] if self._has_run or self._has_altered or altered else [outcome for _, at, outcome in ran if at == key]

    # Moves

    def note_move(self, source: str, target: str) -> None:
        self.note("moved", source, target, None if run.progress.expects_a_step() else os.lstat(target).st_ino)

    def is_a_move(self, source: str, target: str) -> bool:
        return (source, target) in self._moves

    def has_moved(self, source: str, target: str) -> bool:
        """Whether the target is still what an earlier attempt put there, and the source only what that wrote next."""
        attempt, inode = self._moves.pop((source, target), (-1, None))
        self._moved_to.discard(target)
        if attempt < run.settings.launch or not os.path.lexists(target) or os.lstat(target).st_ino != inode:
            return False
        return os.lstat(source).st_ctime < run.began - _STAMP_LAG

    def holds_a_backup(self, path: str) -> bool:
        """Whether an earlier attempt has moved something here, by a line that this one has yet to reach."""
        sources = (source for (source, target), (_, inode) in self._moves.items() if target == path and inode)
        return path in self._moved_to and any(os.path.lexists(source) for source in sources)

    # What training wrote

    def note_write(self, path: str, *, is_log: bool = False) -> None:
        """At ever longer intervals, since a log may be written at each step."""
        due, gap = self._noted.get((path, is_log), (0, 1))
        if run.progress.step >= due and run.progress.expects_a_step():
            self._noted[path, is_log] = run.progress.step + gap, 2 * gap
            self.note("wrote", path, run.progress.step, is_log)

    def note_output(self, path: str) -> None:
        """For the report, which lists the files that were written outside training too."""
        if len(self._outputs) < MAX_OUTPUTS and path not in self._outputs:
            self._outputs.add(path)
            append_record(self._file, [run.attempt, "output", path])

    def forget_writes(self, folder: str) -> None:
        self._noted = {key: value for key, value in self._noted.items() if not names.is_within(key[0], folder)}

    def holds_skipped_work(self, folder: str, *, logs_only: bool = False) -> bool:
        """Whether steps between here and the checkpoint wrote there. This attempt will not take them again."""
        first, last = run.progress.step, run.settings.expected_step or 0
        return first < last and any(
            first < step <= last and is_log >= logs_only and names.is_within(path, folder) and os.path.exists(path)
            for _, path, step, is_log in self._records["wrote"]
        )

    # Names

    def was_free(self, site: str, path: str) -> bool:
        """Whether an earlier attempt found this name free at this line and took it, and this one has yet to."""
        return (site, path) in self._sought and ("made", path) not in self._done

    def note_name(self, site: str, path: str) -> None:
        """A line has made a path that the clock has named. Two of them tell all that matters."""
        if self._named[key := f"{site} {names.without_clock(path)}"] < 2 and (key, path) not in self._done:
            self._done.add((key, path))
            self._named[key] += 1
            self.note("named", key, path, of=path)

    def name_at(self, site: str, path: str) -> str | None:
        """The one name that earlier attempts had for this path. With several, nothing tells which is meant."""
        found = self._names.pop(f"{site} {names.without_clock(path)}", set()) if self._names else set()
        return found.pop() if len(found) == 1 and path not in found else None

    def stamp_at(self, site: str, count: int) -> str | None:
        """The one time from this line by which earlier attempts named a path, if it was this one of the line's."""
        found = {(number, text) for _, at, number, text in self._records["stamp"] if at == site}
        return dict(found).get(count) if len({text for _, text in found}) == 1 else None

    def began_cache(self, path: str) -> bool:
        return any(at == path for _, at in self._records["cache"])


history = per_run(History)
