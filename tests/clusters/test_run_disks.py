"""A run's folder on a disk that is full or read-only, and one that is deleted under remote hosts."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from command_line import call
from lab import need, until
from run_folders import WAITS, start
from tflaunch.store import journal
from tflaunch.store.paths import RunPaths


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


def watch(lab):
    watcher = lab.start("up", lab.write("job.py", WAITS))
    assert "started with" in watcher.stdout.readline()
    lab.wait_for("state", lambda event: event["state"] == "running")
    return watcher


def fill(folder):
    """Its blocks, its inodes, and the rest of the journal's last block."""
    for path in (folder.parent.parent / "filler", folder / "events.jsonl"):
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            while file.write(b"\n" * 512):
                pass
    with suppress(OSError):
        for number in range(1000):
            (folder.parent.parent / f"filler-{number}").touch()


@pytest.mark.parametrize("how", [["down"], pytest.param(["down", "--now"], marks=pytest.mark.thorough), signal.SIGINT])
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
        writer.append({"type": "attempt", "attempt": attempt, "restart": True, "hosts": ["a"]})
        reader.read()
        assert (reader.summary.attempt, reader.summary.restarts) == (attempt, attempt + 1)
    writer.close()
    filler.unlink()
    journal.JournalWriter(paths).close()
    for one in (reader, journal.JournalReader(paths, cached=False)):
        one.read()
        assert (one.unwritten, one.summary.restarts) == (None, 200)


def test_a_read_only_run_can_be_read(mount, light):
    light.run("up", light.write("job.py", "print('hello')"))
    mount(light.home, "--bind", "-o", "ro", light.home)
    for command in ("status", "ls", "wait", "attach", "down"):
        assert "succeeded" in call(light, command)
    assert "hello" in call(light, "logs") and "succeeded" in call(light, "report", "-o", "-")
    assert "Read-only file system" in light.run("restart", "--fresh", code=1)


def test_a_deleted_run_ends_on_its_remote_hosts(light, hosts):
    spec = hosts.spec("h1", env={"TFLAUNCH_COLD_START": "1"}, checkpoint={"dir": "saved"})
    light.write("cluster.yaml", json.dumps(spec))
    start(light)
    shutil.rmtree(light.folder())
    until(lambda: not hosts.strays("h1"), 60)
    light.assert_no_processes(timeout=60)
    assert not list(light.home.glob("runs/*"))
