"""The page as a whole."""

import base64
import hashlib
import time
from collections.abc import Sequence
from importlib.resources import files

from tflaunch import __version__
from tflaunch.store import arguments
from tflaunch.sweep.results import Results
from tflaunch.text import duration, plural
from tflaunch.ui import describe, starts, sweeps
from tflaunch.ui.report import curves, settings, timeline, workers, written
from tflaunch.ui.report.markup import Content, Markup, badge, bar, legend, note, shorten, swatch, table, tag
from tflaunch.ui.report.subjects import ReportedRun, Selection

MAX_RUNS = 48
MAX_NOTICES = 20
MAX_FINDINGS = 20


def render(selection: Selection) -> str:
    winners = {winner.run for outcome in selection.sweeps if (winner := outcome.winner())}
    runs = sorted(sorted(selection.runs, key=lambda run: run.name not in winners)[:MAX_RUNS], key=lambda run: run.index)
    title = ", ".join(selection.names) if len(selection.names) <= 3 else plural(len(selection.runs), "run")
    if len(runs) == 1 and not selection.sweeps:
        body: Content = [tag("h1", title, badge(runs[0].summary.state)), _run(runs[0], alone=True)]
    else:
        body = [tag("h1", title), [_sweep(outcome, runs) for outcome in selection.sweeps], _several(runs)]
    omitted = f"Only {MAX_RUNS} of {len(selection.runs):,} runs are drawn. Name others to see them."
    footer = tag("footer", f"Written by tflaunch {__version__} on {time.strftime('%Y-%m-%d at %H:%M %Z')}.")
    main = tag("main", body, note(omitted) if len(selection.runs) > MAX_RUNS else None, footer)
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    # Should any text ever escape its escaping, the browser would still run nothing and fetch nothing.
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style>'
    )
    page = tag("html", tag("head", head, tag("title", f"{title} - tflaunch report")), tag("body", main), lang="en")
    return f"<!DOCTYPE html>\n{page.source}\n"


def _section(title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content)


def _run(run: ReportedRun, *, alone: bool) -> Content:
    summary, history = run.summary, run.history
    facts = {
        "time": duration(history.clock),
        "spent training": timeline.training_share(history),
        "samples/s": sweeps.rate(summary.samples_per_second),
        "steps": "-" if summary.raw else describe.steps(summary),
        "workers": str(len(summary.workers) or "-"),
        "failures": f"{len(history.failures):,}",
    }
    began = time.strftime("%Y-%m-%d at %H:%M", time.localtime(summary.created))
    latest = {name: describe.number(value) for name, value in summary.metrics.items()}
    drawn = curves.metrics([run]) if alone else None
    notices = list(history.notices)[-MAX_NOTICES:]
    ways = [tag("li", shorten(describe.sharing(shared), 2000)) for shared in summary.sharing]
    devices = [tag("li", shorten(line, 2000)) for line in describe.device_lines(summary)]
    firsts = [tag("li", f"{name}: {' '.join(phrases)}") for name, phrases in starts.latest(summary).items() if phrases]
    command, outputs = arguments.command_line(summary.script, arguments.shown(run.paths)), written.files(run)
    best = curves.best_epochs(history)
    return [
        tag("p.command", tag("code", shorten(command, 4000))) if summary.created else None,
        note(f"Seed {summary.seed}, started on {began}") if summary.created else None,
        tag("p.finding", summary.message) if summary.message else None,
        None if summary.ended else note("The run was still going when this page was written."),
        note("This shows the run since its last restart with --fresh.") if history.was_reset else None,
        _tiles("facts", facts),
        _section("Metrics", _tiles("metrics", latest), best, drawn) if alone or summary.metrics else None,
        _section("Files", outputs) if outputs else None,
        _section("Timeline", timeline.timeline(run)),
        _section("Where the time went", timeline.time_spent(history)),
        _section("Time to the first step", tag("ul.notices", firsts)) if firsts else None,
        _section("Devices", tag("ul.notices", devices)) if devices else None,
        _section("How steps are shared out", tag("ul.notices", ways)) if ways else None,
        _section("Step time per worker", workers.step_times(history.load)),
        _section("CPU and memory", workers.resources(history)),
        _section("Notes", tag("ul.notices", (tag("li", shorten(one, 2000)) for one in notices))) if notices else None,
    ]


def _tiles(kind: str, facts: dict[str, str]) -> Markup | None:
    tiles = [tag("div", tag("dt", shorten(name, 120)), tag("dd", value)) for name, value in facts.items()]
    return tag(f"dl.{kind}", tiles) if tiles else None


def _link(run: ReportedRun) -> Content:
    return [swatch(run.colour), tag("a", run.name, href=f"#run-{run.index}")]


def _several(runs: Sequence[ReportedRun]) -> Content:
    if not runs:
        return note("No point has started.")
    longest = max(run.history.clock for run in runs)
    rows: list[list[Content]] = [
        [
            _link(run),
            badge(run.summary.state),
            str(len(run.summary.workers) or "-"),
            f"{len(run.history.failures):,}",
            sweeps.rate(run.summary.samples_per_second),
            duration(run.history.clock),
            timeline.training_share(run.history),
            bar((timeline.shares(run.history) or {"unknown": run.history.clock}).items(), longest),
        ]
        for run in runs
    ]
    header = ["run", "state", "workers", "failures", "samples/s", "time", "training", ""]
    key = legend((swatch(kind=kind), label) for kind, label in timeline.SHARES.items())
    details = [
        tag(
            "details.run",
            tag("summary", swatch(run.colour), shorten(run.label, 200), badge(run.summary.state)),
            tag("div", _run(run, alone=False), id=f"run-{run.index}"),
            open="" if len(runs) <= 2 else None,
        )
        for run in runs
    ]
    return [_section("Runs", table("runs", header, rows), key), _section("Metrics", curves.metrics(runs)), details]


def _sweep(outcome: Results, runs: Sequence[ReportedRun]) -> Markup:
    header, cells = sweeps.table(outcome)
    comparison, drawn = outcome.compare(), {run.name: run for run in runs}
    speedups = comparison.speedups if comparison else {}
    best, state, after = max(speedups.values(), default=1.0), len(outcome.sweep.axes) + 1, len(outcome.sweep.axes) + 5
    rows: list[list[Content]] = [
        [
            _link(drawn[row.run]) if row.run in drawn else row.run,
            *(shorten(cell, 80) for cell in line[1:state]),
            badge(row.state),
            *line[state + 1 : after],
            bar([("fastest" if speedup == best else "other", speedup)], best)
            if (speedup := speedups.get(row.point.number))
            else None,
            *line[after:],
        ]
        for row, line in zip(outcome.rows, cells, strict=True)
    ]
    findings = [
        (tag("dt", label), [tag("dd", shorten(line, 2000)) for line in lines[:MAX_FINDINGS]])
        for label, lines in sweeps.findings(outcome).items()
        if lines
    ]
    points = table("sweep", [*header[:after], "", *header[after:]], rows)
    return _section(f"Sweep {outcome.sweep.name}", points, tag("dl.findings", findings), settings.effects(outcome))
