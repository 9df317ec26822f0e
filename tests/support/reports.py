"""Journals of runs that never ran, and the pages that `report` makes of them."""

import os
from html.parser import HTMLParser
from unittest import mock
from xml.etree.ElementTree import TreeBuilder

from tflaunch.store.journal import FORMAT, JournalWriter
from tflaunch.store.paths import RunPaths
from tflaunch.ui.report import write_report
from tflaunch.ui.report.history import read_history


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
        self.writer.append({"type": type, "time": self.now, **fields})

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
