"""`tflaunch rm` deletes all that is tflaunch's, and nothing that is the user's."""

import os
import shutil

import pytest

from command_line import call
from run_folders import save, start, steps
from stored_runs import make_run
from tflaunch.store import ownership
from tflaunch.store.files import try_lock
from tflaunch.store.removal import files_in
from tflaunch.store.workspace import Workspace
from tflaunch.wire.settings import Search


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in files_in(folder))


def names(lab):
    return sorted(os.listdir(lab.home / "runs"))


def put(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("the user's")
    return sorted(files)


def test_a_live_run_stays_and_an_ended_one_leaves_nothing_and_frees_its_name(light):
    light.write("cluster.yaml", "checkpoint: {dir: saved}")
    make_run(light, "old", days=9)
    start(light, "--name", "job")
    assert "job is live" in call(light, "rm", "old", "job", code=2) and names(light) == ["job", "old"]
    assert "deleted 1 run " in call(light, "rm", "--older-than", "1ms") and names(light) == ["job"]
    light.run("down", "job")
    save(light.project / "saved/job", 3)
    assert "kept" not in call(light, "rm", "job")
    assert names(light) == os.listdir(light.project / "saved") == []
    start(light, "--name", "job")


def test_the_users_files_stay_wherever_they_are(lab):
    paths = make_run(lab, "job", checkpoint_dir=str(shared := lab.project / "saved/job"))
    for folder in (paths.checkpoints, shared):
        save(folder, 3)
    inside = "step-000000003-fit-0-attempt-0/notes.txt"
    theirs = put(
        paths.root, "model.keras", "outputs/best.keras", "figures/1.png", "void/fit-0/m.keras", "result.pickle"
    )
    theirs += put(paths.root, "logs/train/events", "logs/my.log", "checkpoints/1.keras", f"checkpoints/{inside}")
    beside = put(shared.parent, "job/mine.keras", f"job/{inside}", "job/step-1.keras", "other.txt")
    data = put(lab.project / "data", "rows.csv")
    for link in (paths.root / "data", paths.internal / "data", paths.checkpoints / "step-1-fit-0-attempt-0"):
        link.symlink_to(lab.project / "data")
    before = sum(file.lstat().st_size for folder in (paths.root, shared) for file in files_in(folder))
    output = call(lab, "rm", "job")
    assert listing(paths.root) == sorted([*theirs, "data", "checkpoints/step-1-fit-0-attempt-0"])
    assert listing(shared.parent) == beside and listing(lab.project / "data") == data
    assert f"kept your files in {paths.root}: " in output and f"kept your files in {shared}: " in output
    freed = before - sum(file.lstat().st_size for folder in (paths.root, shared) for file in files_in(folder))
    assert f"freed {freed / 1024:.0f} KiB" in output
    assert "job" not in call(lab, "ls")


def test_what_a_function_has_returned_is_the_users(lab):
    put(root := make_run(lab, "job").root, ".tflaunch/call", "result.pickle")
    call(lab, "rm", "job")
    assert [path.name for path in root.iterdir()] == ["result.pickle"]


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("written", [[], ["out/model.keras"]])
def test_a_working_folder_loses_its_copies_and_links_and_keeps_what_was_written(lab, is_closed, written):
    project = put(lab.project, "job.py", "data/rows.csv", ".git/HEAD")
    workspace = Workspace(paths := make_run(lab, "job"))
    workspace.open(str(lab.project))
    put(paths.outputs, *written)
    if is_closed:
        workspace.close(str(lab.project))
    call(lab, "rm", "job")
    assert listing(lab.project) == project and names(lab) == ["job"] * len(written)
    assert listing(paths.outputs.resolve()) == written


def test_checkpoints_of_another_run_stay(lab):
    paths = make_run(lab, "job", checkpoint_dir=str(folder := lab.project / "saved/job"))
    save(folder, 3)
    shutil.copytree(paths.root, paths.root.with_name("copy"))
    assert "does not own it" in call(lab, "rm", "copy") and steps(folder) == [3]
    shutil.rmtree(folder)
    ownership.claim(folder, ownership.Owner("job-other", "/elsewhere/job", "machine"), is_new=True)
    save(folder, 9)
    before = listing(folder)
    assert "does not own it" in call(lab, "rm", "job") and listing(folder) == before and names(lab) == []


def test_bad_usage_deletes_nothing(lab):
    make_run(lab, "job", days=3)
    put(lab.home, "events.jsonl", "runs/mine/notes.txt")
    (lab.home / "runs/alias").symlink_to("job")
    before = listing(lab.home)
    for name in ("..", ".", "", "jbo", "mine", "job/", "../runs/job", "*", str(lab.home / "runs/job")):
        assert "nothing was deleted" in call(lab, "rm", "job", name, code=2)
    assert "follows no link" in call(lab, "rm", "alias", code=2)
    for args in (
        [],
        ["job", "--older-than", "1d"],
        *(["--older-than", age] for age in ("30", "0d", "-1d", "soon", "")),
    ):
        assert "Traceback" not in call(lab, "rm", *args, code=2)
    assert "would delete job" in call(lab, "rm", "--dry-run", "--older-than", "1d")
    assert "nothing was deleted" in call(lab, "rm", "--older-than", "4d")
    assert listing(lab.home) == before


def test_age_and_damage(lab):
    runs = {name: make_run(lab, name, days=days) for name, days in zip("abcdef", (40, 20, 0, 0, 40, 40), strict=True)}
    runs["c"].journal.write_text("junk")
    runs["d"].journal.unlink()
    runs["e"].config.write_text("{")
    runs["f"].journal.write_text("")
    for path in files_in(runs["f"].root):
        os.utime(path, (0, 0))
    assert "deleted 3 runs" in call(lab, "rm", "--older-than", "30d") and names(lab) == ["b", "c", "d"]
    assert "deleted 2 runs" in call(lab, "rm", "c", "d", "c") and names(lab) == ["b"]


def test_a_search_goes_with_its_searchers(lab):
    chief = make_run(lab, "job", search=Search("id"))
    shutil.copy(chief.config, chief.search)
    make_run(lab, "job.1", search=Search("id", 1), days=9)
    make_run(lab, "job.2")
    guard = try_lock(chief.internal / "tune-guard")
    for name in ("job", "job.1"):
        assert "still running" in call(lab, "rm", name, code=2)
    os.close(guard)
    assert "nothing was deleted" in call(lab, "rm", "--older-than", "1d")
    assert "job and 1 searcher" in call(lab, "rm", "job") and names(lab) == ["job.2"]


@pytest.mark.thorough
def test_a_sweep_goes_on_without_a_point_and_loses_none_of_its_files(light):
    script = light.write("job.py", "import os; open('model', 'x').write(str(os.getpid()))")
    command = "sweep", "--name", "grid", "--parallel", 2, "--env-grid", "X=1,2", script
    light.run(*command)
    first = (light.home / "runs/grid.1/outputs/model").read_text()
    assert "grid.1-kept" in call(light, "rm", "grid.1")
    light.run(*command)
    assert (light.home / "runs/grid.1-kept/outputs/model").read_text() == first
    assert "the sweep grid and 2 points" in call(light, "rm", "grid")
    assert sorted(os.listdir(light.home / "sweeps/grid")) == ["results.csv", "results.json"]
    assert len(list(light.home.glob("runs/*/outputs/model"))) == 3 and not list(light.home.glob("runs/*/.tflaunch"))
