"""A sweep's result against each of its settings."""

import re
from statistics import fmean

from tflaunch.sweep.grid import Axis
from tflaunch.sweep.results import NUMBER, Results, Row
from tflaunch.ui import describe, sweeps
from tflaunch.ui.report import charts, scales
from tflaunch.ui.report.markup import Content, Markup, note, shorten, tag
from tflaunch.ui.report.series import LARGEST
from tflaunch.ui.report.subjects import colour

MAX_METRICS = 2
MAX_LABELS = 10


def effects(outcome: Results) -> Content:
    """The metric of `--best`, or else those that lead the table."""
    winner = outcome.winner()
    metrics = sweeps.shown_metrics(outcome)[: 1 if winner else MAX_METRICS]
    varied = [axis for axis in outcome.sweep.axes if len(axis.values) > 1]
    if not (figures := list(filter(None, (_figure(outcome, one, axis, winner) for one in metrics for axis in varied)))):
        return None
    said = "Each dot is a point that succeeded, and the line joins the means."
    return [tag("div.charts", figures), note(said + " The large dot is the best." * bool(winner))]


def _figure(outcome: Results, metric: str, axis: Axis, winner: Row | None) -> Markup | None:
    is_numeric = all(re.fullmatch(NUMBER, value) for value in axis.values)
    values, column = sorted(axis.values, key=float) if is_numeric else axis.values, outcome.sweep.axes.index(axis)
    places = {value: place for place, value in enumerate(values)}
    dots = [
        (places[row.point.choices[column][1]], max(-LARGEST, min(LARGEST, score)), row)
        for row, score in outcome.scores(metric)
    ]
    if not dots:
        return None
    y = charts.y_ruler(min(score for _, score, _ in dots), max(score for _, score, _ in dots))
    labelled = list(enumerate(values))[:: -(-len(values) // MAX_LABELS)]
    ticks: list[tuple[float, str]] = [(place, shorten(value, 70 // len(labelled))) for place, value in labelled]
    x = scales.Ruler(-0.5, len(values) - 0.5, *charts.x_span(y), ticks)
    groups: dict[int, list[float]] = {}
    for place, score, _ in dots:
        groups.setdefault(place, []).append(score)
    means = " ".join(f"{x.place(place):.1f},{y.place(fmean(groups[place])):.1f}" for place in sorted(groups))
    marks = [
        tag(
            "circle.best" if row is winner else "circle",
            tag("title", shorten(f"{row.run} ({row.point.label}): {describe.number(score)}", 200)),
            cx=x.place(place),
            cy=y.place(score),
            r=5.5 if row is winner else 3,
            fill=colour(row is winner),
        )
        for place, score, row in dots
    ]
    title, line = f"{metric} against {axis.name}", tag("path.dashed", d=f"M{means}", stroke=colour(0))
    return charts.figure(title, charts.picture(title, x, y, shorten(axis.name, 60), tag("g.curve", line, marks)))
