"""What `tflaunch export` refuses, on stored runs whose checkpoints are made here."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest

from command_line import call
from stored_runs import make_run
from tflaunch.store import checkpoints, model_files, ownership
from tflaunch.store.checkpoints import Position


def save(folder, step, fit=0):
    group = {"path": "layers/dense", "name": "dense", "values": {"0": 0}}
    model = {"name": "net", "package": "keras", "groups": [group], "archive": None, "obstacle": "it is a test"}
    with checkpoints.Draft(folder) as draft:
        content = {"call": {"site": "job.py:3"}, "variables": {}, "models": {"model": model}, "layout": [["<f4", [2]]]}
        draft.commit(Position(step, fit, False, 0), {**content, "arrays": draft.add([np.full(2, step, "<f4").data])})


def step_in(path):
    with h5py.File(path) as file:
        return file["layers/dense/vars/0"][0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "has no checkpoint to export"),
        ({"raw": True}, "started with --raw"),
        ({"scheduler": "kubernetes"}, "TFLAUNCH_HOME=/checkpoints/job-token tflaunch export job"),
    ],
)
def test_a_run_without_checkpoints_here(lab, settings, said):
    make_run(lab, "job", **settings)
    assert said in call(lab, "export", "-o", "out.keras", code=2)
    assert not os.listdir(lab.project)


def test_outputs(lab):
    save(make_run(lab, "job").checkpoints, 3)
    for name in ("out.h5", "out", "out.keras.zip", "out.weights"):
        assert "must end in .keras" in call(lab, "export", "-o", name, code=2)
    (lab.project / "folder.keras").mkdir()
    assert "is not a file" in call(lab, "export", "-o", "folder.keras", code=2)
    lab.write("old.keras", "precious")
    assert "it is a test" in call(lab, "export", "-o", "old.keras", code=2)
    assert "cannot write" in call(lab, "export", "-o", "old.keras/out.weights.h5", code=2)
    assert (lab.project / "old.keras").read_text() == "precious"
    (lab.project / "link.weights.h5").symlink_to(lab.write("target", "old"))
    for name in ("link.weights.h5", "new/deep/out.weights.h5"):
        assert "exported step 3 of job" in call(lab, "export", "-o", name)
    assert step_in(lab.project / "target") == step_in(lab.project / "new/deep/out.weights.h5") == 3
    assert sorted(os.listdir(lab.project)) == ["folder.keras", "link.weights.h5", "new", "old.keras", "target"]


def test_a_full_disk_leaves_the_old_file(lab, monkeypatch):
    def fill(source, blueprint, target):
        target.write(b"half")
        raise OSError(28, os.strerror(28))

    save(make_run(lab, "job").checkpoints, 3)
    monkeypatch.setattr(model_files, "write_weights", fill)
    assert "No space left" in call(lab, "export", "-o", lab.write("out.weights.h5", "old"), code=2)
    assert [path.read_text() for path in lab.project.iterdir()] == ["old"]


@pytest.mark.parametrize("when", ["read_manifest", "open_blob"])
def test_a_checkpoint_that_is_pruned_under_it_is_not_called_damaged(lab, monkeypatch, when):
    save(folder := make_run(lab, "job").checkpoints, 3)
    original = getattr(checkpoints, when)

    def prune_first(*args):
        monkeypatch.undo()
        save(folder, 4)
        checkpoints.prune(folder, 1)
        return original(*args)

    monkeypatch.setattr(checkpoints, when, prune_first)
    assert "damaged" not in call(lab, "export", "-o", "out.weights.h5")
    assert step_in(lab.project / "out.weights.h5") == 4


def test_neither_another_calls_checkpoint_nor_a_void_one_stands_in(lab):
    folder = make_run(lab, "job").checkpoints
    save(folder, 3)
    save(folder, 5, fit=1)
    (folder / Position(5, 1, False, 0).name / "manifest.json").write_text("{")
    assert "is damaged" in call(lab, "export", "-o", "out.weights.h5", code=2)
    save(folder, 6, fit=1)
    checkpoints.mark_void(folder, [1])
    assert "exported step 3 " in call(lab, "export", "-o", "out.weights.h5")


def test_a_checkpoint_folder_that_another_run_has_taken(lab):
    paths = make_run(lab, "job", checkpoint_dir=str(folder := lab.project / "saved/job"))
    save(folder, 3)
    paths.journal.write_text("")
    assert "exported step 3 " in call(lab, "export", "-o", "out.weights.h5")
    shutil.rmtree(folder)
    ownership.claim(folder, ownership.Owner("job-other", "/elsewhere/job", "machine"), is_new=True)
    save(folder, 9)
    assert "of another run" in call(lab, "export", "-o", "out.weights.h5", code=2)


def test_a_later_checkpoint_that_never_came_here_is_named(lab):
    paths = make_run(lab, "job")
    with open(paths.journal, "a") as journal:
        print(json.dumps({"type": "checkpoint", "time": 1, "step": 8}), file=journal)
    assert "step 8 is not in" in call(lab, "export", "-o", "out.weights.h5", code=2)
    save(paths.checkpoints, 3)
    assert "later checkpoint, at step 8" in call(lab, "export", "-o", "out.weights.h5")
