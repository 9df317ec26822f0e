"""Runs under real Slurm, with two nodes."""

import os
import shutil
import time

import pytest

from lab import ROOT, TFLAUNCH, largest_gap, need, until, weights
from slurm_cluster import Slurm, available
from ways_in import notebook

pytestmark = pytest.mark.xdist_group("slurm")

WAITS = """
    import os, time
    attempt, rank = os.environ["TFLAUNCH_ATTEMPT"], os.environ["TFLAUNCH_RANK"]
    print("as launched on", os.environ["SLURMD_NODENAME"], "with", os.environ["TF_NUM_INTRAOP_THREADS"], "threads")
    open(f"began-{attempt}-{rank}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
# Ionosphere itself, with a pause at some steps so that the test can act in the middle of training.
PAUSED = """
    import os, runpy, sys, time, keras

    class Pause(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            attempt = int(os.environ["TFLAUNCH_ATTEMPT"])
            if int(self.model.optimizer.iterations) == [11, 21, 31, 0][attempt]:
                open(f"began-{attempt}-{os.environ['TFLAUNCH_RANK']}", "w").close()
                while not os.path.exists(f"go-{attempt}"):
                    time.sleep(0.02)

    fit = keras.Model.fit
    keras.Model.fit = lambda *args, callbacks=(), **kwargs: fit(*args, callbacks=[*callbacks, Pause()], **kwargs)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def cluster():
    need(available(), "root, iproute2, Slurm and MUNGE")
    with Slurm() as made:
        yield made


@pytest.fixture
def slurm(cluster, lab):
    lab.prefix = cluster.prefix
    lab.env.update(cluster.env)
    lab.write("cluster.yaml", "slurm: {nodes: 2}")
    yield cluster
    cluster.clear()


def began(lab, attempt):
    until(lambda: all((lab.project / f"began-{attempt}-{rank}").exists() for rank in (0, 1)))


def is_stopping(lab, times):
    until(lambda: sum("stopping at the next step" in event["message"] for event in lab.events("notice")) == times)
    lab.wait_for_beats()


def test_ionosphere_outlives_a_kill_a_requeue_and_a_preemption(slurm, lab):
    script = ROOT / "workloads/ionosphere.py"
    lab.write("cluster.yaml", "slurm: {nodes: 2, partition: gentle}")
    watcher = lab.start("up", lab.write("paused.py", PAUSED), script, "--epochs", 5)
    began(lab, 0)
    status = lab.status()
    slurm.kill(status["workers"][1]["pid"])
    began(lab, 1)
    assert "Restarts=0" in slurm.run("scontrol", "show", "job", status["job"])
    slurm.run("scancel", "--batch", "--signal=USR1", status["job"])
    is_stopping(lab, 1)
    (lab.project / "go-1").touch()
    lab.wait_for("queued")
    lab.python(script, "--epochs", 5)
    began(lab, 2)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    is_stopping(lab, 2)
    (lab.project / "go-2").touch()
    output = lab.finish(watcher)
    assert "the time limit is near" in output and "the job was preempted" in output
    assert [event["step"] for event in lab.events("resumed")][-2:] == [22, 32]
    status = lab.status()
    assert [(failure["host"], failure["kind"]) for failure in status["failures"]] == [("n02", "killed")]
    assert status["restarts"] == 1
    trained, alone = (weights(folder / "ionosphere.keras") for folder in (lab.folder(), lab.project / "output"))
    assert largest_gap(trained, alone) < 1e-5
    lab.assert_no_processes()


def test_slurms_own_signal_before_the_time_limit_requeues_the_code_as_launched(slurm, light):
    light.write("cluster.yaml", "slurm: {nodes: 2, time: '1'}")
    assert "has been submitted" in light.run("up", "--detach", "--cores", 2, light.write("job.py", WAITS))
    began(light, 0)
    light.write("job.py", "raise SystemExit('edited')")
    assert "the time limit is near" in light.wait_for("queued")["message"]
    assert "already running" in light.run("restart", code=2)
    (light.project / "go").touch()
    assert "succeeded" in light.run("wait")
    # Slurm looks at its limits by its own clock, so its signal may come before the first attempt has begun.
    last = light.events("attempt")[-1]
    assert last["time"] > light.events("queued")[0]["time"]
    logs = light.run("logs", "--attempt", last["attempt"])
    assert "as launched on n01 with 2 threads" in logs and "as launched on n02" in logs
    assert (light.status()["restarts"], light.status()["failures"]) == (0, [])


def test_scancel_and_down_are_stops_and_restart_submits_again(slurm, light):
    watcher = light.start("up", light.write("job.py", WAITS))
    began(light, 0)
    slurm.run("scancel", first := light.status()["job"])
    assert f"stopped: Slurm job {first} was cancelled" in light.finish(watcher, 130)
    light.run("restart", "--detach")
    began(light, 1)
    assert "as launched on n01 with 1 threads" in light.run("logs", "--attempt", 1, "--rank", 0)
    assert "stopped" in light.run("down")
    status = light.status()
    assert (status["state"], status["failures"]) == ("stopped", []) and status["job"] != first
    until(slurm.is_idle)
    light.assert_no_processes()


def test_a_waiting_job_shows_its_reason_and_is_asked_about_gently(slurm, light):
    light.write("cluster.yaml", "slurm: {partition: closed}")
    slurm.run("sdiag", "--reset")
    since = time.monotonic()
    watcher = light.start("up", light.write("job.py", WAITS))
    until(lambda: "waits in the queue: PartitionDown" in light.run("status", light.folder().name))
    asked = next(line for line in slurm.run("sdiag").splitlines() if "REQUEST_JOB_INFO_SINGLE" in line)
    # The watcher alone looks ten times a second.
    assert int(asked.partition("count:")[2].split()[0]) < max(20, 2 * (time.monotonic() - since))
    assert "was cancelled" in light.run("down")
    assert "PartitionDown" in light.finish(watcher, 130) and not slurm.run("squeue", "--noheader")
    light.run("restart", "--detach")
    slurm.run("scancel", light.status()["job"])
    assert "was cancelled" in light.run("wait", code=130)


def test_the_job_of_a_deleted_run_leaves_its_namesake_alone_and_down_needs_no_settings(slurm, light):
    light.write("cluster.yaml", "name: job\nslurm: {partition: closed}")
    light.run("up", "--detach", light.write("job.py", WAITS))
    old = light.status()["job"]
    shutil.rmtree(light.folder())
    light.run("up", "--detach", "job.py")
    slurm.run("scontrol", "update", f"JobId={old}", "Partition=main")
    until(lambda: "JobState=FAILED" in slurm.run("scontrol", "show", "job", old))
    assert not light.events("attempt")
    (light.folder() / ".tflaunch/config.json").write_text("")
    assert "was cancelled" in light.run("down") and not slurm.run("squeue", "--noheader")


def test_a_killed_supervisor_is_a_failure(slurm, light):
    light.run("up", "--detach", light.write("job.py", WAITS))
    began(light, 0)
    slurm.kill(light.status()["supervisor_pid"])
    assert "has ended as FAILED" in light.run("wait", code=1)
    light.assert_no_processes()


def test_a_refusal_is_in_slurms_words_and_leaves_no_run(slurm, light):
    assert "Slurm would accept" in light.run("doctor")
    light.write("cluster.yaml", "slurm: {partition: nowhere}")
    assert "invalid partition specified: nowhere" in light.run("up", light.write("job.py", WAITS), code=2)
    assert "invalid partition specified" in light.run("doctor", code=1)
    assert light.run("ls", "--json").strip() == "[]"
    for options, cause in [("output: x", "set output itself"), ('comment: "a\\nb"', "one line"), ("N: 2", "long name")]:
        light.write("cluster.yaml", f"slurm: {{options: {{{options}}}}}")
        assert cause in light.run("up", "job.py", code=2)


def test_the_dry_run_is_the_script_and_users_text_stays_text(slurm, light):
    comment = """it's "$(touch hit)" # \\ `touch hit`"""
    light.home = light.home / "a b's $HOME 100%j"
    light.env["TFLAUNCH_HOME"] = str(light.home)
    light.write("cluster.yaml", f"slurm:\n  options:\n    exclusive: true\n    comment: |-\n      {comment}\n")
    command = "--env", "TOKEN=a-long-secret", light.write("job.py", "import os, sys; print(sys.argv[1:])"), comment
    planned = light.run("up", "--dry-run", *command)
    assert not slurm.run("squeue", "--noheader") and "a-long-secret" not in planned
    assert repr([comment]) in light.run("up", *command)
    assert (light.folder() / ".tflaunch/batch.sh").read_text() == planned and "#SBATCH --exclusive\n" in planned
    assert f"Comment={comment}" in slurm.run("scontrol", "show", "job", light.status()["job"])
    assert (light.folder() / "logs/supervisor.log").exists() and not os.path.exists("/hit")


def test_inside_an_allocation_no_spec_is_needed(slurm, light):
    (light.project / "cluster.yaml").unlink()
    (light.project / "go").touch()
    salloc = "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2"
    light.run(*salloc, TFLAUNCH, "up", "--workers", 4, light.write("job.py", WAITS), program="salloc")
    assert [worker["host"] for worker in light.status()["workers"]] == ["n01", "n01", "n02", "n02"]
    assert "on n02 with 1 threads" in light.run("logs", "--rank", 3)
    assert "ran in a Slurm allocation" in light.run("restart", "--fresh", code=2)
    assert "several copies" in light.run("--nodes=2", TFLAUNCH, "up", "job.py", program="srun", code=2)


POINT = """
    import os, sys, time
    with open("mine.txt", "w") as file:
        print(os.environ["A"], os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], file=file)
    open(f"{sys.argv[1]}/began-{os.environ['A']}", "w").close()
    while not all(os.path.exists(f"{sys.argv[1]}/began-{other}") for other in "12"):
        time.sleep(0.02)
"""


def written_by_points(lab):
    return [path.read_text().split() for path in sorted(lab.home.glob("runs/*/outputs/mine.txt"))]


def test_the_points_of_a_parallel_sweep_are_jobs_side_by_side(slurm, light, tmp_path):
    light.write("cluster.yaml", "slurm: {nodes: 1}")
    light.run("sweep", "--parallel", "auto", "--env-grid", "A=1,2,3", light.write("job.py", POINT), tmp_path)
    values, jobs, _ = zip(*written_by_points(light), strict=True)
    assert values == ("1", "2", "3") and len(set(jobs)) == 3 and not (light.project / "mine.txt").exists()


@pytest.mark.thorough
def test_inside_an_allocation_points_and_searchers_share_its_nodes(slurm, light, tmp_path):
    (light.project / "cluster.yaml").unlink()
    salloc = "--nodes=2", "--ntasks-per-node=1", TFLAUNCH
    grid = "--parallel", 2, "--env-grid", "A=1,2", light.write("job.py", POINT), tmp_path
    light.run(*salloc, "sweep", *grid, program="salloc")
    assert [node for *_, node in written_by_points(light)] == ["n01", "n02"]
    study = """
        import optuna, os, time
        def objective(trial):
            open("on-" + os.environ["SLURMD_NODENAME"], "w").close()
            while not (os.path.exists("on-n01") and os.path.exists("on-n02")):
                time.sleep(0.02)
            return trial.number
        journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
        study = optuna.create_study(storage=journal)
        study.optimize(objective, n_trials=3)
        print("found", [one.value for one in study.trials])
    """
    assert "found [0.0, 1.0, 2.0]" in light.run(
        *salloc, "tune", "-n", 2, light.write("study.py", study), program="salloc"
    )


@pytest.mark.thorough
def test_stacks_reach_the_nodes_and_rm_spares_a_queued_job(slurm, light):
    light.run("up", "--detach", "--name", "job", light.write("job.py", WAITS))
    began(light, 0)
    assert light.run("stacks").count('job.py", line') == 2
    assert "nothing to fetch" in light.run("fetch")
    light.run("down", "--now")
    assert all('job.py", line' in path.read_text() for path in light.folder().glob("logs/attempt-0/*"))
    light.run("rm", "job")
    light.write("cluster.yaml", "slurm: {partition: closed}")
    light.run("up", "--detach", "--name", "job", "job.py")
    assert "waits in the queue" in light.run("stacks", code=1)
    assert "live or queued" in light.run("rm", "job", code=2)
    (light.folder() / "events.jsonl").unlink()
    assert "live or queued" in light.run("rm", "job", code=2)


@pytest.mark.thorough
def test_a_notebook_and_a_function_run_as_jobs(slurm, lab):
    lab.env["TFLAUNCH_COLD_START"] = "1"
    lab.run("up", notebook(lab, "!echo $SLURMD_NODENAME >> marks", "import sys; print('got', sys.argv[1:])"))
    assert (lab.project / "marks").read_text().count("\n") == 1  # both nodes are this one machine
    assert "got ['again']" in lab.run("restart", "--", "again")
    size = "lambda: os.environ['TFLAUNCH_WORLD_SIZE']"
    assert "size 2" in lab.python("-c", f"import os, tflaunch; print('size', tflaunch.launch({size}).result())")
