"""`sweep --parallel` and `--best`, on scripts without TensorFlow."""

import json
import os
import signal

import pytest

from command_line import call
from lab import need, until

GATED = """
    import json, os, sys, time
    part, gates = os.environ["PART"], sys.argv[1]
    with open(f"{gates}/began", "a") as file:
        print(json.dumps([part, sorted(os.sched_getaffinity(0)), os.environ["TFLAUNCH_WORLD_SIZE"]]), file=file)
    with open("progress.txt", "a") as file:
        file.write(part)
    while not os.path.exists(f"{gates}/go-{part}"):
        time.sleep(0.02)
    print("score=" + {"a": "3", "b": "1", "c": "nan", "d": "2"}[part])
"""


def began(gates):
    path = gates / "began"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def stored(lab):
    return json.loads(next(lab.home.glob("sweeps/*/results.json")).read_text())


def test_a_free_seat_takes_the_next_point_and_the_same_command_continues(light, tmp_path):
    need(len(os.sched_getaffinity(0)) >= 2, "two cores")
    script = light.write("gated.py", GATED)
    command = ["sweep", "--parallel", 2, "--best", "score:min", "--env-grid", "PART=a,b,c,d", script, tmp_path]
    first = light.start(*command)
    until(lambda: len(began(tmp_path)) == 2)
    (_, of_a, size), (_, of_b, _) = sorted(began(tmp_path))
    assert size == "1" and not set(of_a) & set(of_b)
    (tmp_path / "go-b").touch()
    until(lambda: len(began(tmp_path)) == 3)
    assert began(tmp_path)[2][:2] == ["c", of_b]
    first.send_signal(signal.SIGINT)
    light.finish(first, 130)
    assert [point["state"] for point in stored(light)["points"]] == ["stopped", "succeeded", "stopped", "pending"]
    light.assert_no_processes()

    second = light.start(*command)
    until(lambda: len(began(tmp_path)) == 5)
    second.kill()
    light.finish(second, -signal.SIGKILL)
    third = light.start(*command)
    until(lambda: "waiting for gated-sweep-1.3" in third.stdout.readline())
    (tmp_path / "go-a").touch()
    until(lambda: len(began(tmp_path)) == 6)
    seats = {part: cpus for part, cpus, _ in began(tmp_path)}
    assert seats["d"] == seats["a"] != seats["c"]
    (tmp_path / "go-c").touch()
    (tmp_path / "go-d").touch()
    output = light.finish(third)

    result, outputs = stored(light), light.home / "runs/gated-sweep-1.2/outputs"
    assert [result[key] for key in ("best", "best_by", "best_dir", "parallel")] == [
        "gated-sweep-1.2",
        "score:min",
        str(outputs),
        2,
    ]
    assert "PART=b (gated-sweep-1.2), with the lowest score, 1.0000" in output and str(outputs) in output
    assert "shared: up to 2 points ran at a time" in output
    assert [path.read_text() for path in sorted(light.home.glob("runs/*/outputs/*"))] == ["aa", "b", "cc", "d"]
    assert os.listdir(light.project) == [script]

    command[4] = "score:max"
    assert "(gated-sweep-1.1), with the highest score" in light.run(*command) and len(began(tmp_path)) == 6
    page = call(light, "report", "gated-sweep-1", "-o", "-")
    assert "score against PART" in page and page.count('<circle class="best"') == 1 and str(outputs.parents[1]) in page
    command[4] = "scor:max"
    assert "no point has reported scor. They have score" in light.run(*command, code=2)


def test_points_that_write_the_same_paths_keep_their_own_files(light, tmp_path):
    source = """
        import os, pathlib, shutil, sqlite3, subprocess, zipfile
        part = os.environ["PART"]
        assert sum(len(files) for _, _, files in os.walk("data")) == 1100 and open("../shared/given.txt").read() == "given"
        subprocess.run(f"echo {part} > small.txt", shell=True, check=True)
        with open("large.bin", "r+b") as file:
            file.write(part.encode())
        pathlib.Path(__file__).resolve().with_name("beside.txt").write_text(part)
        with open("../shared/given.txt", "a") as file:
            file.write(part)
        with open("linked/out.txt", "w") as file:
            file.write(part)
        with zipfile.ZipFile("archive.zip", "w") as archive:
            archive.writestr("data/z/999", part)
        zipfile.ZipFile("archive.zip").extractall()
        shutil.rmtree("data/a")
        os.rename("data/z/998", "moved")
    """
    for name in (*(f"data/a/{n}" for n in range(100)), *(f"data/z/{n}" for n in range(1000)), "small.txt"):
        light.write(name, "old")
    light.write("../shared/given.txt", "given")
    light.write("../elsewhere/out.txt", "old")
    (light.project / "linked").symlink_to(tmp_path / "elsewhere")
    (light.project / "large.bin").write_bytes(bytes(2**25))
    script = light.project / light.write("writes.py", source)

    def given():
        folders = light.project, tmp_path / "shared", tmp_path / "elsewhere"
        return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}

    before = given()
    light.run("sweep", "--parallel", "auto", "-n", "1,2", "--env-grid", "PART=a,b", script)
    assert given() == before
    for number, part in enumerate("abab", start=1):
        run = light.home / f"runs/writes-sweep-1.{number}"
        files = {str(path.relative_to(run / "outputs")) for path in run.glob("outputs/**/*") if path.is_file()}
        texts = {"small.txt", "beside.txt", "linked/out.txt", "data/z/999"}
        assert files == {*texts, "large.bin", "archive.zip", "moved"}
        assert {(run / "outputs" / name).read_text().strip() for name in texts} == {part}
        assert (run / "outputs/large.bin").read_bytes() == part.encode() + bytes(2**25 - 1)
        assert (run / "outputs/moved").read_text() == "old"
        assert next(run.glob("workspace/**/given.txt")).read_text() == f"given{part}"
        assert [path.name for path in run.rglob("*") if path.is_symlink()] == ["project"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--parallel", "0"], '--parallel: "0" is not auto or a number'),
        (["--parallel", "many"], '--parallel: "many" is not auto or a number'),
        (["--best", "val_loss"], "Write it like val_loss:min"),
        (["--best", ":max"], "Write it like val_loss:min"),
    ],
)
def test_bad_values_are_refused(light, options, said):
    assert said in call(light, "sweep", *options, "--env-grid", "A=1,2", light.write("empty.py", ""), code=2)
    assert not light.home.exists()
