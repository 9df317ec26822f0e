"""What a worker makes of a script's values, and which of them may stop its checkpoints."""

import json
import math
import socket
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tflaunch import clock
from tflaunch.store.summary import Summary
from tflaunch.worker.checkpoint import finite
from tflaunch.worker.checkpoint.content import OF_REPORTS
from tflaunch.worker.core.progress import Progress
from tflaunch.worker.core.reporter import Reporter

NAN, INF = math.nan, math.inf


class Hostile:
    def __float__(self):
        raise RuntimeError

    __str__ = __index__ = __float__


def test_no_value_breaks_a_message():
    ours, theirs = socket.socketpair()
    reporter = Reporter(theirs.detach(), 0, progress := Progress())
    progress.expect(plan := {"epoch": Hostile(), "epochs": np.int64(3), "total_steps": 10**5000})
    odd = {Hostile(): 1, "value": Hostile(), "huge": 10**400, "row": np.ones(3), "nan": NAN, (1, 2): Fraction(1, 2)}
    progress.show({**odd, "a\udc80\x1b[2J": np.float16(2), **dict.fromkeys(range(99), "text"), "loss": np.array(0.25)})
    reporter.send(progress.report())
    with ours, ours.makefile() as lines:
        message = json.loads(lines.readline(), parse_constant=pytest.fail)
    assert [message[key] for key in plan] == [None, 3, None]
    assert message["metrics"] == {"nan": None, "(1, 2)": 0.5, "a": 2.0, "loss": 0.25}


def test_a_stop_waits_for_every_loop_with_unsaved_steps_and_briefly_for_a_tracked_one(monkeypatch):
    now = 100.0
    monkeypatch.setattr("tflaunch.worker.core.clock.time", type("Time", (), {"monotonic": lambda: now}))
    progress = Progress()
    progress.hold_stops("a fit")
    progress.hold_stops("one in its callback")
    progress.release_stops("one in its callback")
    assert progress.expects_a_step()
    progress.release_stops("a fit")
    progress.stepped()
    assert not progress.expects_a_step()
    progress.delay_stops()
    now += 10
    progress.stepped(counts=False)
    now += 29
    assert progress.expects_a_step()
    now += 2
    assert not progress.expects_a_step() and progress.step == 1


def test_an_epochs_result_outranks_a_sample_that_arrives_after_it():
    summary = Summary()

    def loss_after(type, **fields):
        summary.apply({"type": type, "time": 1.0, "workers": [], **fields})
        return summary.metrics.get("loss")

    assert loss_after("epoch", step=8, metrics={"loss": 1.0}) == 1.0
    assert [loss_after("progress", step=step, metrics={"loss": 2.0}) for step in (7, 8, 9)] == [1.0, 1.0, 2.0]
    loss_after("attempt", attempt=1, restart=True, hosts=[])
    assert loss_after("progress", step=3, metrics={"loss": 3.0}) == 3.0


@pytest.mark.parametrize(("steady", "wall", "counted", "paused"), [(1, 1, 1, 0), (15, 15, 0.1, 15), (0.5, 60, 0.5, 60)])
def test_the_clock_leaves_out_a_pause_and_tells_of_it(monkeypatch, steady, wall, counted, paused):
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: 0, "time": lambda: 0}))
    made = clock.Clock()
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: steady, "time": lambda: wall}))
    assert (made.advance(), made.now) == (paused, counted)


def variable(*values, dtype="float32", group="weights"):
    return finite.census({group: [("w", 0)]}, [np.array(values, dtype)], skipped=OF_REPORTS)


def plain(tree, *arrays):
    return finite.census({}, list(arrays), {"dict": [["state", {"dict": [["x", tree]]}]]})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_what_was_finite_must_stay_so(dtype, value):
    before, after = variable(1, -INF, dtype=dtype), variable(value, -INF, dtype=dtype)
    assert finite.first_spoilt(before, before, {}) is None
    assert finite.first_spoilt(after, before, {}) == finite.first_spoilt(after, {}, before) == "w (weights)"
    before, after = (plain([{"array": 0}], np.array([1, x], dtype)) for x in (1, value))
    assert finite.first_spoilt(after, before, before) == "state['x']"


@pytest.mark.parametrize(
    ("start", "last_good", "now", "is_spoilt"),
    [
        (plain(INF), {}, plain(INF), False),
        (plain(INF), plain(0.5), plain(INF), False),
        (plain(0), plain(0.5), plain(NAN), True),
        (plain([]), plain([1.0]), plain([1.0, NAN]), False),
        (plain([1.0, 2.0]), {}, plain([1.0, INF]), True),
        (plain([NAN, 1.0]), {}, plain([1.0, NAN]), False),
        ({}, {}, variable(0, -INF), False),
        ({}, {}, variable(0, NAN), True),
        (variable(0, NAN), {}, variable(0, NAN), False),
        ({}, {}, variable(INF, group="optimizer"), True),
        (variable(0, group="metrics"), {}, variable(NAN, group="metrics"), False),
    ],
)
def test_what_is_meant_to_be_infinite_or_nan_may_be(start, last_good, now, is_spoilt):
    assert (finite.first_spoilt(now, start, last_good) is not None) == is_spoilt
