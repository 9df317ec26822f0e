"""Several workers, or several attempts, on one disk."""

import os
from pathlib import Path

import pytest

from tflaunch.worker.checkpoint import appended_logs
from tflaunch.worker.core import side_effects


def test_the_first_worker_writes_and_one_that_lags_does_not_put_an_older_version_back(tmp_path, worker):
    path, written = tmp_path / "model.txt", []

    def save(text):
        side_effects.write_once(str(path), lambda target: written.append(text) or Path(target).write_text(text))

    for rank, texts in enumerate([["first", "second"], ["late", "later", "third"]]):
        worker(rank=rank, world=2)
        for text in texts:
            save(text)
    assert written == ["first", "second", "third"] and path.read_text() == "third"


def test_writes_count_anew_after_a_meeting(tmp_path, worker):
    path = tmp_path / "model.txt"
    for rank, before in enumerate([3, 0]):
        run = worker(rank=rank, world=2)
        for _ in range(before):  # by one rank alone
            side_effects.write_once(str(path), lambda target: Path(target).write_text("alone"))
    run.progress.met()
    side_effects.write_once(str(path), lambda target: Path(target).write_text("after"))
    assert path.read_text() == "after"


def test_a_trial_of_verify_writes_aside(tmp_path, worker):
    worker(probe=(1, 0))
    (path := tmp_path / "model.txt").write_text("the user's")
    side_effects.write_once(str(path), lambda target: Path(target).write_text("the trial's"))
    assert (path.read_text(), Path(side_effects.stand_in(path)).read_text()) == ("the user's", "the trial's")


def test_a_folder_that_another_worker_made_is_no_error_but_ones_own_is(tmp_path, worker):
    def make():
        side_effects.tolerate(side_effects.MADE, FileExistsError, os.mkdir, tmp_path / "out")

    worker(world=2)
    make()
    with pytest.raises(FileExistsError):
        make()
    worker(rank=1, world=2)
    make()


def test_a_log_goes_back_to_its_checkpoint_and_keeps_the_rows_of_others(tmp_path, worker):
    path = str(tmp_path / "log.csv")
    with open(path, "a", buffering=1) as file:
        log = appended_logs.NotingFile(file, path, 0)
        log.write("saved\n")
        rows, saved = appended_logs.written()[path], Path(path).read_bytes()
        log.write("lost\n")
        file.write("foreign\n")
    worker(attempt=1)
    appended_logs.adopt(path, rows)
    appended_logs.restore(path, saved)
    assert Path(path).read_text() == "saved\nforeign\n"
