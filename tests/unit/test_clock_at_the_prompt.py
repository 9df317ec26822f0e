"""Time at a debugger's prompt is left out of what a worker measures."""

from types import SimpleNamespace

import pytest

from tflaunch.worker.core import clock


@pytest.fixture
def time(monkeypatch):
    time = SimpleNamespace(now=100.0)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: time.now))
    monkeypatch.setattr(clock.clock, "_left_out", 0.0)
    return time


def test_the_clock_stands_still_and_then_goes_on_from_there(time):
    began = clock.clock.now()
    for _ in range(2):
        time.now += 1
        with clock.clock.stopped():
            at_prompt = clock.clock.now()
            time.now += 600
            assert clock.clock.now() == at_prompt
    assert clock.clock.now() - began == 2
