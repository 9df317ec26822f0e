"""A folder under `checkpoint.dir` has one owner."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from run_folders import owner, save, steps
from tflaunch.errors import UsageError
from tflaunch.store import ownership


def test_of_runs_that_claim_at_once_one_wins(tmp_path):
    def wins(folder, token):
        with suppress(UsageError):
            ownership.claim(folder, owner(token, home=token), is_new=True)
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        for round in range(50):
            assert sum(pool.map(wins, [tmp_path / f"{round}/job"] * 8, range(8))) == 1


def test_a_deleted_run_keeps_its_name_only_for_its_checkpoints(tmp_path):
    folder = tmp_path / "job"
    ownership.claim(folder, owner(1), is_new=True)
    ownership.claim(folder, owner(2), is_new=True)
    assert [path.name for path in folder.glob(".run-*")] == [".run-job-2"]
    save(folder, 3)
    with pytest.raises(UsageError, match="move or delete that folder"):
        ownership.claim(folder, owner(3), is_new=True)
    ownership.claim(folder, owner(2, home="moved"))


@pytest.mark.parametrize(
    ("files", "token", "options", "opens"),
    [
        ([".run-job-1"], 1, {}, True),
        ([".run-job-1"], 2, {}, False),
        ([".run-job-1"], "", {}, False),
        ([".run-job-1", ".run-job-2"], 1, {"known_step": 5}, True),
        ([".run-job-1", ".run-job-2"], 2, {"known_step": 4}, False),
        (["run.json", ".run-job-1"], "", {}, True),
        (["run.json"], 1, {}, False),
        ([], 1, {"is_new": True}, False),
        ([".run-job-1", ".owner.json"], 1, {}, True),
        ([".run-job-1", ".owner.json"], 2, {}, False),
    ],
)
def test_a_folder_without_a_recorded_owner_opens_for_its_own_run(tmp_path, files, token, options, opens):
    save(folder := tmp_path / "job", 5)
    for name in files:
        (folder / name).touch()
    if opens:
        ownership.claim(folder, owner(token), **options)
    else:
        with pytest.raises(UsageError, match="another run"):
            ownership.claim(folder, owner(token), **options)
    assert steps(folder) == [5]
