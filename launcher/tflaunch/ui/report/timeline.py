"""A run's attempts, failures and checkpoints, and where its time went."""

from tflaunch.text import duration, plural
from tflaunch.ui.report import scales
from tflaunch.ui.report.charts import x_labels
from tflaunch.ui.report.history import History, Span
from tflaunch.ui.report.markup import Content, Markup, badge, bar, legend, note, shorten, swatch, table, tag
from tflaunch.ui.report.scales import Ruler
from tflaunch.ui.report.subjects import ReportedRun

WIDTH, HEIGHT, MARGIN = 1080, 92, 22
MAX_DRAWN = 200
MAX_LISTED = 20
MAX_MESSAGE = 2000
SHARES = {"training": "training", "other": "validation, callbacks and the script", "startup": "start-up and recovery"}


def timeline(run: ReportedRun) -> Content:
    history = run.history
    if not history.attempts and not history.failures:
        return note("No attempt has begun.")
    x = scales.fit(0.0, history.clock, (MARGIN, WIDTH - MARGIN), "seconds")
    checkpoints = [
        tag("rect.checkpoint", tag("title", f"checkpoint of step {n:,}"), x=x.place(at) - 1, y=54, width=2, height=11)
        for at, n in history.checkpoints
    ]
    crashes = [
        tag("path.failure", tag("title", shorten(failure["message"], 300)), d=f"M{x.place(at):.1f},20l-7,-14h14z")
        for at, failure in history.failures[-MAX_DRAWN:]
    ]
    counted = any(attempt.stepping_since is not None for attempt in history.attempts)
    picture = tag(
        "svg.timeline",
        (tag("line.grid", x1=x.place(at), x2=x.place(at), y1=4, y2=70) for at, _ in x.ticks),
        (_span(attempt, x, counted) for attempt in history.attempts[-MAX_DRAWN:]),
        checkpoints,
        crashes,
        x_labels(x, 86),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label="timeline",
    )
    drawn = f" ({len(checkpoints)} drawn)" if len(checkpoints) < history.checkpoint_count else ""
    key = [
        *([(swatch(kind="startup"), "starting")] if counted else []),
        (swatch(kind="training"), "running"),
        (swatch(kind="checkpoint"), plural(history.checkpoint_count, "checkpoint") + drawn),
        (swatch(kind="failure"), plural(len(history.failures), "failure")),
    ]
    return [tag("div.scrolls", picture), legend(key), _attempts(run), _failures(history)]


def _span(attempt: Span, x: Ruler, counted: bool) -> Markup:
    """Where no step is ever counted, as under --raw, the end of the start-up is not known."""
    since = attempt.start if not counted else attempt.end if attempt.stepping_since is None else attempt.stepping_since
    start, middle, end = x.place(attempt.start), x.place(since), x.place(attempt.end)
    return tag(
        "g.attempt",
        tag("title", f"attempt {attempt.number}, {plural(attempt.workers, 'worker')}"),
        tag("rect.startup", x=start, y=22, width=max(1.0, middle - start), height=28),
        tag("rect.training", x=middle, y=22, width=max(0.0, end - middle), height=28),
        tag("text", f"attempt {attempt.number}", x=middle + 7, y=40) if end - middle > 80 else None,
    )


def _attempts(run: ReportedRun) -> Content:
    attempts = run.history.attempts
    rows: list[list[Content]] = [
        [
            str(attempt.number),
            str(attempt.workers),
            duration(attempt.start),
            duration(attempt.end - attempt.start),
            "-" if run.summary.raw else attempt.steps,
            badge(attempt.outcome or run.summary.state),
        ]
        for attempt in attempts[-MAX_LISTED:]
    ]
    header = ["attempt", "workers", "began at", "lasted", "steps", "outcome"]
    return [table("attempts", header, rows) if rows else None, _omission(len(attempts), "attempts")]


def _failures(history: History) -> Content:
    items = [
        tag(
            "div.failure",
            tag("p.note", f"attempt {failure['attempt']}, at {duration(at)}: {failure['kind']}"),
            tag("p.message", shorten(failure["message"], MAX_MESSAGE)),
            tag("details", tag("summary", "Traceback"), tag("pre", failure["detail"])) if failure["detail"] else None,
        )
        for at, failure in history.failures[-MAX_LISTED:]
    ]
    return [items, _omission(len(history.failures), "failures")]


def _omission(count: int, what: str) -> Markup | None:
    return note(f"These are the last {MAX_LISTED} of {count:,} {what}.") if count > MAX_LISTED else None


def shares(history: History) -> dict[str, float]:
    """Seconds, by the keys of SHARES. Empty where no step was timed."""
    training, startup = history.training_time, history.startup_time
    other = max(0.0, history.clock - training - startup)
    return {"training": training, "other": other, "startup": startup} if training else {}


def training_share(history: History) -> str:
    return f"{history.training_time / history.clock:.0%}" if history.training_time else "-"


def time_spent(history: History) -> Content:
    if not (parts := shares(history)):
        return note("No training step has been timed, so the share of time spent training is not known.")
    key = [
        (swatch(kind=kind), f"{SHARES[kind]}: {duration(seconds)}, {seconds / history.clock:.0%}")
        for kind, seconds in parts.items()
    ]
    return tag("div.shares", bar(parts.items(), history.clock), legend(key))
