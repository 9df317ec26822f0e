"""What the workers conclude from paths, from places in the script, and from the history of earlier attempts."""

import hashlib
import os
import time

import pytest

from tflaunch.store import disks
from tflaunch.worker.core import runtime
from tflaunch.worker.files import names, places
from tflaunch.worker.files.history import history
from tflaunch.worker.files.places import here


def test_a_worker_has_passed_a_line_only_if_no_loop_leads_back_to_it():
    before = here()
    for _ in range(2):
        first = here()
        second = here()
    after = here()
    # The frames of pytest's own loops lie outside.
    order = [place[-1:] for place in (before, first, second, after)]
    passed = [[places.has_passed(theirs, mine) for mine in order] for theirs in order]
    assert passed == [[False] * 4, [True, False, False, False], [True, False, False, False], [True, True, True, False]]


def test_in_a_function_that_a_loop_calls_either_may_be_ahead():
    def both():
        first = here()
        second = here()
        return first[-2:], second[-2:]

    first, second = both()
    assert places.has_passed(second, first)
    for _ in range(2):
        first, second = both()
    assert not places.has_passed(second, first)


@pytest.mark.parametrize(
    ("mine", "theirs", "expected"),
    [
        ("/run-{now}/log", "/run-{then}/log", True),
        ("/{day}-120001", "/{day}-120000", True),
        ("/data/123456/{now}", "/data/123456/{then}", True),
        ("/data/123457/{now}", "/data/123456/{then}", False),
        ("/shard-200000", "/shard-100000", False),
        ("/log-{now}-1", "/log-{then}-0", False),
        ("/a-{now}", "/b-{then}", False),
    ],
)
def test_only_a_reading_of_the_clock_makes_two_names_one(mine, theirs, expected):
    times = {"now": int(time.time()), "then": int(time.time()) - 9, "day": time.strftime("%Y%m%d")}
    assert names.differ_by_the_clock(mine.format(**times), theirs.format(**times), [(1, 0)]) == expected


def test_hosts_name_a_network_disk_alike_and_their_own_disks_apart():
    table = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:{} / /my\\040home rw shared:1 - nfs4 server:/home rw\n"
    first, second = (dict(disks.name_mounts(table.format(number), f"machine {number}")) for number in (40, 41))
    assert first["/my home/"] == second["/my home/"] and first["/"] != second["/"]
    assert list(first) == ["/my home/", "/"]


def test_a_folder_that_the_first_release_made_may_be_made_again_once(worker):
    run = worker(attempt=1)
    mark = run.paths.internal / "done" / hashlib.sha256(repr(("mkdir", "/out")).encode()).hexdigest()[:32]
    mark.parent.mkdir()
    mark.write_text("0 0\n")
    assert [history().repeats("made", path) for path in ("/other", "/out", "/out")] == [False, True, False]


def test_a_backup_is_made_anew_after_a_restart_or_of_a_new_file(worker, tmp_path):
    model, backup = str(tmp_path / "model"), str(tmp_path / "backup")
    for path in (model, backup):
        open(path, "w").close()
    history().note_move(model, backup)

    def is_skipped(launch, began):
        run = worker(attempt=1, launch=launch)
        run.settings.expected_step = 1
        vars(runtime.run)["began"] = os.stat(model).st_ctime + began
        return history().has_moved(model, backup)

    assert [is_skipped(0, 1), is_skipped(1, 1), is_skipped(0, -1)] == [True, False, False]
