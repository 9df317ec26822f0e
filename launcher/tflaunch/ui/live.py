"""The live display, as a pure function of a run's summary."""

from rich.text import Text

from tflaunch.store.summary import Summary
from tflaunch.text import plural
from tflaunch.ui import describe
from tflaunch.ui.layout import pack
from tflaunch.ui.workers import worker_lines

_LEVELS = "▁▂▃▄▅▆▇█"
_MAX_WIDTH = 120
_METRIC_LINES = 2
_BAR_LINES = 8
_WORKER_LINES = 5  # which come before further bars and the scroll lines
_SCROLL_LINES = 6  # kept free for the script's output, where the terminal has them to spare


def display_lines(summary: Summary, latest_output: str, width: int, height: int, now: float) -> list[Text]:
    """The display for a terminal of this size."""
    span = min(width, _MAX_WIDTH)
    head = [_title(summary, span, now), _progress(summary, span), *_loss(summary, span), *_metrics(summary, span)]
    head.append(Text(f"last checkpoint: {describe.checkpoint(summary, now)} · {plural(summary.restarts, 'restart')}"))
    head += [Text(devices)] if (devices := describe.devices(summary.workers)) else []
    foot = bar_lines(latest_output, max(1, min(_BAR_LINES, height - 1 - len(head) - _WORKER_LINES)))
    room = height - 1 - len(head) - len(foot)  # the cursor rests on a line of its own
    workers = worker_lines(summary.workers, span, max(1, min(room, _WORKER_LINES), room - _SCROLL_LINES))
    lines = [*head, *workers, *foot][: max(1, height - 1)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def bar_lines(latest_output: str, room: int) -> list[Text]:
    lines = latest_output.split("\n")[-room:]
    return [Text.assemble(("> ", "dim"), describe.one_line(line).strip()) if line else Text() for line in lines]


def _title(summary: Summary, width: int, now: float) -> Text:
    facts = f" · {plural(len(summary.workers), 'worker')}" if summary.workers else ""
    rest = Text.assemble(" ", describe.state(summary.state), f"{facts} · {describe.elapsed(summary, now)} ")
    name = Text.assemble((describe.one_line(summary.name), "bold"))
    name.truncate(max(8, width - rest.cell_len - 3), overflow="ellipsis")
    return Text.assemble(("── ", "dim"), name, rest, ("─" * (width - 3 - name.cell_len - rest.cell_len), "dim"))


def _progress(summary: Summary, width: int) -> Text:
    words = " · ".join(describe.progress(summary))
    if not summary.total_steps:
        return Text(words)
    share = min(1.0, summary.step / summary.total_steps)
    # Rounded down to tens, so that the bar does not change its length with every digit beside it.
    length = min(width // 4, max(0, width - len(words) - 6) // 10 * 10)
    done = int(share * length)
    return Text.assemble(("━" * done, "green"), ("─" * (length - done), "dim"), f" {int(share * 100):3}% {words}")


def _loss(summary: Summary, width: int) -> list[Text]:
    losses = summary.losses
    if not losses:
        return []
    words = f" {describe.number(losses[0])} to {describe.number(summary.metrics.get('loss', losses[-1]))}"
    count = max(1, min(len(losses), width - 5 - len(words)))
    points = [losses[index * (len(losses) - 1) // max(1, count - 1)] for index in range(count)]
    low, spread = min(points), max(points) - min(points)
    spark = "".join(_LEVELS[round((point - low) / spread * 7) if spread else 0] for point in points)
    return [Text.assemble("loss ", (spark, "magenta"), words)]


def _metrics(summary: Summary, width: int) -> list[Text]:
    lines = pack(describe.metrics(summary), width - 2)
    if len(lines) > _METRIC_LINES:
        lines[_METRIC_LINES - 1] += " …"
    return [Text(line) for line in lines[:_METRIC_LINES]]
