"""A run's folders when they are shared, full, deleted, damaged or read-only, and requests that cross."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lab import need, until
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.errors import Damaged, UsageError
from tflaunch.runs import following
from tflaunch.store import checkpoints, journal, ownership, stored
from tflaunch.store.paths import RunPaths

WAITS = """
    import os, time
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
SHARED = "name: job\ncheckpoint: {dir: saved}"


def start(lab, *options, **settings):
    lab.run("up", "--detach", *options, lab.write("job.py", WAITS), **settings)


def watch(lab):
    watcher = lab.start("up", lab.write("job.py", WAITS))
    assert "started with" in watcher.stdout.readline()
    lab.wait_for("state", lambda event: event["state"] == "running")
    return watcher


def save(folder, step):
    with checkpoints.Draft(folder) as draft:
        draft.commit(checkpoints.Position(step, 0, False, 0), {"arrays": draft.add([b"a"]), "files": {}})


def steps(folder):
    return [position.step for position in checkpoints.scan(folder)]


def owner(token, home="a"):
    return ownership.Owner(f"job-{token}", f"/{home}/runs/job", "machine")


@pytest.fixture
def mount():
    """Request it before the lab, whose processes must end first."""
    need(os.geteuid() == 0, "root")
    mounted = []

    def make(folder, *arguments):
        folder.mkdir(exist_ok=True)
        need(subprocess.run(["mount", *arguments, folder]).returncode == 0, "the right to mount")
        mounted.append(folder)

    yield make
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


# One owner


def test_a_checkpoint_folder_has_one_owner(light):
    light.write("cluster.yaml", SHARED)
    folder, other = light.project / "saved/job", {"TFLAUNCH_HOME": str(light.home / "other")}
    start(light)
    assert f"started in {light.folder()}" in light.run("up", "job.py", env=other, code=2)
    worker = {**other, "TF_CONFIG": json.dumps({"cluster": {"worker": ["localhost:1"]}})}
    assert "another run named job" in light.run("worker", "--rank", 0, "job.py", env=worker, code=2)
    shutil.rmtree(light.home / "other")

    folder.rename(light.project / "moved")
    ownership.claim(folder, owner("other"))
    save(folder, 7)
    assert "another run named job" in light.run("wait", code=1)
    for options in ([], ["--fresh"]):
        assert "move or delete that folder" in light.run("restart", *options, code=2)
    assert steps(folder) == [7]
    shutil.rmtree(folder)
    light.write("go", "")
    light.run("restart")
    assert "another run named job" in light.run("up", "job.py", env=other, code=2)
    assert not list(light.home.glob("other/runs/*"))


def test_of_runs_that_claim_at_once_one_wins(tmp_path):
    def wins(folder, token):
        with suppress(UsageError):
            ownership.claim(folder, owner(token, home=token), is_new=True)
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        for round in range(50):
            assert sum(pool.map(wins, [tmp_path / f"{round}/job"] * 8, range(8))) == 1


def test_a_deleted_run_keeps_its_name_only_for_its_checkpoints(tmp_path):
    folder = tmp_path / "job"
    ownership.claim(folder, owner(1), is_new=True)
    ownership.claim(folder, owner(2), is_new=True)
    assert [path.name for path in folder.glob(".run-*")] == [".run-job-2"]
    save(folder, 3)
    with pytest.raises(UsageError, match="move or delete that folder"):
        ownership.claim(folder, owner(3), is_new=True)
    ownership.claim(folder, owner(2, home="moved"))


@pytest.mark.parametrize(
    ("files", "token", "options", "opens"),
    [
        ([".run-job-1"], 1, {}, True),
        ([".run-job-1"], 2, {}, False),
        ([".run-job-1"], "", {}, False),
        ([".run-job-1", ".run-job-2"], 1, {"known_step": 5}, True),
        ([".run-job-1", ".run-job-2"], 2, {"known_step": 4}, False),
        (["run.json", ".run-job-1"], "", {}, True),
        (["run.json"], 1, {}, False),
        ([], 1, {"is_new": True}, False),
        ([".run-job-1", ".owner.json"], 1, {}, True),
        ([".run-job-1", ".owner.json"], 2, {}, False),
    ],
)
def test_a_folder_without_a_recorded_owner_opens_for_its_own_run(tmp_path, files, token, options, opens):
    save(folder := tmp_path / "job", 5)
    for name in files:
        (folder / name).touch()
    if opens:
        ownership.claim(folder, owner(token), **options)
    else:
        with pytest.raises(UsageError, match="another run"):
            ownership.claim(folder, owner(token), **options)
    assert steps(folder) == [5]


# URLs


def test_a_url_is_no_folder(light):
    script, url = light.write("job.py", ""), "s3://user:password@bucket/x"
    light.write("url.yaml", f"checkpoint:\n  keep: 2\n  dir: {url}\nworkdir: gs://b\ninclude: [hdfs:/a]")
    refused = light.run("up", "-c", "url.yaml", script, code=2).splitlines()
    assert [line.split("url.yaml:")[1][0] for line in refused] == ["3", "4", "5"]
    refused += [
        light.run("worker", "--checkpoint-dir", url, script, code=2),
        light.run("sweep", "-n", 1, "-o", url, script, code=2),
        light.run("report", "-o", url, code=2),
        light.run("init", url, code=2),
        light.run("up", script, env={"TFLAUNCH_HOME": url}, code=2),
    ]
    assert all("is a URL" in output and "password" not in output for output in refused)
    assert sorted(os.listdir(light.project)) == ["job.py", "url.yaml"]


# Requests


def test_a_bare_down_takes_the_latest_run_after_a_scale(light):
    for name in ("older", "newer"):
        start(light, "--name", name)
    assert "older now has 2 workers" in light.run("scale", "older", "-n", 2)
    assert "newer stopped" in light.run("down")
    assert light.status("older")["state"] == "running"


@pytest.mark.parametrize(
    ("later", "code", "said"), [(["scale", "job-1", "-n", 2], 1, "has asked for 2"), (["down"], 130, "stopped")]
)
def test_an_overridden_scale_returns(light, later, code, said):
    start(light)
    supervisor, requests = light.status()["supervisor_pid"], RunPaths(light.folder()).requests
    os.kill(supervisor, signal.SIGSTOP)
    commands = []
    for words in (["scale", "job-1", "-n", 3], later):
        commands.append(light.start(*words))
        until(lambda: len(list(requests.glob("[0-9]*"))) == len(commands))
    os.kill(supervisor, signal.SIGCONT)
    assert said in light.finish(commands[0], code)
    light.finish(commands[1])


# A full disk


def fill(folder):
    """Its blocks, its inodes, and the rest of the journal's last block."""
    for path in (folder.parent.parent / "filler", folder / "events.jsonl"):
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            while file.write(b"\n" * 512):
                pass
    with suppress(OSError):
        for number in range(1000):
            (folder.parent.parent / f"filler-{number}").touch()


@pytest.mark.parametrize("how", [["down"], ["down", "--now"], signal.SIGINT])
def test_a_run_on_a_full_disk_stops_and_says_so(mount, light, how):
    mount(light.home, "-t", "tmpfs", "-o", "size=1m,nr_inodes=200", "none")
    watcher = watch(light)
    fill(folder := light.folder())
    if how == signal.SIGINT:
        watcher.send_signal(how)
    else:
        assert "job-1 stopped" in light.run(*how)
    light.finish(watcher, 130)
    light.assert_no_processes()
    assert (light.status()["state"], light.status()["workers"][0]["state"]) == ("stopped", "stopped")
    if how != signal.SIGINT:
        return
    for command in (["restart"], ["up", "job.py"]):
        assert "No space left" in light.run(*command, code=2)
    assert os.listdir(folder.parent) == ["job-1"]
    for path in light.home.glob("filler*"):
        path.unlink()
    light.write("go", "")
    light.run("restart")
    assert (light.status()["state"], light.status()["attempt"]) == ("succeeded", 1)


def test_events_that_wait_for_room_are_seen_at_once_and_counted_once(mount, tmp_path):
    mount(tmp_path / "disk", "-t", "tmpfs", "-o", "size=256k", "none")
    paths = RunPaths(tmp_path / "disk/runs/job")
    paths.create()
    writer, reader = journal.JournalWriter(paths), journal.JournalReader(paths)
    (filler := tmp_path / "disk/filler").touch()
    for attempt in range(200):
        if attempt % 100 == 1:
            with suppress(OSError):
                filler.write_bytes(bytes(2**20))
        if attempt == 100:
            assert reader.unwritten
            filler.unlink()
        writer.write("attempt", attempt=attempt, restart=True, hosts=["a"])
        reader.read()
        assert (reader.summary.attempt, reader.summary.restarts) == (attempt, attempt + 1)
    writer.close()
    filler.unlink()
    journal.JournalWriter(paths).close()
    for one in (reader, journal.JournalReader(paths, cached=False)):
        one.read()
        assert (one.unwritten, one.summary.restarts) == (None, 200)


# Deleted, damaged and read-only


def test_a_run_whose_folder_is_deleted_ends_and_stays_gone(light):
    source = """
        import os, time
        while True:
            if os.path.exists("deleted"):
                os.makedirs(os.environ["TFLAUNCH_RUN_DIR"] + "/results", exist_ok=True)
            time.sleep(0.01)
    """
    watcher = light.start("up", "-n", 2, "--raw", light.write("job.py", source))
    light.wait_for("state", lambda event: event["state"] == "running")
    assert "started with" in watcher.stdout.readline()
    folder, supervisor = light.folder(), light.status()["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    shutil.rmtree(folder)
    light.write("deleted", "")
    until(folder.exists)
    os.kill(supervisor, signal.SIGCONT)
    assert "was deleted" in light.finish(watcher, 1)
    light.assert_no_processes(timeout=60)
    assert os.listdir(folder.parent) == []


def test_a_live_run_mends_its_emptied_journal_and_stops_without_its_settings(light):
    start(light, "-n", 2)
    paths = RunPaths(light.folder())
    for path in (paths.journal, paths.config, paths.env):
        path.write_text("")
    status = light.status()
    assert (status["name"], status["state"], len(status["workers"])) == ("job-1", "running", 2)
    for command in (["scale", "job-1", "-n", 1], ["clean"]):
        assert f"{paths.config} is empty or damaged" in light.run(*command, code=2)
    assert "job-1 stopped" in light.run("down")


def test_damage_is_named_and_costs_no_other_run(light):
    script = light.write("job.py", "print('hello')")
    for name in ("whole", "hurt"):
        light.run("up", "--name", name, script)
    paths = RunPaths(light.home / "runs/hurt")
    paths.journal.write_text("")
    for command in ("status", "wait", "attach", "down", "report"):
        assert f"{paths.journal} is missing, empty or damaged" in light.run(command, code=2)
    listed = light.run("ls")
    assert "whole" in listed and "state of hurt is not known" in listed and light.run("logs").endswith("hello\n")
    light.run("restart")
    assert [light.status()[key] for key in ("name", "state", "attempt")] == ["hurt", "succeeded", 1]
    light.run("report")
    save(paths.checkpoints, 3)
    for path in (paths.env, paths.config):
        path.write_text("[]")
        assert f"{path} is empty or damaged" in light.run("restart", "--fresh", code=2)
    assert steps(paths.checkpoints) == [3] and light.status()["state"] == "succeeded"


@pytest.mark.parametrize(
    "junk", [None, b"", b"\0" * 99, b"\xff\n", b"[1]\n", b"null\n", b'{"a": 1}\n', b"[" * 10**5 + b"\n"], ids=range(8)
)
def test_any_junk_in_a_runs_files_is_damage(tmp_path, junk):
    paths = RunPaths(tmp_path)
    paths.create()
    for path, read in ((paths.config, stored.config), (paths.env, stored.env), (paths.journal, following.summarize)):
        if junk is not None:
            path.write_bytes(junk)
        with pytest.raises(Damaged, match=path.name):
            read(paths)


@pytest.mark.parametrize("change", [{"workers": "two"}, {"hosts": []}, {"args": [1]}, {"training": {"seed": None}}])
def test_a_setting_of_the_wrong_kind_is_damage(tmp_path, change):
    paths = RunPaths(tmp_path)
    paths.create()
    config = RunConfig("a.py", ["\udcff"], "/", [HostConfig("localhost", "python")], hang_timeout=3, ports=(1, 2))
    paths.config.write_bytes(config.to_json())
    assert stored.config(paths).args == ["\udcff"]
    paths.config.write_text(json.dumps(json.loads(config.to_json()) | change))
    with pytest.raises(Damaged):
        stored.config(paths)


def test_a_read_only_run_can_be_read(mount, light):
    light.run("up", light.write("job.py", "print('hello')"))
    mount(light.home, "--bind", "-o", "ro", light.home)
    for command in ("status", "ls", "wait", "attach", "down"):
        assert "succeeded" in light.run(command)
    assert "hello" in light.run("logs") and "succeeded" in light.run("report", "-o", "-")
    assert "Read-only file system" in light.run("restart", "--fresh", code=1)


def test_a_deleted_run_ends_on_its_remote_hosts(light, hosts):
    spec = hosts.spec("h1", env={"TFLAUNCH_COLD_START": "1"}, checkpoint={"dir": "saved"})
    light.write("cluster.yaml", json.dumps(spec))
    start(light)
    shutil.rmtree(light.folder())
    until(lambda: not hosts.strays("h1"), 60)
    light.assert_no_processes(timeout=60)
    assert not list(light.home.glob("runs/*"))
