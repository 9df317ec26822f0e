"""Show a run until it ends or the viewer detaches."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from tflaunch.store.summary import Summary
from tflaunch.text import plural, printable
from tflaunch.ui.chief import ChiefOutput, Piece
from tflaunch.ui.lending import Lender
from tflaunch.ui.noise import NoiseFilter
from tflaunch.ui.printer import Printer
from tflaunch.ui.screens import LiveScreen, Screen
from tflaunch.ui.tables import closing_lines
from tflaunch.wire.events import Event

TICK = 0.1
STEP_TIME = 1.0  # after a debugger's prompt, in which the display would only flicker ahead of the next

Poll = Callable[[], tuple[Summary, list[Event]]]


def watch(
    run_dir: Path, poll: Poll, *, from_start: bool, detached: Callable[[], bool], lender: Lender | None = None
) -> Summary:
    """The first `poll` may return the whole journal: only what concerns this viewer is told."""
    summary, events = poll()
    if detached():
        return summary
    printer = Printer()
    view = _View(run_dir, LiveScreen(printer) if printer.terminal else Screen(printer))
    if from_start:
        view.start(summary, events)
    else:
        view.attach(summary, events)
    while not summary.ended:
        view.update(summary)
        missed: list[Event] = []
        if lender and (worker := lender.borrower(summary.attempt)):
            view.give_way()
            if not lender.lend(worker, partial(_is_over, poll, detached, missed)):
                printer.write("\n")  # the cursor is behind the prompt
            view.come_back()
        else:
            time.sleep(TICK)
        summary, events = poll()
        if detached():
            return summary
        view.tell(summary, missed + events)
    view.close(summary)
    return summary


def _is_over(poll: Poll, detached: Callable[[], bool], missed: list[Event]) -> bool:
    """Whether a debugger must give the terminal up. Events wait in `missed`, since nothing can be shown meanwhile."""
    summary, events = poll()
    missed += (event for event in events if event["type"] != "progress")
    return summary.ended or detached() or any(event["type"] == "attempt" for event in events)


class _View:
    def __init__(self, run_dir: Path, screen: Screen) -> None:
        self._run_dir, self._screen = run_dir, screen
        self._chief: ChiefOutput | None = None
        self._told: set[str] = set()
        self._waiting_for = ""

    def start(self, summary: Summary, events: list[Event]) -> None:
        since = max((index for index, event in enumerate(events) if event["type"] == "supervisor"), default=0)
        events = events[since:]
        # Until it has workers, a restarted run's `attempt` is still the old one.
        if summary.workers and not any(event["type"] == "attempt" for event in events):
            self._begin_attempt(summary, summary.attempt, len(summary.workers), restart=False)
        self.tell(summary, events)

    def attach(self, summary: Summary, events: list[Event]) -> None:
        self._told.update(e["message"] for e in events if e["type"] == "notice" and e.get("level") == "info")
        if summary.ended:
            return
        workers = f" with {plural(len(summary.workers), 'worker')}" if summary.workers else ""
        self._screen.say(f"attached to run {summary.name}, {summary.state}{workers}")
        if summary.workers:
            self._chief = ChiefOutput(self._run_dir, summary.attempt, summary.raw)
            self._screen.output(self._chief.recent())

    def tell(self, summary: Summary, events: list[Event]) -> None:
        for event in events:
            match event["type"]:
                case "attempt":
                    self._begin_attempt(summary, event["attempt"], len(event["hosts"]), restart=event["restart"])
                case "resumed":
                    self._screen.say(f"resumed from step {event['step']:,}")
                case "notice":
                    self._told.add(event["message"])
                    if event.get("level") == "info":
                        self._screen.say(event["message"])
                    else:
                        self._screen.say(f"warning: {event['message']}", "yellow")
                case "queued":
                    self._drain()
                    self._waiting_for = event["message"]
                    self._screen.say(event["message"], "yellow")
                case "failure":
                    self._drain()
                    self._failure(event["message"], event["detail"])

    def update(self, summary: Summary) -> None:
        if summary.message and summary.message != self._waiting_for:
            self._screen.say(summary.message)
        self._waiting_for = summary.message
        if self._chief:
            self._show(self._chief.read())
        self._screen.update(summary, self._chief.latest if self._chief else "")

    def give_way(self) -> None:
        self._drain()
        self._screen.clear()

    def come_back(self) -> None:
        self._screen.stay_away(STEP_TIME)

    def close(self, summary: Summary) -> None:
        self._drain()
        if self._chief and summary.state == "succeeded":
            self._show(self._chief.release())
        if summary.state == "failed" and summary.failures and summary.failures[-1].message not in self._told:
            last = summary.failures[-1]
            self._failure("" if last.message in summary.message else last.message, last.detail)
        notes = [notice for notice in dict.fromkeys(summary.notices) if notice not in self._told]
        self._screen.close(closing_lines(summary, self._run_dir, notes))

    def _begin_attempt(self, summary: Summary, attempt: int, workers: int, *, restart: bool) -> None:
        self._drain()
        if restart:
            self._screen.say(f"restarting with {plural(workers, 'worker')} (attempt {attempt})", "yellow")
        else:
            self._screen.say(f"run {summary.name} started with {plural(workers, 'worker')}")
        self._chief = ChiefOutput(self._run_dir, attempt, summary.raw)

    def _failure(self, message: str, detail: str) -> None:
        if message:
            self._screen.say(message, "red")
        if detail.strip() and detail not in self._told:
            noise = NoiseFilter()  # the detail of a crash is the end of a log
            self._screen.output([line for line in printable(detail).rstrip().split("\n") if not noise.hides(line)])
        self._told.update((message, detail))

    def _drain(self) -> None:
        if self._chief:
            self._show(self._chief.read(to_end=True))

    def _show(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, str):
                self._screen.say(piece, "yellow")
            else:
                self._screen.output(piece)
