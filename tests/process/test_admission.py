"""Who may join rank 0 of `tflaunch worker`. Each loopback address stands for a host."""

import json
import socket
from contextlib import ExitStack, suppress

import pytest

from groups import WAITS, Group, ends
from lab import until
from tflaunch.backends.external import admission

SECRET = "a secret of some length"


@pytest.fixture
def group(light):
    made = Group(light, light.write("job.py", WAITS + "    print(os.environ)"))
    made.cluster["worker"] = [
        endpoint.replace("localhost", f"127.0.0.{rank + 1}") for rank, endpoint in enumerate(made.cluster["worker"])
    ]
    with ExitStack() as made.calls:
        yield made


def call(group, source):
    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), 60, (source, 0))

    port = int(group.cluster["worker"][0].partition(":")[2])
    with until(connect) as connection:
        line = connection.makefile("rwb", buffering=0)
    return group.calls.enter_context(line)


def last_words(line, message):
    """All that rank 0 says before it hangs up."""
    with suppress(ConnectionError):
        line.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        return line.read()
    return b""


def finish(group, *workers):
    (group.lab.project / "go").touch()
    outputs = [ends(worker) for worker in workers]
    assert all("job succeeded" in output and "Traceback" not in output for output in outputs)
    return outputs


def test_only_a_host_of_tf_config_is_heard_and_no_greeting_harms_rank_0(group):
    chief = group.start(0)
    assert call(group, "127.0.0.9").read() == b""
    assert "turned away 127.0.0.9" in chief.output()
    run = json.loads(call(group, "127.0.0.2").readline())["run"]
    hello = {"type": "hello", "run": run, "endpoint": group.cluster["worker"][1], "attempt": -1}
    assert last_words(call(group, "127.0.0.9"), hello) == b""
    changes = [{"endpoint": group.cluster["worker"][0]}, {"endpoint": []}, {"attempt": 10**30}, {"attempt": "1"}]
    junk = [b"\xff", b"[" * 3000, b"x" * 10**6, [], {}, {"type": []}, {"type": "hello"}, {**hello, "run": 1}]
    for greeting in [*junk, *({**hello, **change} for change in changes)]:
        assert json.loads((line := call(group, "127.0.0.2")).readline())["type"] == "welcome"
        assert last_words(line, greeting) == b""
    ready = {"type": "ready", "versions": {}, "addresses": ["anywhere"]}
    for message in [ready, {"type": "ready"}, {"type": "exited", "rank": 9}, {"type": "lost"}]:
        line = call(group, "127.0.0.2")
        line.readline()
        assert b"launch" not in last_words(line, f"{json.dumps(hello)}\n{json.dumps(message)}".encode())
    for _ in range(300):
        call(group, "127.0.0.9")
    assert "attempt 0 of job begins" in finish(group, chief, group.start(1))[0]


def test_a_secret_takes_the_place_of_the_address_and_is_never_shown(group):
    """With a secret, rank 1 calls from 127.0.0.1, which is not its address in TF_CONFIG."""
    env = group.lab.env
    env["TFLAUNCH_JOIN_SECRET"] = SECRET
    chief = group.start(0)
    first = json.loads(call(group, "127.0.0.1").readline())
    for text in (admission.proof(SECRET, first["text"]), "é", None):
        assert json.loads((line := call(group, "127.0.0.1")).readline()).keys() == {"type", "text"}
        assert b"welcome" not in last_words(line, {"type": "proof", "text": text})
    for env["TFLAUNCH_JOIN_SECRET"] in ("", "short", SECRET + "!"):
        assert "TFLAUNCH_JOIN_SECRET" in ends(group.start(1), 2)
    env["TFLAUNCH_JOIN_SECRET"] = SECRET
    assert all("TF_CONFIG" in output and SECRET not in output for output in finish(group, chief, group.start(1)))


def test_two_groups_with_one_name_do_not_share_a_checkpoint_folder(light):
    groups = [Group(light, light.write("job.py", WAITS), roles=["worker"]) for _ in range(2)]
    groups[1].started = 10
    first = groups[0].start(0)
    groups[0].wait_for("began-0-0")
    assert "in use by another run named job" in ends(groups[1].start(0), 2)
    light.write("cluster.yaml", "name: job\ncheckpoint: {dir: saved}")
    assert "another run named job" in light.run("up", "job.py", code=2)
    finish(groups[0], first)
