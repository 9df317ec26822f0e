"""`fetch`, `stacks` and `rm` with workers on real sshd hosts."""

import json
import os

import pytest

from lab import until
from tflaunch.store.removal import files_in

# The test leaves `stage-N` in a folder that all hosts have, and each worker then goes on to that stage.
STAGES = """
    import os, shutil, sys, time
    from pathlib import Path

    def stage(number):
        print("at stage", number, flush=True)
        while not Path(sys.argv[1], f"stage-{number}").exists():
            time.sleep(0.02)

    run = Path(os.environ["TFLAUNCH_RUN_DIR"])
    os.mkdir("epochs")
    for name in ("epochs/1", "same", "changes", "swap", "edited", run / "notes"):
        Path(name).write_text("first")
    Path("large").write_bytes(bytes(range(256)) * 4096)
    log, model = open("log.csv", "w", buffering=1), open("model.bin", "wb", buffering=0)
    log.write("row 1\\n"), model.write(b"\\0half")
    stage(1)
    log.write("row 2\\n"), model.write(b"\\0rest"), model.close()
    shutil.rmtree("epochs"), os.remove("swap"), os.mkdir("swap"), os.remove("edited")
    for name in ("changes", "swap/inner", "late"):
        Path(name).write_text("second")
    stage(2)
    os.remove("late")
    Path("changes").write_text("third")
"""


def begin(lab, hosts, *command):
    (common := lab.home.parent / "common").mkdir()
    lab.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2")))
    lab.write("data.txt", "the project's")
    watcher = lab.start(*command, lab.write("job.py", STAGES), common)
    reach(lab, 1)
    return watcher, common


def reach(lab, stage):
    until(lambda: (log := lab.folder() / "logs/attempt-0/rank-0.log").exists() and f"stage {stage}" in log.read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes()[:12] for path in files_in(folder)}


def test_fetches_mirror_the_chief_and_the_end_is_as_without_them(light, hosts):
    watcher, common = begin(light, hosts, "up", "--name", "job")
    outputs, output = light.folder() / "outputs", light.run("fetch")
    assert "fetched 8 files (1 MiB) from h1" in output and f"{outputs}/same" in output
    assert output.endswith(f"writing them:\n  {outputs}/model.bin\n") and not (outputs / "model.bin").exists()
    assert (outputs / "large").read_bytes() == bytes(range(256)) * 4096
    assert (light.folder() / "notes").read_text() == "first" and (outputs / "log.csv").read_text() == "row 1\n"
    (outputs / "same").unlink()
    assert "fetched 1 file " in light.run("fetch") and "nothing new" in light.run("fetch")
    assert until(lambda: light.run("stacks").count(">   stage(1)") == 2)
    (outputs / "edited").write_text("by the user")
    (common / "stage-1").touch()
    reach(light, 2)
    assert "the script has deleted" in light.run("fetch") and (outputs / "late").exists()
    (common / "stage-2").touch()
    light.finish(watcher)
    wanted = {"same": b"first", "changes": b"third", "swap/inner": b"second", "edited": b"by the user"}
    wanted |= {"log.csv": b"row 1\nrow 2\n", "model.bin": b"\0half\0rest", "large": bytes(range(12))}
    assert contents(outputs) == wanted and not (outputs / "epochs").exists()
    assert "its files came here then" in light.run("fetch")

    output = light.run("rm", "job")
    assert "h1: freed" in output and "h2: kept your files" in output and contents(outputs) == wanted
    left = [path.name for path in files_in(hosts.disk("h2")) if "/runs/job-" in str(path)]
    assert left == ["notes"]
    light.run("clean")
    assert not [path for path in files_in(hosts.disk("h2")) if "/runs/job-" in str(path)]


@pytest.mark.thorough
def test_a_host_that_is_cut_off_is_not_waited_for(light, hosts):
    begin(light, hosts, "up", "--name", "job")
    until(lambda: light.run("stacks").count(">   stage(1)") == 2)
    hosts.connect("h1", False)
    fetching, first = light.start("fetch"), light.run("stacks").split("--- rank ")[1:]
    assert "its host does not answer" in first[0] and "stage(1)" in first[1]
    assert "h1" in light.finish(fetching, 1)
    light.wait_for("failure")
    assert "h1 is not connected" in light.run("stacks", code=1)
    light.run("down", "--now")
    assert "not all its files" in light.run("fetch", code=1)
    assert "h1 still has its copy" in light.run("rm", "job") and not os.listdir(light.home / "runs")


@pytest.mark.thorough
def test_down_now_brings_the_stacks_back_in_the_logs(light, hosts):
    begin(light, hosts, "up")
    until(lambda: light.run("stacks").count(">   stage(1)") == 2)
    light.run("down", "--now")
    assert [">   stage(1)" in path.read_text() for path in light.folder().glob("logs/attempt-0/*")] == [True, True]
    assert "its files came here then" in light.run("fetch")


@pytest.mark.thorough
def test_a_point_with_a_folder_of_its_own_gives_none_of_the_projects_files(light, hosts):
    watcher, common = begin(light, hosts, "sweep", "--name", "grid", "--parallel", 2, "--env-grid", "X=1")
    light.run("fetch", "grid.1")
    assert contents(light.folder() / "outputs").keys() == {
        "epochs/1",
        "same",
        "changes",
        "swap",
        "edited",
        "large",
        "log.csv",
    }
    assert not (light.folder() / "workspace").exists()
    for stage in (1, 2):
        (common / f"stage-{stage}").touch()
    light.finish(watcher)
    assert contents(light.folder() / "outputs").keys() == {
        "same",
        "changes",
        "swap/inner",
        "large",
        "log.csv",
        "model.bin",
    }
