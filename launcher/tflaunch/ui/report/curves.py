"""The metrics of one run, or of several over each other."""

from bisect import bisect_left
from collections.abc import Sequence

from tflaunch.ui.describe import number
from tflaunch.ui.report.charts import Curve, chart
from tflaunch.ui.report.history import History
from tflaunch.ui.report.markup import Content, legend, note, swatch, tag
from tflaunch.ui.report.subjects import ReportedRun, colour

MAX_CHARTS = 24
MAX_FITS = 20  # more than this is `fit` called in a loop, whose epochs belong together


def metrics(runs: Sequence[ReportedRun]) -> Content:
    by_epoch = list(dict.fromkeys(name for run in runs for name in run.history.by_epoch))
    by_step = [
        name
        for name in dict.fromkeys(name for run in runs for name in run.history.by_step)
        if name == "loss" or any(name in run.history.by_step and name not in run.history.by_epoch for run in runs)
    ]
    alone = len(runs) == 1
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(by_epoch, key=lambda name: name.removeprefix("val_") != "loss"):
        # Between runs colour tells the run, so validation gets a chart of its own.
        paired = alone and name.removeprefix("val_") in by_epoch
        groups.setdefault(("epoch", name.removeprefix("val_") if paired else name), []).append(name)
    groups |= {("step", name): [name] for name in by_step}
    if not groups:
        raw = all(run.summary.raw for run in runs)
        return note("A run under --raw reports no metrics." if raw else "No metrics have been reported.")
    charts = [
        chart(title if axis == "epoch" else f"{title}, by step", _lines(runs, axis, names), axis, keyed=alone)
        for (axis, title), names in list(groups.items())[:MAX_CHARTS]
    ]
    has_more = len(groups) > MAX_CHARTS or any(run.history.has_more_metrics for run in runs)
    return [
        None if alone else legend((swatch(run.colour), run.label) for run in runs),
        tag("div.charts", charts),
        note("There are more metrics than are drawn here.") if has_more else None,
    ]


def best_epochs(history: History) -> Content:
    """One for each call of `fit`, since two calls may train different models. Calls in a loop have one together."""
    calls, overall = history.best.by_call(), history.best.overall()
    if overall and (len(calls) > MAX_FITS or len(calls) == max(record.overall for _, record in calls) > 1):
        found = [(f"{overall[1].overall:,}", *overall)]
    else:
        starts = [epoch for epoch, _ in history.fit_starts.values()]
        found = [
            (f"{one.epoch:,}" + f" of call {bisect_left(starts, one.overall)} of fit" * (len(starts) > 1), name, one)
            for name, one in calls
        ]
    return [tag("p.best", f"Best epoch: {at}, with a {name} of {number(one.value)}.") for at, name, one in found]


def _lines(runs: Sequence[ReportedRun], axis: str, names: list[str]) -> list[Curve]:
    lines = []
    for run in runs:
        curves = run.history.by_epoch if axis == "epoch" else run.history.by_step
        for index, name in enumerate(name for name in names if name in curves):
            label, shade = (name, colour(index)) if len(runs) == 1 else (run.label, run.colour)
            lines.append(Curve(label, shade, curves[name].points, index > 0, _breaks(run.history, axis)))
    return lines


def _breaks(history: History, axis: str) -> list[float]:
    starts = list(history.fit_starts.values())[1:]
    return [] if len(starts) >= MAX_FITS else [(epoch if axis == "epoch" else step) + 0.5 for epoch, step in starts]
