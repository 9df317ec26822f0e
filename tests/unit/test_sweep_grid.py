"""A sweep's grid, its dry run and its files. No point is started."""

import csv
import io
import json

import pytest

from command_line import call
from tflaunch.agent import machine
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.sweep import exports, grid
from tflaunch.sweep.record import Sweep
from tflaunch.sweep.results import Results, Row


def test_a_dry_run_lists_the_points_and_flags_those_that_want_too_many_cores(light):
    cores = machine.inspect({}).cores
    options = ["-n", "1,2", "--cores", cores, "--arg-grid", "size=32", "--env", "TOKEN=secret"]
    title, _, first, second = call(light, "sweep", "--dry-run", *options, light.write("a.py", ""), "-v").splitlines()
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
    (line,) = call(light, "sweep", *options, light.write("a.py", ""), code=2).splitlines()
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
