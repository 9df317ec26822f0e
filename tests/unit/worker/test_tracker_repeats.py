"""Which run a later attempt continues, and which of its reports are repeats."""

import math

import pytest

from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches.trackers.names import Names
from tflaunch.worker.patches.trackers.repeats import Entry, Repeats

HELD = [Entry(10.0, 0, 0.9), Entry(11.0, 0, 0.8), Entry(12.0, 0, math.nan)]


def new_ones(repeats, values, step=0):
    return [value for value in values if not repeats.is_repeat("loss", Entry(20.0, step, value), lambda: HELD)]


def test_after_a_recovery_each_entry_since_the_checkpoint_stands_for_one_report():
    repeats = Repeats(since=0)
    repeats.resume({"loss": 10.0})
    assert new_ones(repeats, [5.0]) == [] and repeats.mark() == {"loss": 11.0}
    assert new_ones(repeats, [6.0, 7.0]) == [7.0] and repeats.mark() == {"loss": 20.0}


def test_after_a_restart_only_the_same_value_is_a_repeat():
    assert new_ones(Repeats(since=15), [0.5, 0.900001, math.nan, 0.9]) == [0.5, 0.9]


def test_another_step_is_no_repeat():
    assert new_ones(Repeats(since=0), [0.9], step=1) == [0.9]


def earlier_attempt(*labels):
    names = Names()
    run.settings.trackers.update({names.take("mlflow", label): f"id {index}" for index, label in enumerate(labels)})


def continued(*labels, unfinished=False):
    names = Names()
    return [run.settings.trackers.get(names.take("mlflow", label, lambda name: unfinished)) for label in labels]


def test_runs_are_known_by_their_names_and_then_by_their_order():
    earlier_attempt("fold 0", None, "fold 1", None)
    assert continued("fold 1", None, None, "fold 2", None) == ["id 2", "id 1", "id 3", None, None]


@pytest.mark.parametrize(
    "labels",
    [
        ("a 2026-01-02 03:04:05", "a 2026-01-02 03:05:00"),
        ("a-1767323045.12", "a-1767323099.5"),
        ("a-3fa9c2d1", "a-e07b44aa"),
    ],
)
def test_a_time_or_a_random_suffix_is_no_part_of_a_name(labels):
    earlier_attempt("other", labels[0])
    assert continued(labels[1]) == ["id 1"]


def test_the_one_run_of_a_script_is_continued_under_any_name_unless_it_is_finished():
    earlier_attempt("brave otter")
    assert continued("calm heron", "next", unfinished=True) == ["id 0", None] and continued("calm heron") == [None]


def test_runs_that_had_ended_at_the_checkpoint_are_passed_over():
    names = Names()
    names.resume(["mlflow-0", "mlflow-1"])
    assert names.take("mlflow") == "mlflow-2" and not run.reporter.notices


def test_a_skipped_run_without_a_name_is_pointed_out():
    names = Names()
    names.take("mlflow")
    names.resume(["mlflow-0"])
    assert "Give each run a name of its own" in run.reporter.notices
