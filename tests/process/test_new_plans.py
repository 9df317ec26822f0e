"""Workers that ask to begin again, under a real supervisor and under `tflaunch worker`."""

import json
import signal

from groups import Group, ends
from lab import warnings_in

ASKS = """
    import json, os, threading, time
    from tflaunch.worker.core.runtime import run
    plans, void = run.settings.plans, run.settings.void_fits
    with open(f"given-{run.attempt}-{run.rank}", "w") as file:
        json.dump([plans, void], file)
    if run.is_chief:
        for _ in range(2):
            run.reporter.send_sharing("job.py:9", "loop", 3 if plans else 1, "mixer" if plans else "")
    if not plans or os.path.exists("insist"):
        while not os.path.exists(f"given-{run.attempt}-0"):
            time.sleep(0.02)
        if run.rank:
            run.reporter.begin_again("job.py:9", {"way": 3, "whole": ["mixer"]}, 0, "it takes another way")
        threading.Event().wait()
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
GIVEN = [{"job.py:9": {"way": 3, "whole": ["mixer"]}}, [0]]


def given(lab, attempt, rank=1):
    return json.loads((lab.project / f"given-{attempt}-{rank}").read_text())


def test_it_needs_no_restart_and_lasts_until_a_fresh_one(light):
    light.write("insist", "")
    output = light.run("up", "-n", 2, "--max-restarts", 0, light.write("job.py", ASKS), code=1)
    assert warnings_in(output) == ["tflaunch: warning: it takes another way"]
    (failure,) = light.status()["failures"]
    assert failure["attempt"] == 1 and "had already begun again" in failure["message"]

    (light.project / "insist").rename(light.project / "go")
    assert warnings_in(light.run("restart")) == []
    before = light.status()
    light.run("restart", "--fresh")
    assert [given(light, attempt) for attempt in range(5)] == [[{}, []], GIVEN, GIVEN, [{}, []], GIVEN]
    status = light.status()
    assert (status["state"], status["attempt"], len(status["failures"])) == ("succeeded", 4, 1)
    assert status["restarts"] == before["restarts"] + 1  # the user's own
    assert status["sharing"] == [{"site": "job.py:9", "what": "loop", "way": 3, "cause": "mixer"}]
    assert [event["attempt"] for event in light.events("sharing")].count(4) == 1
    light.assert_no_processes()


def test_a_new_rank_0_hands_the_plan_on(light):
    group = Group(light, "--max-restarts", 0, light.write("job.py", ASKS))
    leader, follower = group.start(0), group.start(1)
    group.wait_for("given-1-0", "given-1-1")
    leader.kill()
    ends(leader, -signal.SIGKILL)
    leader = group.start(0)
    group.wait_for("given-2-0", "given-2-1")
    light.write("go", "")
    assert "job succeeded" in ends(leader) and ends(follower).count("it takes another way") == 1
    assert given(light, 2, 0) == given(light, 2, 1) == GIVEN
