"""Training under `tflaunch worker`, while its processes and machines are lost."""

from groups import Group, ends, events
from lab import largest_gap, until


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
