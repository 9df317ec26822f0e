"""After a request to begin again: what becomes of a void call's checkpoints and figures."""

import json

import pytest

from reports import Journal, report
from tflaunch.backends.kubernetes import events
from tflaunch.store import checkpoints, journal
from tflaunch.store.checkpoints import Position
from tflaunch.store.mirror import Mirror

REQUEST = {"key": "train.py:4", "plan": {"way": 2, "whole": ["mixer"]}, "void_fit": None, "message": "another way"}


def save(folder, step, fit, attempt=0):
    with checkpoints.Draft(folder) as draft:
        draft.commit(Position(step, fit, False, attempt), {"arrays": draft.add([b"%d" % step]), "files": {}})


def held(folder):
    return [(position.step, position.fit) for position in checkpoints.scan(folder)]


def copy(source, target):
    queue = []
    ends = [
        Mirror(folder, 2, lambda message, to=to: queue.append((to, message)), None, pytest.fail)
        for to, folder in ((1, source), (0, target))
    ]
    ends[0]._stream = lambda messages: queue.extend((1, message) for message in messages)
    ends[0].push()
    for to, message in queue:
        ends[to].handle(message)


def test_void_checkpoints_give_way_to_lower_steps_in_every_copy(tmp_path):
    chief, spare, stale = (tmp_path / name for name in ("chief", "spare", "stale"))
    for folder in (chief, spare, stale):
        for step, fit in ((10, 0), (900, 1), (1000, 1)):
            save(folder, step, fit)
    checkpoints.mark_void(chief, [1])
    assert held(chief) == [(10, 0)]
    for step in (11, 12):
        save(chief, step, 2, attempt=1)
        checkpoints.prune(chief, keep=2)
        copy(chief, spare)
    copy(stale, chief)
    assert held(chief) == held(spare) == [(10, 0), (11, 2), (12, 2)]
    assert not [*chief.glob("step-*-fit-1-*"), *spare.glob("step-*-fit-1-*")]
    checkpoints.clear(chief)
    assert list(chief.iterdir()) == []


def train(run, fit, steps, loss):
    for epoch, step in enumerate(steps, 1):
        run.progress(step, metrics={"loss": loss})
        run.epoch(epoch, step, fit, loss=loss)
        run.add("checkpoint", step=step, name=Position(step, fit, False, 0).name)


def test_the_figures_go_back_to_the_call_before(lab):
    run = Journal(lab)
    summary = run.writer.summary
    run.attempt()
    train(run, 0, (5, 10), 1.0)
    train(run, 1, (20, 30, 40), 9.0)
    run.add("again", **{**REQUEST, "void_fit": 1})
    run.add("checkpoint", step=41, name=Position(41, 1, False, 0).name)  # it was being written
    assert (summary.step, summary.checkpoint_step, summary.losses, summary.metrics) == (10, 10, [1.0, 1.0], {})
    run.attempt()
    train(run, 2, (20,), 2.0)
    run.end()
    folded = journal.fold(run.paths)
    assert (folded.step, folded.checkpoint_step, folded.losses, folded.failures) == (20, 20, [1.0, 1.0, 2.0], [])
    assert (folded.plans, folded.void_fits, folded.marks) == ({"train.py:4": REQUEST["plan"]}, [1], summary.marks)
    page = report(lab)
    assert page.values("loss") == {"loss": ["1 at 1", "1 at 2", "2 at 3"]}
    assert [row[-1] for row in page.table("attempts")] == ["begun again", "succeeded"]


def test_a_pods_request_reaches_the_journal_unless_it_is_malformed():
    good = {"type": "again", **REQUEST}
    lines = [events.MARKER + json.dumps(event).encode() for event in (good, {**good, "void_fit": "1"})]
    assert list(map(events.parse, lines)) == [good, None]
