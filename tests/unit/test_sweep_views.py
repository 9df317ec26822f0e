"""A sweep's winner, its live table, and its charts of a metric against the settings."""

import re

from tflaunch.store.summary import Summary
from tflaunch.sweep import grid
from tflaunch.sweep.record import Sweep
from tflaunch.sweep.results import Results, Row
from tflaunch.ui.report import settings
from tflaunch.ui.report.markup import tag
from tflaunch.ui.sweep_progress import live_lines


def outcome(*axes, scores=(), best=("loss", "min")):
    sweep = Sweep("s", 0, "/", "a.py", [], grid.parse([], [], [], axes), 0, {}, {}, [], 2, [], best=best)
    rows = [Row(point, f"s.{point.number}") for point in sweep.points]
    for row, score in zip(rows, scores, strict=False):
        row.state, row.metrics, row.seconds = "succeeded", {"loss": score}, 1.0
    return Results(sweep, rows)


def test_only_a_point_that_succeeded_with_a_finite_value_can_win():
    results = outcome("a=1,2,3,4,5", scores=[None, 2.0, 0.0, 0.0, -1.0])
    results.rows[4].state = "failed"
    assert results.winner().run == "s.3"
    assert outcome("a=1,2", scores=[None, None]).winner() is None
    assert outcome("a=1,2", scores=[-2.0, -1.0], best=("loss", "max")).winner().run == "s.2"


def test_the_live_table_has_all_points_or_else_those_that_run():
    results = outcome("a=" + ",".join(map(str, range(200))), scores=range(150))
    live = {number: Summary(state="running", step=7, total_steps=9) for number in (3, 151)}
    for number, summary in live.items():
        results.rows[number - 1].follow(summary)
    lines = [line.plain for line in live_lines(results, live, 70, 12, 0.0)]
    assert lines[0] == "s: 49 pending, 2 running, 149 succeeded. Best so far: s.1" and len(lines) < 12
    assert [line.split()[0] for line in lines if "7/9" in line] == ["s.3", "s.151"]
    assert len(live_lines(results, live, 70, 300, 0.0)) == 202
    assert all(line.cell_len <= 20 for line in live_lines(results, live, 20, 12, 0.0))


def test_each_varied_setting_has_a_chart_with_numbers_in_order():
    results = outcome("rate=0.1,1e-3", "kind=<b>,z", "same=1", scores=[4.0, 3.0, 2.0, None])
    page = tag("div", settings.effects(results)).source
    assert re.findall("<figcaption>(.*?)<", page) == ["loss against rate", "loss against kind"]
    assert page.index(">1e-3<") < page.index(">0.1<") and "<b>" not in page and page.count("<circle") == 6
    assert re.findall('<circle class="best".*?<title>(.*?) ', page) == ["s.3", "s.3"]
    assert settings.effects(outcome("a=1,2")) is None
