"""Reading a TF_CONFIG, and resolving its hosts."""

import json

import pytest

from lab import until
from tflaunch.backends.external import admission
from tflaunch.backends.external.cluster import parse
from tflaunch.errors import UsageError


def config(task=None, **cluster):
    return json.dumps({"cluster": cluster, "task": task})


def test_a_chief_is_rank_0_and_an_evaluator_is_left_out():
    text = config({"type": "worker", "index": "1"}, worker=["b:1", "[::1]:2"], evaluator=["e:1"], chief=["a:1"], ps=[])
    cluster = parse(text, None)
    assert (cluster.rank, cluster.endpoints, cluster.address(2)) == (2, ["a:1", "b:1", "[::1]:2"], ("::1", 2))
    assert json.loads(parse(text, 0).tf_config()) == {
        "cluster": {"chief": ["a:1"], "worker": ["b:1", "[::1]:2"]},
        "task": {"type": "chief", "index": 0},
    }


@pytest.mark.parametrize(
    ("text", "rank", "cause"),
    [
        (None, None, "is not set"),
        ("{'cluster': 1}", None, "not JSON"),
        ("[]", None, 'no "cluster"'),
        (config(), 0, "lists no workers"),
        (config(worker="a:1"), 0, "lists no workers"),
        (config(worker=["a"]), 0, "host:port"),
        (config(worker=["a:70000"]), 0, "host:port"),
        (config(worker=["a:1", "a:1"]), 0, "twice"),
        (config(chief=["a:1", "b:1"]), 0, "one chief"),
        (config(worker=["a:1"], ps=["b:1"]), 0, "parameter servers"),
        (config({"type": "evaluator", "index": 0}, worker=["a:1"], evaluator=["b:1"]), None, "validation_data"),
        (config({"type": "worker", "index": 1}, worker=["a:1"]), None, "with the index"),
        (config(worker=["a:1"]), None, 'no "task"'),
        (config(worker=["a:1"]), 1, "ranks 0 to 0"),
    ],
)
def test_a_bad_tf_config_is_explained(text, rank, cause):
    with pytest.raises(UsageError, match=cause):
        parse(text, rank)


def test_a_name_may_resolve_late_and_move(monkeypatch):
    answers, addresses = {}, admission.Addresses()
    monkeypatch.setattr(admission, "FRESH_TIME", 0)
    monkeypatch.setattr(admission, "_resolve", lambda host: answers.get(host, []))
    for answers["pod"] in ([], ["127.0.0.2"], ["127.0.0.3"]):
        until(lambda: addresses.refresh(["pod"]) or addresses.of == answers)
    addresses.refresh([])
    assert addresses.of == {}
    addresses.close()
