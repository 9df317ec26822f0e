"""What the view of a trial of `verify` copies, passes through, and leaves behind."""

import os
import threading
from pathlib import Path

import pytest

from tflaunch.runs import leftovers
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import view_os
from tflaunch.worker.files.view import view
from trial_files import snapshot


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    (tmp_path / "project/data/large").write_bytes(b"x" * 2**20)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(path, text, mode="w"):
    with view_os.open_file(open, path, mode) as file:
        file.write(text)


def read(path):
    with view_os.open_file(open, path) as file:
        return file.read()


def private_bytes():
    return sum(
        path.stat().st_size for path in Path(view().folder).rglob("*") if path.is_file() and not path.is_symlink()
    )


def test_a_large_file_is_copied_only_to_be_changed(project):
    assert len(read("data/large")) == 2**20
    view_os.rename(os.rename, "data", "moved")
    view_os.rename(os.rename, "moved/large", "large")
    assert view_os.read(os.stat, "large").st_ino == (project / "data/large").stat().st_ino
    assert private_bytes() < 2**12
    write("large", "y", "a")
    assert private_bytes() > 2**20 and read("large")[-2:] == "xy"


@pytest.mark.parametrize("action", [lambda path: view_os.remove(os.remove, path), lambda path: write(path, "new")])
def test_a_large_file_is_not_copied_to_be_removed_or_replaced(project, action):
    action("data/large")
    assert private_bytes() < 2**12 and (project / "data/large").stat().st_size == 2**20


def test_the_runs_folder_and_devices_pass_through(project):
    for path in (run.paths.root / "result", run.scratch / "note"):
        write(path, "real")
        assert path.read_text() == "real" and not path.is_symlink()
        view_os.remove(os.remove, path)
        assert not path.exists()
    write(os.devnull, "lost")
    assert read(os.devnull) == "" and os.listdir(view().tree) == [".tflaunch-view"]


def test_a_file_that_is_moved_or_linked_into_the_runs_folder_is_still_safe(project):
    before = snapshot(project)
    (run.paths.root / "link").symlink_to(project / "data/large")
    write(run.paths.root / "link", "through a link")
    assert read("data/large") == "through a link"
    (project / "other").write_text("precious")
    view_os.rename(os.rename, "other", run.paths.root / "moved")
    write(run.paths.root / "moved", "!", "a")
    assert (read(run.paths.root / "moved"), (project / "other").read_text()) == ("precious!", "precious")
    assert before.items() <= snapshot(project).items()


def test_a_pipe_is_opened_for_real_and_holds_nobody_up(project):
    os.mkfifo("pipe")
    writer = threading.Thread(target=write, args=("pipe", "through"))
    writer.start()
    write("meanwhile", "")
    assert Path("pipe").read_text() == "through"
    writer.join()


def test_all_workers_share_the_view(project, worker):
    view_os.rename(os.rename, "data", "moved")
    worker(rank=1, world=2)
    assert view_os.list_names(os.listdir) == ["moved"]


def test_an_error_names_the_scripts_paths(project):
    with pytest.raises(FileNotFoundError, match=r"'missing' -> 'data/new'$"):
        view_os.rename(os.rename, "missing", Path("data/new"))


def test_only_the_trials_own_links_are_taken_back(project):
    for name in ("lent", "replaced", "relinked"):
        write(name, "the trial's")
        assert Path(name).read_text() == "the trial's"
    os.remove("replaced")
    os.remove("relinked")
    Path("replaced").write_text("another program's")
    Path("relinked").symlink_to("data")
    leftovers.clear(run.paths)
    assert sorted(os.listdir()) == ["data", "relinked", "replaced"] and not os.path.exists(view().folder)


def test_a_download_is_kept_as_it_came_and_replaces_nothing(project):
    view_os.make(os.mkdir, "cache")
    for path in ("cache/download", "data/large"):
        write(path, "as it came")
        view().keep(view().find(path))
        write(path, " and more", "a")
    leftovers.clear(run.paths)
    assert os.listdir("cache") == ["download"] and not os.path.islink("cache")
    assert Path("cache/download").read_text() == "as it came" and Path("data/large").stat().st_size == 2**20
