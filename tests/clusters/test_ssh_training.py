"""Training on real sshd hosts with private disks and a Python that has only TensorFlow."""

import fnmatch
import json
import os
from pathlib import Path

import pytest

from lab import largest_gap, thorough, until


def files_below(disk, pattern):
    """For a disk in use, where `Path.glob` would raise if a folder were renamed or removed meanwhile."""
    return [Path(folder, name) for folder, _, names in os.walk(disk) for name in fnmatch.filter(names, pattern)]


def start(lab, hosts, *names, options=("--checkpoint-every", "3steps"), hold=55, **more):
    """The run waits in mid-epoch, in its first attempt, and has by then saved its best model."""
    lab.write("cluster.yaml", json.dumps(hosts.spec(*names, **more)))
    watcher = lab.start("up", *options, lab.copy("trainer.py"), f"0:*:{hold}:hold")
    until(lambda: files_below(hosts.disk("h2"), "holding-0") or watcher.poll() is not None)
    return watcher


def assert_same(lab, hosts, undisturbed):
    assert largest_gap(lab.folder() / "outputs/result-0.npz", undisturbed / "result-0.npz") < 1e-5
    assert (lab.folder() / "outputs/best.keras").exists()
    until(lambda: not any(map(hosts.strays, hosts.names)), 30)
    lab.assert_no_processes()


@pytest.mark.parametrize(
    ("entries", "more", "after"),
    [
        (["h1", "h2", "h3", {"host": "h4", "spare": True}], {}, ["h2", "h3", "h4"]),
        thorough(["h1", "h2", "h3"], {"recovery": {"min_workers": 2}}, ["h2", "h3"]),
    ],
    ids=["spare", "shrink"],
)
def test_the_chiefs_host_is_destroyed(lab, hosts, undisturbed, entries, more, after):
    watcher = start(lab, hosts, *entries, ports="21000-21010", **more)
    until(lambda: list(lab.folder().glob("checkpoints/step-000000054-*")))
    assert not lab.reaches(hosts.inside("h4"), hosts.address("h2"), 21000)
    assert lab.reaches(hosts.inside("h3"), hosts.address("h2"), 21000)
    hosts.destroy("h1")
    lab.finish(watcher)
    status = lab.status()
    assert [(failure["host"], failure["kind"]) for failure in status["failures"]] == [("h1", "host_lost")]
    assert ([worker["host"] for worker in status["workers"]], status["resumed_from"]) == (after, 54)
    assert_same(lab, hosts, undisturbed)


def test_an_outage_of_the_controller_costs_no_step_and_no_restart(lab, hosts, undisturbed):
    watcher = start(lab, hosts, "h1", "h2", options=("--checkpoint-every", "1h", "--max-restarts", 0))
    hosts.ip("c", "addr del 198.18.0.1/24 dev hub")
    assert "all hosts were lost at once" in lab.wait_for("failure")["message"]
    disks = [hosts.disk("h1"), hosts.disk("h2")]
    until(
        lambda: all(
            any("asked to stop" in log.read_text() for log in files_below(disk, "agent-*.log")) for disk in disks
        )
    )
    for marker in (found for disk in disks for found in files_below(disk, "holding-0")):
        marker.with_name("go").touch()
    until(lambda: not hosts.strays("h1") and not hosts.strays("h2"))
    hosts.ip("c", "addr add 198.18.0.1/24 dev hub")
    lab.finish(watcher)
    assert lab.status()["resumed_from"] == 56
    assert_same(lab, hosts, undisturbed)


@pytest.mark.thorough
def test_a_local_chiefs_checkpoints_are_copied_out_unless_the_folder_is_shared(lab, hosts, tmp_path):
    script = lab.script(
        """
        only_on_the_chief = [keras.callbacks.ModelCheckpoint("last.keras", save_freq=60)] * (RANK == 0)
        net().fit(X, Y, epochs=30, callbacks=only_on_the_chief, verbose=0)
        keras.models.load_model("last.keras")
        """
    )
    lab.write("cluster.yaml", json.dumps(hosts.spec("localhost", "h1")))
    lab.run("up", script)
    assert list(hosts.disk("h1").glob("**/checkpoints/step-*/manifest.json"))
    lab.write("cluster.yaml", json.dumps(hosts.spec("h2", checkpoint={"dir": str(tmp_path / "shared")})))
    lab.run("up", script)
    assert list(tmp_path.glob("shared/script-2/step-000000060-*-end")) and not list(hosts.disk("h2").glob("**/step-*"))


def test_doctor_runs_a_real_all_reduce(lab, hosts):
    lab.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2")))
    rows = [line.split() for line in lab.run("doctor").splitlines()]
    assert [row[1] for row in rows if row[0] == "h2"] == [
        "host",
        "login",
        "python",
        "versions",
        "gpus",
        "memory",
        "disk",
        "clock",
        "peers",
    ]
    assert rows[-2][:3] == ["all", "all-reduce", "ok"] and "ms," in rows[-2]
    assert not list(hosts.folder.glob("disk-*/tflaunch/runs/*"))


@pytest.mark.parametrize("options", [[], thorough(["--raw"])])
def test_a_local_run_is_closed_to_other_hosts(lab, hosts, options):
    script = lab.script(
        """
        import json, socket
        tf.distribute.MultiWorkerMirroredStrategy()
        control = socket.create_server(("", 21005))
        open("listening", "w").close()
        time.sleep(999)
        """
    )
    lab.write("cluster.yaml", "ports: 21000-21001")
    lab.run("up", "--detach", *options, script)
    until((lab.project / "listening").exists)
    assert lab.reaches(hosts.inside("h1"), "198.18.0.1", 21005), "the test's own route works"
    assert all(not lab.reaches(hosts.inside("h1"), address, 21000) for address in ("198.18.0.1", "fd18::1"))
    assert lab.reaches(hosts.controller, "127.0.0.1", 21000)
