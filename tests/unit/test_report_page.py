"""`tflaunch report`, on journals that are written here."""

import re

import pytest

from command_line import call
from reports import Journal, Page, report, rows
from tflaunch.store.files import locked
from tflaunch.store.journal import JournalWriter
from tflaunch.ui.report.series import MAX_POINTS, Series
from tflaunch.wire.channel import encode


def test_a_recovery_shows_in_the_timeline_and_replayed_epochs_once(lab):
    run = Journal(lab)
    run.attempt()
    run.progress(1, after=4, metrics={"loss": 9.0})
    run.epoch(1, 10, loss=3.0, val_loss=3.5)
    run.add("checkpoint", step=10)
    run.progress(20, after=6, samples=600, training_time=5.0, metrics={"loss": 8.0})
    run.epoch(2, 20, loss=99.0, val_loss=99.0)
    run.fail(detail="Traceback: here")
    run.end("failed")
    run.writer = JournalWriter(run.paths)
    run.add("supervisor", after=3600, pid=2, fresh=False)
    run.attempt()
    run.add("resumed", step=10)
    run.progress(11, after=2, metrics={"loss": 7.0})
    run.epoch(2, 20, loss=2.0, val_loss=2.5)
    run.progress(30, after=6, samples=400, training_time=5.0, metrics={"loss": 6.0})
    run.epoch(3, 30, loss=1.0, val_loss=1.5)
    run.end(after=2)

    page = report(lab)
    assert page.values("loss") == {
        "loss": ["3 at 1", "2 at 2", "1 at 3"],
        "val_loss": ["3.5 at 1", "2.5 at 2", "1.5 at 3"],
    }
    assert page.values("loss, by step") == {"loss": ["9 at 1", "7 at 11", "6 at 30"]}
    assert page.table("attempts") == [
        ["0", "2", "0 ms", "10.0 s", "0 to 20", "failed"],
        ["1", "2", "10.0 s", "10.0 s", "10 to 30", "succeeded"],
    ]
    marks = page.root.find(".//svg[@class='timeline']")
    assert marks.find("path[@class='failure']").get("d").startswith("M540.0,")  # halfway
    assert marks.findtext("rect[@class='checkpoint']/title") == "checkpoint of step 10"
    assert page.texts(".//pre") == ["Traceback: here"]
    assert page.texts(".//dl[@class='facts']//dd") == ["20.0 s", "50%", "100", "30", "2", "1"]
    assert [text.partition(": ")[2] for text in page.texts(".//div[@class='shares']//li")] == [
        "10.0 s, 50%",
        "4.0 s, 20%",
        "6.0 s, 30%",
    ]
    assert page.values("Memory")["rank 1"][0] == "5.368709e+08 at 4"


def test_several_fits_follow_each_other_and_nan_is_marked(lab):
    run = Journal(lab)
    run.attempt()
    for step, (fit, epoch, loss) in enumerate([(0, 1, 4), (0, 2, 3), (-1, 1, 77), (1, 1, 8), (1, 2, None), (2, 3, 1)]):
        run.epoch(epoch, step + 1, fit, loss=loss)
    run.end()
    page = report(lab)
    assert page.values("loss") == {"loss": ["4 at 1", "3 at 2", "8 at 3", "1 at 5"]}
    line, crosses = page.curves("loss")["loss"].findall("path")
    assert line.get("d").count("M") == 3 and crosses.get("class") == "not-finite"
    assert len(page.root.findall(".//line[@class='break']")) == 2


def test_a_fresh_restart_starts_anew(lab):
    run = Journal(lab)
    run.attempt()
    run.epoch(1, 10, old=1.0)
    run.fail(after=100)
    run.add("supervisor", pid=2, fresh=True)
    run.attempt()
    run.epoch(1, 10, loss=5.0)
    run.end(after=3)
    page = report(lab)
    assert page.texts(".//figcaption") == ["loss"] and "was killed" not in page.source
    assert page.table("attempts") == [["1", "2", "0 ms", "3.0 s", "0 to 10", "succeeded"]]


@pytest.mark.parametrize(
    ("waits", "stragglers"),
    [
        ((0.06, 0.06, 0.01, 0.06), ["2"]),
        ((0.01, 0.05), ["0"]),
        ((0.02, 0.01, 0.025), []),
        ((0.098, 0.095), []),  # twice as slow at what hardly counts
        ((None, None), []),
        ((0.0,), []),
    ],
)
def test_a_straggler_is_the_worker_that_the_others_wait_for(lab, waits, stragglers):
    run = Journal(lab)
    run.attempt(len(waits))
    run.progress(10, waits)
    run.end()
    table = report(lab).table("workers")
    assert [row[0] for row in table if row[-1] == "straggler"] == stragglers
    assert table[0][2] == "100 ms" and table[0][6:8] == ["90%", "256 MiB"]


def test_runs_in_any_state_are_compared_on_one_page(lab):
    Journal(lab, "empty").writer.close()
    raw = Journal(lab, "raw", raw=True)
    raw.attempt()
    raw.add("progress", 1, workers=[{"rank": 0, "cpu": 50.0, "memory": 2**20}])
    raw.end("stopped")
    for name, loss in [("done", 1e308), ("live", -1e308)]:
        run = Journal(lab, name)
        run.attempt()
        run.epoch(1, 5, loss=loss, flat=0.0, lost=None)
        run.end() if name == "done" else run.add("state", state="running")
    with open(run.paths.journal, "ab") as file:
        file.write(b'[1]\n{"type":"progress","time":1e9}\n\xff\n{"type":"epo')
    with locked(run.paths.supervisor_lock):
        page = report(lab, "empty", "raw", "done", "live", "done")
        assert "still going" in report(lab, "live").source
    run.writer.close()
    assert [row[:2] for row in page.table("runs")] == [
        ["empty", "failed"],
        ["raw", "stopped"],
        ["done", "succeeded"],
        ["live", "running"],
    ]
    curves = page.curves("loss")
    assert list(curves) == ["done", "live"] and curves["done"].get("stroke") != curves["live"].get("stroke")
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page.source)
    assert "No attempt has begun" in report(lab, "empty").source and "reports no metrics" in report(lab, "raw").source


def test_a_million_steps_on_64_workers_make_a_small_page(lab):
    run = Journal(lab)
    run.attempt(64)
    run.writer.close()
    waits = [0.01 if rank == 41 else 0.06 for rank in range(64)]
    with open(run.paths.journal, "ab") as file:
        for index in range(1, 2001):
            common = {"time": run.now + index, "step": 500 * index, "metrics": {"loss": 1 / index}}
            file.write(encode({"type": "progress", "workers": rows(500 * index, waits), **common}))
            file.write(encode({"type": "epoch", "fit": 0, "epoch": index, **common}))
            file.write(encode({"type": "checkpoint", **common}))
    page = report(lab)
    assert len(page.source) < 100_000
    assert [row[0] for row in page.table("workers") if row[-1]] == ["41"]
    assert list(page.curves("Memory")) == ["mean of the workers", "highest of the workers"]
    assert "2,000 checkpoints" in page.source and "0 to 1,000,000" in page.source


def test_thinning_keeps_the_shape_the_last_value_and_a_lone_nan():
    series = Series()
    for x in range(20_000):
        series.add(x, float("nan") if x == 777 else 2.0 * x)
    series.rewind(15_000)
    series.add(15_000, -1.0)
    *thinned, last = series.points
    assert MAX_POINTS / 4 < len(thinned) <= MAX_POINTS and last == (15_000, -1.0)
    assert [x for x, y in thinned if y is None] == [pytest.approx(777, abs=100)]
    assert all(y == pytest.approx(2 * x) for x, y in thinned if y is not None) and 14_700 < thinned[-1][0] < 15_000


def test_the_command_names_its_file_and_its_mistakes(lab):
    Journal(lab, "mnist-1").end()
    assert call(lab, "report") == "tflaunch: wrote mnist-1-report.html\n"
    assert Page(call(lab, "report", "-o", "-")).texts(".//h1") == ["mnist-1succeeded"]
    assert 'no run or sweep named "mnist1". Did you mean "mnist-1"?' in call(lab, "report", "mnist1", code=2)
    assert "cannot write" in call(lab, "report", "-o", "mnist-1-report.html/inside", code=2)
