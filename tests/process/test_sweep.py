"""`tflaunch sweep`. Only the last test starts TensorFlow."""

import csv
import io
import json
import signal

import pytest

from lab import until
from tflaunch.agent import machine
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.sweep import exports, grid, record
from tflaunch.sweep.record import Sweep
from tflaunch.sweep.results import Results, Row

SECRET = "hunter2-is-secret"
SHOW = """
    import json, os, sys
    import helper
    keys = ["TFLAUNCH_WORLD_SIZE", "TF_NUM_INTRAOP_THREADS", "MODE", "TOKEN"]
    if os.environ["TFLAUNCH_RANK"] == "0":
        with open("seen", "a") as file:
            print(json.dumps([*map(os.environ.get, keys), *sys.argv[1:]]), file=file)
    print(f"test_score=-{len(os.environ.get('MODE', ''))}.5")
"""
GATED = """
    import os, time
    part = os.environ["PART"]
    with open("began", "a") as file:
        file.write(part)
    while not os.path.exists(f"go-{part}"):
        time.sleep(0.02)
"""


def lines(lab, name="seen"):
    return [json.loads(line) for line in (lab.project / name).read_text().splitlines()]


def began(lab):
    return (lab.project / "began").read_text() if (lab.project / "began").exists() else ""


def stored(lab, name):
    return json.loads((lab.home / "sweeps" / name / "results.json").read_text())


def test_each_point_is_a_run_with_its_own_settings(light):
    light.write("helper.py", "")
    options = ["-n", "1,2", "--cores", "1", "--env-grid", r"MODE=a\,b,=1+1", "--arg-grid", "lr=-1e-3", "-o", "out"]
    command = ["sweep", *options, "--env", f"TOKEN={SECRET}", light.write("show.py", SHOW), "--json", "x y"]
    output = light.run(*command)
    rest = [SECRET, "--json", "x y", "--lr=-1e-3"]
    assert lines(light) == [[workers, "1", mode, *rest] for workers in "12" for mode in ("a,b", "=1+1")]
    listed = json.loads(light.run("ls", "--json"))
    assert [run["name"] for run in listed] == [f"show-sweep-1.{number}" for number in (1, 2, 3, 4)]

    result = json.loads((light.project / "out/show-sweep-1.json").read_text())
    times = [run["elapsed"] for run in listed]
    assert {run["seed"] for run in listed} == {result["seed"]}
    assert [point["seconds"] for point in result["points"]] == pytest.approx(times, abs=1e-3)
    assert [point["speedup"] for point in result["points"]] == pytest.approx([times[0] / t for t in times], rel=1e-3)
    assert result["compared_by"] == "seconds" and result["baseline"] == "show-sweep-1.1"
    assert next(point for point in result["points"] if point["run"] == result["fastest"])["seconds"] == pytest.approx(
        min(times), abs=1e-3
    )
    assert f"({result['fastest']})" in output and "against workers=1 cores=1 MODE=a,b lr=-1e-3" in output
    with open(light.project / "out/show-sweep-1.csv", newline="") as file:
        rows = [
            [row[key] for key in ("workers", "env.MODE", "arg.lr", "metric.test_score")] for row in csv.DictReader(file)
        ]
    assert rows[2:] == [["2", "a,b", "-1e-3", "-3.5"], ["2", "'=1+1", "-1e-3", "-4.5"]]

    again = light.start(command[0], "--json", *command[1:], stderr=None)
    assert json.loads(light.finish(again)) == result and len(lines(light)) == 4
    files = [path for path in (*light.home.rglob("*"), *light.project.glob("out/*")) if path.is_file()]
    assert {path.name for path in files if SECRET.encode() in path.read_bytes()} == {"env.json"}
    assert SECRET not in output
    light.assert_no_processes()


def test_old_results_are_never_mixed_with_new_ones(light, monkeypatch):
    light.write("helper.py", "")
    script, same = light.write("show.py", SHOW), ["-n", "1", "--env", "TOKEN=first-secret"]
    light.run("sweep", "--name", "mine", *same, script)
    other = ["-n", "1,2", "--no-guard", "--env", "TOKEN=other-secret", script, "--more"]
    output = light.run("sweep", "--name", "mine", *other, code=2)
    assert "began: the script's arguments, the grid, the setting guard, the variable TOKEN." in output
    assert "secret" not in output
    assert "show-sweep-1.1" in light.run("sweep", "--dry-run", "--new", *same, script)

    light.write("helper.py", "EDITED = True")
    assert "began: helper.py." in light.run("sweep", "--name", "mine", *same, script, code=2)
    assert "differs from mine in: helper.py" in light.run("sweep", *same, script)
    assert stored(light, "show-sweep-1")["state"] == "succeeded" and len(lines(light)) == 2

    state = light.home / "sweeps/mine/sweep.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format": 2}))
    monkeypatch.setenv("TFLAUNCH_HOME", str(light.home))
    with pytest.raises(UsageError, match="newer tflaunch"):
        record.load("mine")
    state.write_text("[")
    with pytest.raises(UsageError, match="is empty or damaged"):
        record.load("mine")


def test_an_edit_during_a_sweep_ends_it_before_the_next_point(light):
    script = light.write("edits.py", "open(__file__, 'a').write('# edited\\n')\n")
    assert "edits.py changed during the sweep" in light.run("sweep", "--env-grid", "A=1,2", script, code=2)
    assert [point["state"] for point in stored(light, "edits-sweep-1")["points"]] == ["succeeded", "pending"]


def test_a_failed_point_shows_its_cause_and_the_rest_go_on(light):
    source = """
        import os
        if os.environ["PART"] == "bad" and not os.path.exists("mended"):
            raise ValueError("=no data for " + os.environ["TOKEN"])
        if os.environ["PART"] == "shaky" and os.environ["TFLAUNCH_ATTEMPT"] == "0":
            os.kill(os.getpid(), 9)
    """
    options = ["--env-grid", "PART=bad,shaky", "--env", f"TOKEN={SECRET}", "--max-restarts", 1]
    command = ["sweep", *options, light.write("fails.py", source)]
    output = light.run(*command, code=1)
    result = stored(light, "fails-sweep-1")
    bad, shaky = result["points"]
    assert (bad["state"], bad["speedup"]) == ("failed", None) and "ValueError: =no data for ***" in bad["cause"]
    assert (shaky["state"], shaky["speedup"], shaky["warnings"]) == ("succeeded", 1, ["its time includes 1 restart"])
    assert result["fastest"] == "fails-sweep-1.2" and f"fails-sweep-1.1: {bad['cause']}" in output
    (light.project / "mended").touch()
    assert "resuming fails-sweep-1.1" in light.run(*command)


def test_a_sweep_continues_after_ctrl_c_and_after_a_kill(light):
    command = ["sweep", "--env-grid", "PART=a,b,c", light.write("gated.py", GATED)]
    (light.project / "go-a").touch()
    first = light.start(*command)
    until(lambda: began(light) == "ab")
    assert "gated-sweep-1 is already running" in light.run(*command, code=2)
    first.send_signal(signal.SIGINT)
    assert "type the same command again" in light.finish(first, 130)
    assert [point["state"] for point in stored(light, "gated-sweep-1")["points"]] == ["succeeded", "stopped", "pending"]
    light.assert_no_processes()

    second = light.start(*command)
    until(lambda: began(light) == "abb")
    second.kill()
    light.finish(second, -signal.SIGKILL)
    third = light.start(*command)
    assert "continuing the sweep gated-sweep-1" in third.stdout.readline()
    assert "waiting for gated-sweep-1.2" in third.stdout.readline()
    third.send_signal(signal.SIGHUP)
    (light.project / "go-b").touch()
    until(lambda: began(light) == "abbc")
    light.run("down")
    light.finish(third, 130)
    assert [point["state"] for point in stored(light, "gated-sweep-1")["points"]] == [
        "succeeded",
        "succeeded",
        "stopped",
    ]
    light.assert_no_processes()


def test_a_dry_run_lists_the_points_and_flags_those_that_want_too_many_cores(light):
    cores = machine.inspect({}).cores
    options = ["-n", "1,2", "--cores", cores, "--arg-grid", "size=32", "--env", f"TOKEN={SECRET}"]
    title, _, first, second = light.run("sweep", "--dry-run", *options, light.write("a.py", ""), "-v").splitlines()
    assert title == "a-sweep-1: 2 points. Nothing is started."
    assert first.split() == ["a-sweep-1.1", "1", str(cores), "32", "pending", "a.py", "-v", "--size", "32"]
    assert second.endswith(f"asks for {2 * cores} cores, and this machine has {cores}")
    assert not light.home.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-n", "1,two"], '--workers: "two" is not a whole number'),
        (["--env-grid", "TF_CONFIG=a,b"], "tflaunch sets TF_CONFIG"),
        (["-n", "1", "-o", "a.py/out"], "cannot make the folder"),
    ],
)
def test_bad_usage_is_one_line_and_starts_nothing(light, options, message):
    (line,) = light.run("sweep", *options, light.write("a.py", ""), code=2).splitlines()
    assert message in line and not light.home.exists()


def parse(workers=(), cores=(), env=(), args=()):
    return grid.parse(workers, cores, env, args)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "nothing to vary"),
        ({"workers": ["1,,2"]}, "has an empty value"),
        ({"workers": ["0"]}, "out of range"),
        ({"cores": ["1.5"]}, "not a whole number"),
        ({"cores": ["2", "02"]}, '"2" is listed twice'),
        ({"env": ["A"]}, "has no values"),
        ({"env": ["A="]}, "has an empty value"),
        ({"env": ["1A=b"]}, "does not start with a digit"),
        ({"args": ["=1"]}, "cannot name an argument"),
        ({"args": ["size=1", "--size=1"]}, "listed twice"),
        ({"args": [f"a{index}=1,2,3,4,5,6,7,8,9,10" for index in range(12)]}, "1,000,000,000,000 points"),
    ],
)
def test_a_bad_grid_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        parse(**given)


def test_what_is_varied_cannot_also_be_fixed():
    axes = parse(env=["A=1"], args=["size=1"])
    for env, args in [(["A=2"], []), (["A"], []), ([], ["--size", "2"]), ([], ["--size=2"])]:
        with pytest.raises(UsageError, match=r"[Rr]emove"):
            grid.refuse_fixed(axes, env, args)
    grid.refuse_fixed(axes, ["AB=2"], ["--size", "{size}"])


@pytest.mark.parametrize(
    ("axis", "given", "expected"),
    [
        ("size=1, 2", ["data"], [["data", "--size", "1"], ["data", "--size", "2"]]),
        ("-b=-1", ["--", "data"], [["-b", "-1", "--", "data"]]),
        (r"units=8\,8,a\\,c:\d", [], [["--units", "8,8"], ["--units", "a\\"], ["--units", "c:\\d"]]),
        ("lr=0.1", ["optimizer.lr={lr}", "{other}"], [["optimizer.lr=0.1", "{other}"]]),
    ],
)
def test_how_a_value_reaches_the_script(axis, given, expected):
    base = RunConfig("a.py", given, "/", [])
    assert [point.configure(base).args for point in grid.points(parse(args=[axis]))] == expected


def test_speed_up_and_cells_that_a_spreadsheet_would_run():
    values = ["=A1", "+A1", "-2+3", "@SUM(A1)", "-0.5", "+1e3"]
    sweep = Sweep("s", 0, "/", "a.py", [], parse(env=["V=" + ",".join(values)]), 0, {}, {}, [], 1, [])
    rows = [
        Row(point, f"s.{point.number}", "succeeded", 1, 10.0, 5.0, speed, metrics={"=m": -0.25, "loss": None})
        for point, speed in zip(sweep.points, [900.0, 100.0, 250.0, 50.0, 100.0, 100.0], strict=True)
    ]
    rows[0].state, rows[0].cause = "failed", '\t=1+1\r\n"second", line'
    table = list(csv.DictReader(io.StringIO(exports.as_csv(Results(sweep, rows)))))
    assert [row["env.V"] for row in table] == ["'=A1", "'+A1", "'-2+3", "'@SUM(A1)", "-0.5", "+1e3"]
    assert [row["speedup"] for row in table] == ["", "1.0", "2.5", "0.5", "1.0", "1.0"]
    assert [table[0][key] for key in ("metric.=m", "metric.loss", "cause")] == [
        "-0.25",
        "nan",
        '\' =1+1 "second", line',
    ]
    result = json.loads(exports.as_json(Results(sweep, rows)))
    assert [result[key] for key in ("compared_by", "baseline", "fastest")] == ["samples_per_second", "s.2", "s.3"]
    assert result["points"][0]["env"] == {"V": "=A1"}


@pytest.mark.slow
def test_a_keras_sweep_resumes_from_its_checkpoint_and_feeds_a_report(lab):
    script = lab.script(
        """
        class Pace(keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                time.sleep(0.05 * RANK)
                if RANK == 1 and ATTEMPT == 0 and int(self.model.optimizer.iterations) >= 7:
                    open("midway", "w").close()
                    time.sleep(0.5)

        history = net().fit(X, Y, batch_size=9, epochs=8, callbacks=[Pace()], verbose=0)
        print(f"final_loss={history.history['loss'][-1]}")
        """
    )
    command = ["sweep", "--name", "real", "-n", "2,1", script]
    first = lab.start(*command)
    until((lab.project / "midway").exists)
    first.send_signal(signal.SIGINT)
    lab.finish(first, 130)
    stopped = lab.status("real.1")
    assert 7 <= stopped["checkpoint_step"] == stopped["step"] < 40
    lab.run(*command)
    result = stored(lab, "real")
    two, one = result["points"]
    assert lab.status("real.1")["resumed_from"] == stopped["step"]
    assert two["metrics"]["loss"] == pytest.approx(one["metrics"]["loss"], rel=1e-4)
    assert one["metrics"]["final_loss"] == pytest.approx(one["metrics"]["loss"], rel=1e-6)
    assert result["compared_by"] == "samples_per_second" and result["fastest"] == "real.2"
    assert 0 < two["samples_per_second"] < 9 / 0.03
    assert one["speedup"] == pytest.approx(one["samples_per_second"] / two["samples_per_second"], rel=1e-4)

    lab.run("report", "real")
    page = (lab.project / "real-report.html").read_text()
    assert page.count("is a straggler") == 1 and "Rank 1 on localhost is a straggler" in page
    loss = page.partition("<figcaption>loss</figcaption>")[2].partition("</figure>")[0]
    assert loss.count("<circle") == 16 and f"{one['metrics']['loss']:.7g} at 8" in loss
