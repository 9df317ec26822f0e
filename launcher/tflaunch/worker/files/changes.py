"""The calls that make, remove, move or write a path in one go."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tflaunch.worker.files import aside, handles, lockstep, looks, names
from tflaunch.worker.files.call import Call
from tflaunch.worker.files.history import history
from tflaunch.worker.files.lockstep import Change


def _change(kind: str, call: Call, *parameters: str) -> Change | None:
    """Also points the call at the first name of a path that has several."""
    if any(value is not None for name, value in call.kwargs.items() if name.endswith("dir_fd")):
        return None
    change = lockstep.begin(kind, *map(call.get, parameters))
    for name, path in zip(parameters, change.paths if change else (), strict=False):
        call.redirect(name, path)
    return change


def make(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that makes a new folder, tree or link at its last named parameter."""
    call = Call(signature, original, args, kwargs)
    if not (change := _change("make", call, call.last)):
        return call()
    is_repeat = history().repeats("made", path := change.paths[-1])

    def perform() -> Any:
        existed = os.path.lexists(path)
        if existed and is_repeat and not call.get("dirs_exist_ok"):
            return call.get("dst") if original.__name__ == "copytree" else None
        result = call()
        if not existed:
            history().note("made", path)
            looks.note_taken(path)
            handles.note_written(change)
        return result

    return lockstep.once(change, perform, usual=call.get("dst") if original.__name__ == "copytree" else None)


def remove(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(signature, original, args, kwargs)
    if not (change := _change("remove", call, call.last)):
        return call()
    is_repeat = history().repeats("removed", path := change.paths[-1])

    def perform() -> Any:
        existed = os.path.lexists(path)
        if (is_repeat and not existed) or history().holds_skipped_work(path) or history().holds_a_backup(path):
            return None
        result = call()
        if existed:
            history().note("removed", path)
            history().forget_writes(path)
        return result

    result = lockstep.once(change, perform)
    handles.let_go(path)
    return result


def move(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The workers agree on a move by its target, since each may have written under a temporary name of its own."""
    call, goes_inside = Call(signature, original, args, kwargs), original.__name__ == "move"
    if not (change := _change("move", call, "src", "dst")):
        return call()
    source = change.paths[0]
    if goes_inside and not history().is_a_move(*change.paths):  # which would have made that folder
        change.paths[1] = _inside(source, change.paths[1])
    target = change.paths[1]
    is_repeat = history().repeats("moved", source)

    def perform() -> Any:
        is_there = os.path.lexists(source)
        if (history().has_moved(source, target) or history().holds_skipped_work(source)) if is_there else is_repeat:
            return call.get("dst") if goes_inside else None
        result = call()
        with suppress(OSError):
            history().note_move(source, target)
        handles.note_written(change)
        return result

    def drop_source() -> None:
        with suppress(OSError):
            shutil.rmtree(source) if os.path.isdir(source) and not os.path.islink(source) else os.unlink(source)

    result = lockstep.once(change, perform, tidy=drop_source, usual=call.get("dst") if goes_inside else None)
    handles.let_go(source)
    handles.let_go(target)
    return result


def _inside(source: Any, target: str) -> str:
    return os.path.join(target, os.path.basename(os.fsdecode(source))) if os.path.isdir(target) else target


def write(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that writes all of its last named parameter, as a copy or a download does."""
    call = Call(signature, original, args, kwargs)
    if not (change := _change("write", call, call.last)):
        return call()
    if source := names.local_path(call.get("src")):
        change.paths[-1] = _inside(source, change.paths[-1])
    written = call.get(call.last)
    return _write(change, call, (written, None) if original.__name__ == "urlretrieve" else change.paths[-1])


def _write(change: Change, perform: Callable[[], Any], usual: Any = None) -> Any:
    def noted() -> Any:
        result = perform()
        handles.note_written(change)
        return result

    result = lockstep.once(change, noted, usual=usual)
    handles.let_go(change.paths[-1], below=False)
    return result


def extract(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a method that unpacks an archive into its last named parameter."""
    call = Call(signature, original, args, kwargs)
    archive = getattr(args[0], "name", None) or getattr(args[0], "filename", None)
    members = call.get("member") or call.get("members")
    members = members if isinstance(members, list | tuple) else [members]
    listed = [getattr(one, "name", getattr(one, "filename", one if isinstance(one, str) else "")) for one in members]
    archive = names.local_path(archive)
    detail = repr([None if archive and lockstep.is_private(archive) else archive, listed])
    change = lockstep.begin("write", call.get(call.last) or os.curdir, detail=detail)
    return lockstep.once(change, call) if change else call()


def save(path: Any, write: Callable[[Any], object], *, in_place: bool = False) -> None:
    """Have a model or an array written. It appears whole or not at all, since a later attempt may load it."""
    if not (change := lockstep.begin("write", path)):
        write(path)
        return

    def perform() -> None:
        write(path) if in_place else aside.write_aside(os.path.realpath(change.paths[-1]), write)

    _write(change, perform)


def pause_at(path: Any) -> None:
    """Let all workers come to this point, before or after a change that the chief makes by other means."""
    if change := lockstep.begin("pause", path):
        lockstep.once(change, lambda: None)


def save_array(signature: str, original: Any, /, *args: Any, **kwargs: Any) -> None:
    call = Call(signature, original, args, kwargs)
    save(call.get(call.last), lambda target: call(**{call.last: target}))
