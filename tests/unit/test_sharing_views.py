"""How a step is shared out, in the summary and in each view."""

import json

from command_line import call
from reports import Journal, report
from tflaunch.backends.kubernetes import events
from tflaunch.ui.verdicts import print_verdict
from tflaunch.verify.verdict import Verdict

WHOLE = {"site": "train.py:40", "what": "training", "way": 1, "cause": ""}
CALLS = {**WHOLE, "way": 2, "cause": "<b>mixer</b>"}
CHECKING = {**WHOLE, "what": "validation"}


def test_the_latest_of_each_step_is_shown(lab):
    run = Journal(lab)
    run.attempt()
    for shared in (WHOLE, CHECKING, CALLS):
        run.add("sharing", attempt=0, rank=0, **shared)
    run.end()
    assert json.loads(call(lab, "status", "--json"))["sharing"] == [CALLS, CHECKING]
    lines = [
        "training at train.py:40: only the calls of models and layers are cut (way 2), because of <b>mixer</b>",
        "validation at train.py:40: the whole step is cut by rows (way 1)",
    ]
    assert " ".join(lines) in " ".join(call(lab, "status").split())
    assert report(lab).texts(".//section[h2='How steps are shared out']/ul/li") == lines


def test_the_list_is_bounded_and_a_fresh_start_empties_it(lab):
    run = Journal(lab)
    for line in range(200):
        run.add("sharing", **{**WHOLE, "site": f"train.py:{line}"})
    assert [one["site"] for one in run.writer.summary.sharing] == [f"train.py:{line}" for line in range(150, 200)]
    run.add("supervisor", pid=2, fresh=True)
    run.end()
    assert run.writer.summary.sharing == []


def test_verify_names_the_first_way_too(capfd):
    print_verdict(Verdict(True, "they agree.", sharing=[WHOLE]))
    said = "tflaunch: training at train.py:40: the whole step is cut by rows (way 1)\ntflaunch: they agree.\n"
    assert capfd.readouterr().out == said


def test_a_pods_report_reaches_the_journal_unless_it_is_malformed():
    good = {"type": "sharing", **CALLS}
    lines = [events.MARKER + json.dumps(event).encode() for event in (good, {**good, "way": 4})]
    assert list(map(events.parse, lines)) == [good, None]
