"""`tflaunch report`, on journals that are written here, and in a real browser."""

import json
import os
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser
from unittest import mock
from xml.etree.ElementTree import TreeBuilder

import pytest

from lab import need
from tflaunch.store.files import locked
from tflaunch.store.journal import FORMAT, JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.ui.report import write_report
from tflaunch.ui.report.history import read_history
from tflaunch.ui.report.series import MAX_POINTS, Series
from tflaunch.wire.protocol import encode

HOSTILE = (
    "</title></pre></svg>\"'><img id=planted src=x onerror=document.title='ran'><script>document.title='ran'</script>"
)


class Journal:
    """A run that never ran. Each event comes `after` seconds after the last."""

    def __init__(self, lab, name="run", script="train.py", raw=False):
        self.paths, self.now, self.attempts = RunPaths(lab.home / "runs" / name), 1e9, 0
        self.paths.create()
        self.paths.config.write_text("{}")
        self.writer = JournalWriter(self.paths)
        self.add("run", format=FORMAT, name=name, script=script, seed=7, raw=raw)
        self.add("supervisor", pid=1, fresh=False)

    def add(self, type, after=0, **fields):
        self.now += after
        self.writer.write(type, time=self.now, **fields)

    def attempt(self, workers=2, after=0, host="localhost"):
        self.add("attempt", after, attempt=self.attempts, restart=self.attempts > 0, hosts=[host] * workers)
        self.attempts += 1

    def progress(self, step, waits=(0.01, 0.01), after=1, **chief):
        self.add("progress", after, workers=rows(step, waits), step=step, **chief)

    def epoch(self, epoch, step, fit=0, **metrics):
        self.add("epoch", fit=fit, epoch=epoch, step=step, metrics=metrics)

    def fail(self, message="rank 1 was killed", detail="", after=0):
        who = {"attempt": self.attempts - 1, "rank": 1, "host": "localhost"}
        self.add("failure", after, kind="killed", message=message, detail=detail, **who)

    def end(self, state="succeeded", after=0, message=""):
        self.add("state", after, state=state, message=message)
        self.writer.close()

    @property
    def history(self):
        return read_history(self.paths.journal)


def rows(step, waits):
    common = {"step": step, "step_time": 0.1, "cpu": 90.0}
    return [
        {"rank": rank, "wait_time": wait, "memory": (rank + 1) * 2**28, **common} for rank, wait in enumerate(waits)
    ]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self._builder = source, TreeBuilder()
        self.feed(source)
        self.root = self._builder.close()

    def handle_starttag(self, tag, attrs):
        self._builder.start(tag, dict(attrs))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        self._builder.end(tag)

    def handle_data(self, data):
        self._builder.data(data)

    def texts(self, path):
        return ["".join(element.itertext()) for element in self.root.findall(path)]

    def table(self, name):
        found = self.root.findall(f".//table[@class='{name}']/tbody/tr")
        return [["".join(cell.itertext()) for cell in row] for row in found]

    def curves(self, title):
        figure = self.root.find(f".//figure[figcaption='{title}']")
        return {curve.findtext("title"): curve for curve in figure.findall(".//g[@class='curve']")}

    def values(self, title):
        return {
            label: [dot.findtext("title") for dot in curve.iter("circle")]
            for label, curve in self.curves(title).items()
        }


def report(lab, *names):
    with mock.patch.dict(os.environ, TFLAUNCH_HOME=str(lab.home)):
        return Page(write_report(names, lab.project / "report.html").read_text())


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
    began = time.process_time()
    page = report(lab)
    assert time.process_time() - began < 10 and len(page.source) < 100_000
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
    assert lab.run("report") == "tflaunch: wrote mnist-1-report.html\n"
    assert Page(lab.run("report", "-o", "-")).texts(".//h1") == ["mnist-1succeeded"]
    assert 'no run or sweep named "mnist1". Did you mean "mnist-1"?' in lab.run("report", "mnist1", code=2)
    assert "cannot write" in lab.run("report", "-o", "mnist-1-report.html/inside", code=2)


def in_chromium(path, profile):
    """The DOM once the page has loaded, and what the browser's console said."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    need(browser, "Chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet), "--enable-logging=stderr"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, f"--user-data-dir={profile}", "--dump-dom", path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return Page(done.stdout), [line for line in done.stderr.splitlines() if "CONSOLE" in line]


def test_in_a_browser_users_text_stays_text(lab, tmp_path):
    run = Journal(lab, "s.1", script=HOSTILE)
    run.attempt(host=HOSTILE)
    run.progress(1, (0.06, 0.01), metrics={HOSTILE: 1.0})
    run.epoch(1, 1, **{HOSTILE: 1.0, "\ud800\x00": 2.0})
    run.add("notice", message=HOSTILE)
    run.fail(HOSTILE, HOSTILE)
    run.end("failed", message=HOSTILE)
    (lab.home / "sweeps/s").mkdir(parents=True)
    sweep = {
        "format": 1,
        "name": "s",
        "created": 0,
        "project": "/",
        "script": HOSTILE,
        "args": [],
        "seed": 7,
        "sources": {},
    }
    sweep |= {"axes": [{"kind": "env", "name": "V", "values": [HOSTILE]}], "options": {}, "variables": []}
    (lab.home / "sweeps/s/sweep.json").write_text(json.dumps({**sweep, "cores": 1, "demand": [1]}))
    written = report(lab, "s")

    page, console = in_chromium(lab.project / "report.html", tmp_path / "profile")
    assert console == []  # a refused style, script or request would be reported there
    assert page.root.findtext("head/title") == "s - tflaunch report"
    elements = list(page.root.iter())
    assert [element.tag for element in elements] == [element.tag for element in written.root.iter()]
    assert not {"script", "img", "link", "iframe"} & {element.tag for element in elements}
    assert not [key for element in elements for key in element.attrib if key.startswith("on") or key == "src"]
    assert {element.get("href") for element in elements} == {None, "#run-0"}
    for path in (".//pre", ".//p[@class='message']", ".//ul[@class='notices']/li", ".//figcaption"):
        assert HOSTILE in page.texts(path)
    assert page.table("workers")[1][1] == HOSTILE and page.table("sweep")[0][1].startswith(HOSTILE[:70])
    assert page.root.find("head/meta[@http-equiv]").get("content").startswith("default-src 'none';")
