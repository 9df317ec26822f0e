"""`tflaunch worker` under a hand-written TF_CONFIG."""

import json
import os
import signal
import socket
from contextlib import ExitStack

import pytest

from lab import largest_gap, until
from tflaunch.backends.external.cluster import parse
from tflaunch.errors import UsageError

WAITS = """
    import os, time
    rank, attempt = os.environ["TFLAUNCH_RANK"], os.environ["TFLAUNCH_ATTEMPT"]
    print("tflaunch-event of", rank, os.environ["TF_CONFIG"], hash("text"))
    open(f"began-{attempt}-{rank}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


class Group:
    def __init__(self, lab, *args, roles=("worker", "worker")):
        self.lab, self.args, self.roles, self.cluster, self.started = lab, args, roles, {}, 0
        with ExitStack() as stack:
            for role in roles:
                held = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                self.cluster.setdefault(role, []).append(f"localhost:{held.getsockname()[1]}")

    def start(self, rank, *options):
        """Each start is on a new machine: all that they share is the checkpoint folder."""
        role, self.started = self.roles[rank], self.started + 1
        task = {"type": role, "index": self.roles[:rank].count(role)}
        home = self.lab.home / f"machine-{self.started}"
        env = {"TF_CONFIG": json.dumps({"cluster": self.cluster, "task": task}), "TFLAUNCH_HOME": str(home)}
        with open(log := self.lab.project / f"output-{self.started}", "w") as output:
            process = self.lab.start(
                "worker", "--checkpoint-dir", "saved", *options, *self.args, env=env, stdout=output
            )
        process.home, process.output = home, log.read_text
        return process

    def wait_for(self, *names):
        until(lambda: all((self.lab.project / name).exists() for name in names))


def ends(process, code=0):
    assert process.wait(240) == code, process.output()
    return process.output()


def events(process, type):
    marked = (line.partition(" ")[2] for line in process.output().splitlines() if line.startswith("tflaunch-event "))
    return [event for event in map(json.loads, marked) if event["type"] == type]


@pytest.mark.slow
def test_the_group_loses_a_process_a_worker_and_its_chief_and_no_bit(lab, undisturbed):
    script = lab.copy("trainer.py")
    faults = "0:1:15:kill", "1:1:35:hold", "2:0:55:hold"
    group = Group(lab, "--events", "--checkpoint-every", "10steps", script, *faults, roles=("chief", "worker"))
    chief, worker = group.start(0), group.start(1)
    group.wait_for("holding-1")
    worker.kill()
    worker = group.start(1)
    group.wait_for("holding-2")
    chief.terminate()
    until(lambda: "stopping at the next step" in chief.output())
    (lab.project / "go").touch()
    ends(chief, 143)
    assert [(event["rank"], event["kind"]) for event in events(chief, "failure")] == [(1, "killed"), (1, "host_lost")]
    last = events(chief, "checkpoint")[-1]["step"]
    assert 55 <= last < 60
    chief = group.start(0)
    assert f"resumed from step {last}" in ends(chief) and "the script is done" in ends(worker)
    for rank in (0, 1):
        assert largest_gap(lab.project / f"result-{rank}.npz", undisturbed / "result-0.npz") == 0
    lab.assert_no_processes()
    assert "other arguments" in ends(Group(lab, script, "0:0:1:kill", roles=["worker"]).start(0), 2)


def test_losses_of_machines_use_no_restart_and_all_keep_one_seed(light):
    group = Group(light, "--events", "--max-restarts", 0, light.write("job.py", WAITS), roles=["worker"] * 3)
    workers = [group.start(rank) for rank in range(3)]
    first = list(workers)
    for attempt, (rank, number) in enumerate([(2, signal.SIGKILL), (1, signal.SIGTERM), (0, signal.SIGKILL)]):
        group.wait_for(*(f"began-{attempt}-{other}" for other in range(3)))
        workers[rank].send_signal(number)
        ends(workers[rank], 143 if number == signal.SIGTERM else -number)
        workers[rank] = group.start(rank)
    group.wait_for(*(f"began-3-{rank}" for rank in range(3)))
    (light.project / "go").touch()
    assert all("job succeeded" in ends(worker) for worker in workers)
    assert [(event["rank"], event["kind"]) for event in events(first[0], "failure")] == [(2, "host_lost")]
    assert [event["attempt"] for event in events(workers[2], "log")] == [1, 2, 3]
    said = [line for one in (*first, *workers) for line in one.output().splitlines() if "event of" in line]
    assert len({line.split()[-1] for line in said}) == 1 and all(line.startswith(" ") for line in said)
    assert json.dumps({"cluster": group.cluster, "task": {"type": "worker", "index": 2}}) in workers[2].output()
    light.assert_no_processes()


def test_an_error_in_the_script_ends_every_worker_and_shows_no_secret(light):
    light.env["TOKEN"] = "a-long-secret"
    source = "import os\nif os.environ['TFLAUNCH_RANK'] == '1':\n    raise ValueError(os.environ['TOKEN'])"
    group = Group(light, "--secret-env", "TOKEN", light.write("job.py", source))
    for worker in [group.start(1), group.start(0)]:
        output = ends(worker, 1)
        assert "ValueError: ***" in output and "failed the same way" in output and "a-long-secret" not in output


def test_down_on_rank_0_stops_all_and_restart_is_refused(light):
    group = Group(light, light.write("job.py", WAITS))
    workers = [group.start(0), group.start(1)]
    group.wait_for("began-0-0", "began-0-1")
    home = {"TFLAUNCH_HOME": str(workers[0].home)}
    assert "job stopped" in light.run("down", env=home)
    assert all("job stopped" in ends(worker, 130) for worker in workers)
    assert "The same commands continue it" in light.run("restart", env=home, code=2)


def test_a_worker_of_another_run_is_turned_away(light):
    group = Group(light, light.write("job.py", WAITS))
    chief = group.start(0, "--name", "mine")
    assert "has the name mine, and this worker theirs" in ends(group.start(1, "--name", "theirs"), 2)
    until(lambda: f"waiting for {group.cluster['worker'][1]}" in chief.output())
    os.kill(chief.pid, signal.SIGINT)
    ends(chief, 130)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_taken_port_is_named(light, rank):
    group = Group(light, light.write("job.py", WAITS))
    with socket.create_server(("", int(group.cluster["worker"][rank].partition(":")[2]))):
        workers = [group.start(other) for other in range(rank + 1)]
        for worker in workers:
            assert ["cannot listen on", "another program has its port"][rank] in ends(worker, 1)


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
