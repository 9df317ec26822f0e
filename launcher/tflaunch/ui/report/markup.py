"""Building HTML and SVG. Every plain string is escaped, so a user's text can only ever be text."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tflaunch.text import printable


@dataclass(frozen=True)
class Markup:
    source: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_render, content or ()))


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """`name` may end in classes, as in "div.card". An attribute's underscores become hyphens."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None, **attributes}
    spelled = "".join(
        f' {key.replace("_", "-")}="{_render(value) if isinstance(value, str) else f"{round(value, 1):g}"}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{spelled}>{_render(children)}</{name}>")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def table(name: str, header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", shorten(cell, 60)) for cell in header)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scrolls", tag(f"table.{name}", head, body))


def note(text: str) -> Markup:
    return tag("p.note", text)


def badge(state: str) -> Markup:
    kind = {"succeeded": "good", "failed": "bad", "straggler": "bad", "running": "live"}.get(state, "other")
    return tag(f"span.badge.{kind}", state)


def swatch(colour: str | None = None, kind: str = "") -> Markup:
    return tag("svg.swatch", tag(f"rect.{kind}", width=10, height=10, rx=2, fill=colour), viewBox="0 0 10 10")


def legend(entries: Iterable[tuple[Content, str]]) -> Markup:
    return tag("ul.legend", (tag("li", mark, shorten(label, 120)) for mark, label in entries))


def bar(parts: Iterable[tuple[str, float]], whole: float, colour: str | None = None) -> Markup:
    """Parts end to end, each with its class."""
    pieces, start = [], 0.0
    for kind, amount in parts:
        width = 1000 * amount / whole if whole else 0.0
        pieces.append(tag(f"rect.{kind}", x=start, width=width, height=10, fill=colour))
        start += width
    return tag("svg.bar", pieces, viewBox="0 0 1000 10", preserveAspectRatio="none", aria_hidden="true")
