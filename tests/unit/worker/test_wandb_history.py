"""However a script's reports are cut off and taken up again, W&B ends with the rows of an undisturbed run."""

import itertools
import json
import random

import pytest
from wandb.proto.wandb_internal_pb2 import HistoryItem, HistoryRecord, PartialHistoryRequest

from tflaunch.worker.patches.trackers.repeats import Repeats
from tflaunch.worker.patches.trackers.wandb_history import History


def items(values):
    return [HistoryItem(key=key, value_json=json.dumps(value)) for key, value in values.items()]


class Service:
    """How W&B's own process makes rows of reports."""

    def __init__(self):
        self.rows, self.open, self.step = [], {}, 0

    def take(self, request):
        has_step = request.HasField("step")
        if has_step and request.step.num < self.step:
            return
        if has_step and request.step.num > self.step:
            self.close_row(request.step.num)
        self.open.update({item.key: json.loads(item.value_json) for item in request.item})
        if request.action.flush if request.HasField("action") else not has_step:
            self.close_row(self.step + 1)

    def close_row(self, next_step):
        if self.open:
            self.rows.append((self.step, self.open))
        self.open, self.step = {}, next_step

    def finish(self):
        self.close_row(self.step + 1)
        return [(step, {key: row[key] for key in row.keys() - {"_timestamp"}}) for step, row in self.rows]


def request(values, step, commit, time):
    made = PartialHistoryRequest(item=items({**values, "_timestamp": time}))
    if step is not None:
        made.step.num = step
    if commit is not None:
        made.action.flush = commit
    return made


def a_script(draw, names_steps):
    """The arguments of each call of `wandb.log`."""
    calls, step = [], 0
    for index in range(draw.randint(2, 12)):
        values = dict.fromkeys(draw.sample("abcd", draw.randint(1, 2)), index)
        commit = draw.choice([None, None, None, True] if names_steps else [None, False])
        calls.append((values, step if names_steps else None, commit))
        if commit is False and draw.random() < 0.2:
            calls.append(({}, None, True))
        step += draw.choice([1, 2] if commit else [0, 0, 1, 2])
    return calls


def disturbed(calls, draw):
    clock, start, marks, open_row = itertools.count(1), 0, {}, ""
    rows, held, before_fit = [], None, draw.randint(0, 2)
    for attempts_left in reversed(range(draw.randint(2, 4))):
        service, repeats = Service(), Repeats(since=0)
        history = History("run", repeats, service.take)
        for step, row in [*rows, *filter(None, [held])]:
            record = HistoryRecord(item=items(row), step={"num": step})
            history.carry(record, is_missing=True, stays_open=(step, row) == held)
        if start:
            for call in calls[:before_fit]:
                history.report(request(*call, next(clock)))
            repeats.resume(marks)
            history.resume(open_row)
        end = draw.randint(start, len(calls)) if attempts_left else len(calls)
        safe = len(service.rows)
        for index in range(start, end):
            history.report(request(*calls[index], next(clock)))
            if index + 1 >= before_fit and draw.random() < 0.25:  # a checkpoint
                start, marks, open_row, safe = index + 1, repeats.mark(), history.mark(), len(service.rows)
        if not attempts_left:
            return service.finish()
        if draw.random() < 0.5:  # an error, at which the run is closed
            rows, held = service.rows, (service.step, service.open) if service.open else None
        else:  # a kill, which takes the open row and some of those that were on their way to the file
            rows = service.rows[: draw.randint(safe, len(service.rows))]
            held = held if held and held[0] not in dict(rows) else None


@pytest.mark.parametrize("names_steps", [False, True])
def test_errors_and_kills_at_any_report_leave_the_rows_of_an_undisturbed_run(names_steps):
    for seed in range(1000):
        draw, plain = random.Random(seed), Service()
        calls = a_script(draw, names_steps)
        for time, call in enumerate(calls):
            plain.take(request(*call, time))
        assert disturbed(calls, draw) == plain.finish(), f"seed {seed}: {calls}"
