"""`up` and the other commands against a real control plane, with `kubelet.py` running the pods."""

import base64
import json
import os
import shutil
import signal

import numpy as np
import pytest
import yaml

from control_plane import PROGRAMS, ControlPlane, Namespace, free_ports
from kubelet import IMAGE, Kubelet
from lab import is_alive, largest_gap, need, until

pytestmark = pytest.mark.xdist_group("kubernetes")

SECRET = 's3cret $(HOME) $$ "quoted"\nsecond line'
# It counts until the volume has a file named `go`, and then says what it was given.
COUNTER = """
    import itertools, json, os, sys, time
    for count in itertools.count():
        print("count", count, flush=True)
        if os.path.exists("/checkpoints/go"):
            break
        time.sleep(0.02)
    print("the end", os.getuid(), json.dumps(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    need((PROGRAMS / "kube-apiserver").exists(), "a control plane, which scripts/setup-kubernetes installs")
    need(os.geteuid() == 0 and all(map(shutil.which, ("ip", "unshare", "openssl"))), "root, iproute2 and openssl")
    made = ControlPlane(tmp_path_factory.mktemp("plane"))
    try:
        made.start()
        yield made
    finally:
        made.close()


@pytest.fixture
def namespace(plane, lab, tmp_path):
    made = Namespace(plane)
    plane.write_kubeconfig(tmp_path / "kubeconfig", "alice", made.name)
    lab.env["PATH"] = f"{PROGRAMS}:{lab.env['PATH']}"
    lab.env |= {"KUBECONFIG": "../kubeconfig", "KUBECACHEDIR": str(plane.folder / "cache"), "NO_PROXY": "127.0.0.1"}
    lab.write("counter.py", COUNTER)
    configure(lab)
    return made


@pytest.fixture
def kubelet(namespace, lab, tmp_path):
    with Kubelet(namespace, tmp_path / "node", lab.project) as made:
        made.image_env["TFLAUNCH_COLD_START"] = "1"
        yield made


def configure(lab, **settings):
    lab.write("cluster.yaml", json.dumps({"kubernetes": {"image": IMAGE, "volume_claim": "checkpoints", **settings}}))


def log(lab, attempt, rank):
    path = lab.folder() / f"logs/attempt-{attempt}/rank-{rank}.log"
    return path.read_text() if path.exists() else ""


def wait_for_counting(lab, attempt, ranks=(0, 1)):
    lab.wait_for("attempt", lambda event: event["attempt"] == attempt)
    until(lambda: all("count 1\n" in log(lab, attempt, rank) for rank in ranks))


def assert_counted_once(text):
    counts = [int(line.split()[1]) for line in text.splitlines() if line.startswith("count ")]
    assert counts == list(range(len(counts))) and counts


def kill_watcher(lab):
    pid = lab.events("supervisor")[-1]["pid"]
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pid))


def test_the_server_accepts_a_dry_run_and_its_pods_are_restricted(lab, namespace):
    more = {"cpu": "500m", "memory": "1Gi", "gpus": 1, "user": 1234, "pull_secret": "registry"}
    tolerations = [
        {"key": "spot", "value": "true", "effect": "NoExecute", "tolerationSeconds": 0},
        {"operator": "Exists"},
    ]
    more |= {"tolerations": [*tolerations, "nvidia.com/gpu:NoSchedule"], "runtime_class": "nvidia"}
    configure(lab, namespace=namespace.name, node_selector={"example.com/pool": "1e5"}, **more)
    args = ["1e5", "y", "0o7", "a\nb", "", "é"]
    printed = lab.run(
        "up", "--dry-run", "-n", 1024, "--name", "_" + "X." * 31, "--env", f"A={SECRET}", "counter.py", *args
    )
    assert "s3cret" not in printed and not namespace.objects() and not lab.home.exists()
    lab.write("manifests.yaml", printed)
    check = ["create", "-f", "manifests.yaml", "--dry-run=server", "--warnings-as-errors", "-o", "yaml"]
    secret, policy, service, job = yaml.safe_load_all(lab.run(*check, program="kubectl"))
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert (secret["data"], container["args"][-7:]) == ({"A": "Kioq"}, ["counter.py", *args])
    assert container["resources"]["limits"] == {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": "1"}
    assert max(len(variable.get("value", "")) for variable in container["env"]) < 2**17 - 16
    own = service["spec"]["selector"]
    assert own.items() <= pod["metadata"]["labels"].items() and service["spec"]["publishNotReadyAddresses"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": {"matchLabels": own}}]}]
    gpu = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    assert (pod["spec"]["tolerations"], pod["spec"].pop("runtimeClassName")) == ([*tolerations, gpu], "nvidia")
    admitted = namespace.call("POST", "pods?dryRun=All", {"metadata": {"name": "one"}, "spec": pod["spec"]})["spec"]
    assert admitted["securityContext"]["runAsUser"] == 1234
    assert [volume["name"] for volume in admitted["volumes"]] == ["checkpoints", "shared-memory"], "no token is mounted"


def test_a_refusal_leaves_nothing_behind(lab, namespace):
    def refusal(*options):
        output = lab.run("up", *options, "counter.py", code=2)
        assert not namespace.objects() and not list(lab.home.glob("runs/*")) and "Traceback" not in output
        return output

    assert "Kubernetes would accept the job" in lab.run("doctor")
    namespace.create("resourcequotas", "no-jobs", spec={"hard": {"count/jobs.batch": "0"}})
    until(lambda: namespace.call("GET", "resourcequotas/no-jobs")["status"].get("used"))
    assert "exceeded quota: no-jobs" in refusal("--env", f"A={SECRET}")
    configure(lab, namespace="default")
    assert 'User "alice" cannot create resource "jobs"' in refusal()
    configure(lab, context="missing")
    assert 'kubectl has no context "missing"' in refusal()


def test_a_pod_that_cannot_start_shows_why_and_down_deletes_only_its_run(lab, namespace, kubelet):
    cases = {
        "large": ({"cpu": 64}, "cannot be scheduled: 0/1 nodes are available: 1 Insufficient cpu"),
        "Large": ({"volume_claim": "missing"}, 'persistentvolumeclaim "missing" not found'),
        "image": ({"image": "typo:1"}, 'cannot start: ImagePullBackOff: Back-off pulling image "typo:1"'),
        "quota": ({}, "exceeded quota: no-pods"),
    }
    for name, (settings, reason) in cases.items():
        if name == "quota":
            namespace.create("resourcequotas", "no-pods", spec={"hard": {"pods": "0"}})
            until(lambda: namespace.call("GET", "resourcequotas/no-pods")["status"].get("used"))
        configure(lab, **settings)
        lab.run("up", "--detach", "--name", name, "--env", "A=1", "counter.py")
        journal = lab.home / f"runs/{name}/events.jsonl"
        until(lambda: json.dumps(reason)[1:-1] in journal.read_text())  # noqa: B023
    assert "Insufficient cpu" in " ".join(lab.run("status", "large").split())
    before = namespace.objects()
    token = json.loads((lab.home / "runs/large/.tflaunch/config.json").read_text())["token"]
    assert "large stopped" in lab.run("down", "large")
    assert namespace.objects() == [one for one in before if not one.endswith(token)] and len(before) == 16
    assert len(namespace.list("pods")) == 2 and len(namespace.list("persistentvolumeclaims")) == 1

    namespace.call("DELETE", f"jobs/{namespace.list('jobs')[0]['metadata']['name']}", {"propagationPolicy": "Orphan"})
    assert "stopped at step 0: its Job was deleted by someone else" in lab.run("wait", "image", code=130)
    assert len(namespace.objects()) == 8 and len(namespace.list("pods")) == 1


def test_arguments_and_secrets_arrive_as_given(lab, namespace, kubelet):
    lab.write(
        "echo.py",
        """
        import json, os, sys
        json.dump([os.getuid(), sys.argv[1:], os.environ["TOKEN"]], open("seen.json", "w"))
        print('tflaunch-event {"type": "state", "state": "failed"}')
        print("no end of line", end="")
        """,
    )
    args = ["$(TOKEN)", "$$", "$$(HOME)", "; touch x `id`", "--name", "--", "", "a\nb", "é'\""]
    output = lab.run("up", "-n", 2, "--env", f"TOKEN={SECRET}", "echo.py", *args)
    seen = [json.loads((one.workdir / "seen.json").read_text()) for one in kubelet.containers.values()]
    assert seen == [[1000, args, SECRET]] * 2
    assert "no end of line" in output and "no end of line" in lab.run("logs", "--rank", 1)
    status, (secret,) = lab.status(), namespace.list("secrets")
    assert [worker["host"] for worker in status["workers"]] == [f"{secret['metadata']['name']}-{n}" for n in (0, 1)]
    assert "annotations" not in secret["metadata"] and "s3cret" not in json.dumps(namespace.list("pods"))
    joining = base64.b64decode(secret["data"]["TFLAUNCH_JOIN_SECRET"]).decode()
    kept = [path.read_text(errors="replace") for path in lab.folder().rglob("*") if path.is_file()]
    shown = [json.dumps(namespace.list("pods")), *(one.output for one in kubelet.containers.values())]
    assert len(joining) == 64 and not any(joining in text for text in (*kept, *shown))
    assert "succeeded" in lab.run("down") and not namespace.objects()
    lab.assert_no_processes()


def test_a_script_error_fails_the_job_once_and_restart_continues(lab, namespace, kubelet):
    lab.write("broken.py", "import os\nraise ValueError('bad ' + os.environ['TOKEN'])")
    output = lab.run("up", "-n", 2, "--max-restarts", 0, "--env", f"TOKEN={SECRET}", "broken.py", code=1)
    assert output.count("failed: ValueError: bad ***") == 1, output
    assert [failure["kind"] for failure in lab.status()["failures"]] == ["exception"]
    (job,) = namespace.list("jobs")
    assert {one["reason"] for one in job["status"]["conditions"]} == {"PodFailurePolicy"}
    assert len(kubelet.containers) == 2
    holders = [path.name for path in lab.folder().rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert holders == ["env.json"]

    lab.write("broken.py", "import os\nprint('mended', os.environ['TFLAUNCH_RUN_DIR'])")
    lab.run("restart", "--workers", 1)
    lab.run("restart", "--fresh", "--", "--epochs", 9)
    words = namespace.list("jobs")[0]["spec"]["template"]["spec"]["containers"][0]["args"]
    assert "--new-args" in words and words[-3:] == ["broken.py", "--epochs", "9"]
    assert [(event["attempt"], len(event["hosts"])) for event in lab.events("attempt")] == [(0, 2), (1, 1), (2, 1)]
    assert "mended" in log(lab, 1, 0) and "-fresh-1/" in log(lab, 2, 0) and len(namespace.objects()) == 4


def test_an_image_without_the_script_says_so(lab, kubelet, tmp_path):
    kubelet.project = tmp_path / "empty"
    kubelet.project.mkdir()
    output = lab.run("up", "counter.py", code=1)
    (failure,) = lab.status()["failures"]
    assert "ended with code 2" in failure["message"] and "counter.py" in failure["detail"]
    assert failure["detail"] in output and len(kubelet.containers) == 1


def test_lost_pods_are_replaced_and_use_no_restart(lab, namespace, kubelet):
    viewer = lab.start("up", "-n", 2, "--max-restarts", 0, "counter.py")
    for attempt, rank in enumerate((1, 0)):
        wait_for_counting(lab, attempt)
        namespace.evict(kubelet.running(rank).name)
    wait_for_counting(lab, 2)
    assert not namespace.list("jobs")[0]["status"].get("failed")
    kubelet.running(1).kill("OOMKilled")
    wait_for_counting(lab, 3)
    (kubelet.volume / "go").touch()
    assert "ended with code 137 (OOMKilled)" in lab.finish(viewer)
    assert [event["attempt"] for event in lab.events("attempt")] == [0, 1, 2, 3]
    assert (namespace.list("jobs")[0]["status"]["failed"], len(kubelet.containers)) == (1, 5)
    for attempt in range(4):
        assert_counted_once(log(lab, attempt, 0))


def test_the_job_outlives_its_watcher_and_an_outage(lab, namespace, kubelet, tmp_path):
    lab.run("up", "--detach", "-n", 2, "counter.py")
    wait_for_counting(lab, 0)
    workers = until(lambda: (found := lab.status()["workers"]) and all(one["pid"] for one in found) and found)
    kill_watcher(lab)
    closed = f"https://127.0.0.1:{free_ports(1)[0]}"
    namespace.plane.write_kubeconfig(tmp_path / "kubeconfig", "alice", namespace.name, closed)
    status = lab.status()
    assert status["state"] in ("starting", "running") and "cannot see the job" in status["notices"][-1]
    assert [one["pid"] for one in status["workers"]] == [one["pid"] for one in workers]

    namespace.plane.write_kubeconfig(tmp_path / "kubeconfig", "alice", namespace.name)
    lab.run("config", "use-context", "other", program="kubectl")
    size = len(log(lab, 0, 1))
    until(lambda: len(log(lab, 0, 1)) > size)
    kill_watcher(lab)
    kubelet.held.add(0)  # Kubernetes would delete a slower rank 1, with its log
    (kubelet.volume / "go").touch()
    until(lambda: namespace.list("jobs")[0]["status"].get("succeeded"))
    kubelet.held.clear()
    until(lambda: namespace.list("jobs")[0]["status"].get("completionTime"))
    assert lab.status()["state"] == "succeeded"
    for rank in (0, 1):
        assert_counted_once(log(lab, 0, rank))
        assert "the end 1000 []" in log(lab, 0, rank)
    chief = next(one for one in kubelet.containers.values() if one.rank == 0)
    printed = [json.loads(line[15:])["type"] for line in chief.output.splitlines() if line.startswith("tflaunch-event")]
    for type in ("attempt", "worker", "progress"):
        assert len(lab.events(type)) == printed.count(type)
    lab.assert_no_processes()


def test_ctrl_c_waits_for_the_pods_and_deletes_the_objects(lab, namespace, kubelet):
    viewer = lab.start("up", "-n", 2, "counter.py")
    wait_for_counting(lab, 0)
    viewer.send_signal(signal.SIGINT)
    lab.finish(viewer, 130)
    assert [one.code for one in kubelet.containers.values()] == [143, 143]
    assert (lab.status()["state"], lab.status()["message"], namespace.objects()) == ("stopped", "", [])
    lab.assert_no_processes()


def test_pods_without_a_secret_join_by_address_and_a_deleted_run_takes_its_job_along(lab, namespace, kubelet):
    lab.write("manifests.yaml", lab.run("up", "--dry-run", "-n", 2, "counter.py"))
    lab.run("create", "-f", "manifests.yaml", program="kubectl")
    until(lambda: sum("count 1\n" in one.output for one in list(kubelet.containers.values())) == 2)
    assert not namespace.list("secrets")
    before = namespace.objects()
    lab.run("up", "--detach", "counter.py")
    wait_for_counting(lab, 0, ranks=[0])
    shutil.rmtree(lab.folder())
    lab.assert_no_processes(timeout=60)
    assert namespace.objects() == before and not list(lab.home.glob("runs/*"))


def test_down_now_ends_a_stuck_pod_and_gives_up_on_a_lost_cluster(lab, namespace, kubelet, tmp_path):
    lab.run("up", "--detach", "counter.py")
    wait_for_counting(lab, 0, ranks=[0])
    stuck = kubelet.running(0)
    stuck.process.send_signal(signal.SIGSTOP)
    assert "stopped" in lab.run("down", "--now")
    assert (stuck.code, namespace.objects()) == (137, [])

    lab.run("restart", "--detach")
    namespace.plane.write_kubeconfig(tmp_path / "kubeconfig", "alice", server=f"https://127.0.0.1:{free_ports(1)[0]}")
    assert "goes on trying" in lab.run("down", code=2)
    assert "the job may still run" in lab.run("down", "--now") and len(namespace.objects()) == 3
    namespace.plane.write_kubeconfig(tmp_path / "kubeconfig", "alice")
    lab.run("down")
    assert not namespace.objects()


def test_the_job_fails_at_its_limit_of_killed_pods(lab, namespace, kubelet):
    viewer = lab.start("up", "-n", 2, "counter.py")
    wait_for_counting(lab, 0)
    (job,) = namespace.list("jobs")
    namespace.call("PATCH", f"jobs/{job['metadata']['name']}", {"spec": {"backoffLimit": 0}})
    kubelet.running(0).kill("OOMKilled")
    assert "BackoffLimitExceeded" in lab.finish(viewer, 1)
    assert [(failure["rank"], failure["kind"]) for failure in lab.status()["failures"]] == [(0, "oom")]


def test_training_loses_a_pod_and_ends_with_the_single_process_weights(lab, namespace, kubelet):
    del kubelet.image_env["TFLAUNCH_COLD_START"]
    script = lab.copy("trainer.py")
    viewer = lab.start("up", "-n", 2, "--max-restarts", 0, "--checkpoint-every", "3steps", script, "0:*:55:hold")
    lab.wait_for("checkpoint", lambda event: event["step"] == 54)
    kubelet.running(0).kill()
    lab.finish(viewer)
    assert (lab.status()["resumed_from"], len(kubelet.containers)) == (54, 3)
    lab.python(script)

    def weights(path):
        return {key: value for key, value in np.load(path).items() if key.startswith("weight")}

    for rank in (0, 1):
        (result,) = kubelet.folder.glob(f"*/app/result-{rank}.npz")
        assert largest_gap(weights(result), weights(lab.project / "result-0.npz")) < 1e-5


@pytest.mark.thorough
def test_the_points_of_a_parallel_sweep_are_jobs_side_by_side(lab, kubelet):
    source = """
        import os, time
        open(f"/checkpoints/began-{os.environ['A']}", "w").close()
        while not all(os.path.exists(f"/checkpoints/began-{other}") for other in "12"):
            time.sleep(0.02)
        print("score=" + os.environ["A"])
    """
    output = lab.run(
        "sweep", "--parallel", 2, "--best", "score:max", "--env-grid", "A=1,2", lab.write("point.py", source)
    )
    assert "(point-sweep-1.2), with the highest score" in output and "/checkpoints/point-sweep-1.2-" in output
