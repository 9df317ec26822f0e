"""Line charts in SVG."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tflaunch.ui.report import scales
from tflaunch.ui.report.markup import Content, Markup, legend, note, shorten, swatch, tag
from tflaunch.ui.report.scales import Ruler
from tflaunch.ui.report.series import Point

WIDTH, HEIGHT = 520, 240
RIGHT, TOP, BOTTOM = 22, 14, 40
CHARACTER_WIDTH = 6.6
MAX_DOTS = 30


@dataclass
class Curve:
    label: str
    colour: str
    points: list[Point]
    dashed: bool = False
    breaks: Sequence[float] = ()  # the line is not drawn across these, which are in order


def figure(title: str, *content: Content) -> Markup:
    return tag("figure", tag("figcaption", shorten(title, 120)), content)


def chart(title: str, lines: Sequence[Curve], x_title: str, *, unit: str = "", keyed: bool = True) -> Markup | None:
    """A quantity with a unit is drawn from zero."""
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    xs = [x for line in lines for x, _ in line.points]
    ys = [y for line in lines for _, y in line.points if y is not None]
    low = 0.0 if unit else min(ys, default=0.0)
    y, timed = y_ruler(low, max(ys, default=1.0), unit), x_title == "time"
    x = scales.fit(0.0 if timed else min(xs), max(xs), x_span(y), "seconds" if timed else "count")
    starts = [x.place(at) for at in lines[0].breaks if keyed and x.low < at < x.high]
    breaks = [tag("line.break", x1=at, x2=at, y1=y.start, y2=y.end) for at in starts]
    drawn = picture(title, x, y, x_title, [breaks, (_curve(line, x, y) for line in lines)])
    key = legend((swatch(line.colour), line.label) for line in lines) if keyed and len(lines) > 1 else None
    return figure(title, drawn, key, note("× marks NaN or infinity.") if len(ys) < len(xs) else None)


def y_ruler(low: float, high: float, unit: str = "") -> Ruler:
    return scales.fit(low, high, (HEIGHT - BOTTOM, TOP), unit, widen=True)


def x_span(y: Ruler) -> tuple[float, float]:
    return 14 + CHARACTER_WIDTH * max(4, *(len(label) for _, label in y.ticks)), WIDTH - RIGHT


def picture(title: str, x: Ruler, y: Ruler, x_title: str, content: Content) -> Markup:
    grid = [
        (
            tag("line.grid", x1=x.start, x2=x.end, y1=y.place(value), y2=y.place(value)),
            tag("text.y", label, x=x.start - 7, y=y.place(value) + 4),
        )
        for value, label in y.ticks
    ]
    return tag(
        "svg.chart",
        grid,
        x_labels(x, y.start + 17),
        tag("text.x", x_title, x=(x.start + x.end) / 2, y=HEIGHT - 5),
        content,
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label=shorten(title, 120),
    )


def x_labels(x: Ruler, y: float) -> list[Markup]:
    return [tag("text.x", label, x=x.place(value), y=y) for value, label in x.ticks]


def _curve(line: Curve, x: Ruler, y: Ruler) -> Markup:
    # "h0" gives a point that stands alone a length, without which it would not be drawn.
    path = "".join(
        "M" + " ".join(f"{x.place(at):.1f},{y.place(value):.1f}" for at, value in piece) + "h0"
        for piece in _pieces(line)
    )
    dots = [
        tag("circle", tag("title", f"{value:.7g} at {at:,.7g}"), cx=x.place(at), cy=y.place(value), r=2.6)
        for at, value in line.points
        if value is not None and len(line.points) <= MAX_DOTS
    ]
    crosses = "".join(f"M{x.place(at) - 3:.1f},{TOP - 9}l6,6m0,-6l-6,6" for at, value in line.points if value is None)
    return tag(
        "g.curve",
        tag("title", shorten(line.label, 200)),
        tag("path.dashed" if line.dashed else "path", d=path),
        dots,
        tag("path.not-finite", d=crosses) if crosses else None,
        stroke=line.colour,
        fill=line.colour,
    )


def _pieces(line: Curve) -> Iterator[list[tuple[float, float]]]:
    piece: list[tuple[float, float]] = []
    for at, value in line.points:
        if piece and (value is None or bisect_left(line.breaks, at) != bisect_left(line.breaks, piece[-1][0])):
            yield piece
            piece = []
        if value is not None:
            piece.append((at, value))
    if piece:
        yield piece
