"""What `ls` and the report say of a run's command, files, epochs, steps and notes."""

import json

import pytest

from command_line import call
from reports import Journal, report
from tflaunch.config.run import HostConfig, RunConfig
from tflaunch.worker.core.progress import Progress

SECRET = "s3cr3t'token"


def configure(lab, run, *args):
    run.paths.config.write_bytes(RunConfig("train.py", [*args], str(lab.project), [HostConfig("a", "b")]).to_json())
    run.paths.env.write_text(json.dumps({"TOKEN": SECRET, "SHORT": "3"}))


def test_the_current_command_is_shown_without_secrets(lab):
    run = Journal(lab, script="-m pkg.train")
    run.attempt()
    run.epoch(1, 10, accuracy=0.5, loss=0.25)
    run.end()
    configure(lab, run, "--epochs", "3", f"--key={SECRET}", "a <b>", "")
    command = "-m pkg.train --epochs 3 --key=*** 'a <b>' ''"
    assert call(lab, "ls").splitlines()[2] == f"  {command}    loss=0.2500  accuracy=0.5000"
    assert command in call(lab, "status") and report(lab).texts(".//p[@class='command']") == [command]
    configure(lab, run, SECRET)
    (listed,) = json.loads(call(lab, "ls", "--json"))
    assert (listed["script"], listed["args"], listed["metrics"]["loss"]) == ("-m pkg.train", ["***"], 0.25)
    run.paths.env.unlink()
    assert json.loads(call(lab, "ls", "--json"))[0]["args"] is None and "s3cr3t" not in report(lab).source


def test_ls_fits_80_columns(lab):
    run = Journal(lab, "a-long-name-for-a-sweep.12")
    run.attempt()
    run.progress(123_456, total_steps=1_000_000)
    run.epoch(1, 123_456, **{f"metric_{number}": 1.0 for number in range(20)}, val_loss=None, loss=2.0)
    run.end(after=4000)
    configure(lab, run, *["--数据", "x\x1b[2J\ny"] * 20, "--lr", "0.01")
    header, row, command, metrics = lines = call(lab, "ls").splitlines()
    assert max(len(line) + line.count("数") + line.count("据") for line in lines) <= 80 and "\x1b" not in command
    assert header.split() == ["name", "state", "step", "started"] and "123,456/1,000,000" in row
    assert command.startswith("  train.py") and command.endswith("--lr 0.01") and "…" in command
    assert metrics.startswith("  val_loss=not finite  loss=2.0000  metric_0=") and metrics.endswith("…")


def test_the_files_that_the_script_wrote(lab):
    run = Journal(lab)
    configure(lab, run)
    for name in ("model.keras", "board/train/events", "log.txt", "unrelated.txt", "earlier.txt"):
        lab.write(name, "12345")
    for path in (lab.project / "model.keras", lab.project / "board", run.paths.outputs, "h1:/data/a.keras"):
        run.add("file", path=str(path))
    notes = [[0, "wrote", str(lab.project / "earlier.txt"), 1, True], [1, "fresh"]]
    notes += [[1, "wrote", str(lab.project / name), 1, True] for name in ("log.txt", "board/train/events", "gone")]
    (run.paths.internal / "changes.jsonl").write_text("\n".join(map(json.dumps, notes)))
    for name in ("outputs/plots/a.png", "own.json", "logs/supervisor.log", "checkpoints/step/blob"):
        lab.write(run.paths.root / name, "")
    run.end()
    assert [[name.removeprefix(f"{lab.home.parent}/"), size] for name, size in report(lab).table("files")] == [
        ["project/model.keras", "5 B"],
        ["project/board", "a folder"],
        ["h1:/data/a.keras", "not here"],
        ["project/log.txt", "5 B"],
        ["home/runs/run/own.json", "0 B"],
        ["home/runs/run/outputs/plots/a.png", "0 B"],
    ]


@pytest.mark.parametrize(
    ("epochs", "best"),
    [
        ([(0, 1, 3, 5), (0, 2, 2, 4), (0, 3, 1, None), (0, 4, 0, 4)], ["2, with a val_loss of 4.0000"]),
        ([(0, 1, 3, None), (0, 2, 1, None), (0, 3, 0, None), (0, 2, 2, None)], ["2, with a loss of 2.0000"]),
        ([(0, n, abs(n - 777), None) for n in range(1, 2000)], ["777, with a loss of 0.0000"]),
        ([(n, 1, abs(n - 2), None) for n in range(5)], ["3, with a loss of 0.0000"]),
        (
            [(0, 1, 1, None), (0, 2, 2, None), (-1, 1, 0, 0), (1, 1, 9, 8), (1, 2, 9, 7)],
            ["1 of call 1 of fit, with a loss of 1.0000", "2 of call 2 of fit, with a val_loss of 7.0000"],
        ),
        ([(0, 1, None, None)], []),
    ],
    ids=["validation", "repeated", "long", "loop", "calls", "nan"],
)
def test_the_best_epoch(lab, epochs, best):
    run = Journal(lab)
    run.attempt()
    for step, (fit, epoch, loss, val_loss) in enumerate(epochs):
        run.epoch(epoch, step + 1, fit, loss=loss, val_loss=val_loss)
    run.end()
    assert report(lab).texts(".//p[@class='best']") == [f"Best epoch: {one}." for one in best]


def test_attempts_without_steps_and_passing_messages(lab):
    run = Journal(lab)
    run.attempt()
    run.fail()
    run.attempt()
    run.add("first_step", attempt=1, parts={})
    run.add("checkpoint", attempt=1, step=10)
    run.fail()
    run.attempt()
    run.add("resumed", step=10)
    run.progress(10)
    run.add("notice", message="h1: sending 3 files", level="info")
    run.add("notice", message="the learning rate is new", level="info", rank=0, attempt=2)
    run.add("notice", message="cannot reach h2")
    run.end("stopped")
    page = report(lab)
    assert [row[4] for row in page.table("attempts")] == ["none", "0 to 10", "none"]
    assert page.texts(".//section[h2='Notes']//li") == ["the learning rate is new", "cannot reach h2"]


def test_the_step_time_leaves_out_all_preparing(monkeypatch):
    now, progress = 1.0, Progress()
    monkeypatch.setattr("tflaunch.worker.core.clock.time", type("Time", (), {"monotonic": lambda: now}))
    for _ in range(2):  # a step that traces, and one that traces again
        with progress.doing("prepare"):
            now += 50
        progress.stepped()
    assert progress.report()["step_time"] is None
    now += 1
    progress.stepped(rows=8)
    with progress.doing("prepare"):  # the next epoch's input
        now += 50
    now += 1
    progress.stepped(rows=8)
    with progress.spending("trace"):
        now += 50
    progress.stepped()
    now += 1
    progress.stepped()
    assert progress.report()["step_time"] == 1
