"""Reading what `scripts/search.py` has left."""

import json

import pytest


def whole_search(folder):
    """Its trials, once it is shown that the code after it ran once, and that each score is that of its own weights."""
    (trials,) = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    assert {trial["status"] for trial in trials} == {"COMPLETED"}
    assert [trial["score"] for trial in trials] == pytest.approx([trial["of_weights"] for trial in trials], rel=1e-5)
    assert len({json.dumps(trial["values"], sort_keys=True) for trial in trials}) == len(trials)
    assert sorted(path.name for path in folder.glob("tuning/small/*.json")) == ["oracle.json", "tuner0.json"]
    assert not json.loads((folder / "tuning/small/oracle.json").read_text())["ongoing_trials"]
    return trials
