"""Progress bars in the chief's log: what real libraries write, read in pieces and at any pace."""

import io
import random
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from terminals import left_on_screen
from tflaunch.store import tail
from tflaunch.store.rows import MAX_ROWS, PATIENCE, Rows
from tflaunch.store.summary import Summary, Worker
from tflaunch.ui.chief import ChiefOutput
from tflaunch.ui.live import display_lines
from tflaunch.wire.messages import END_OF_OUTPUT

NOISE = "I0000 00:00:1798190012.708024    5019 device_compiler.h:196] Compiled cluster\n"


def bar(out, count, name, **options):
    return tqdm(range(count), desc=name, file=out, ncols=70, mininterval=0, miniters=1, **options)


def nested(out, **inner):
    for epoch in bar(out, 3, "epochs"):
        for _ in bar(out, 5, "batches", **inner):
            yield
        tqdm.write(f"epoch {epoch} is done\nwith a second line", file=out)


def three_deep(out):
    for _ in bar(out, 2, "a"):
        for _ in bar(out, 2, "b", leave=False):
            yield from bar(out, 4, "c", leave=False)


def placed(out):
    for _ in zip(bar(out, 9, "low", position=2, leave=False), bar(out, 9, "top", position=0), strict=True):
        yield


def of_rich(out, **options):
    console = Console(file=out, force_terminal=True, width=80, _environ={})
    with Progress(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False, **options) as bars:
        for number in range(3):
            bars.add_task(f"task {number}", total=9)
            for _ in range(3):
                for task in bars.task_ids:
                    bars.advance(task)
                bars.refresh()
                yield
            console.print(f"round {number}\nhas\nended")


def of_keras(out):
    for epoch in (1, 2):
        out.write(f"Epoch {epoch}/2\n")
        for step in range(1, 9):
            out.write("\b" * 20 * (step > 1) + f"\r\x1b[1m{step}/8\x1b[0m ━━ loss: 0.{9 - step}" + "\n" * (step == 8))
            yield


def by_hand(out):
    for step in range(30):
        out.write("\x1b[2F\x1b[J" * bool(step) + f"first {step}\nsecond {step}\n")
        yield


DRAWERS = {
    "tqdm that leaves no inner bar": lambda out: nested(out, leave=False),
    "tqdm that leaves all": nested,
    "three deep": three_deep,
    "placed": placed,
    "rich": of_rich,
    "transient rich": lambda out: of_rich(out, transient=True),
    "keras": of_keras,
    "by hand": by_hand,
}


def updates(drawer):
    """What is written between one pause of the script and the next."""
    out, ends = io.StringIO(), [0]
    out.write("before\n")
    ends += [out.tell() for _ in DRAWERS[drawer](out)]
    out.write("after\n")
    return [out.getvalue()[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]


@pytest.fixture
def log(tmp_path, monkeypatch):
    path = tmp_path / "logs/attempt-0/rank-0.log"
    path.parent.mkdir(parents=True)
    log = SimpleNamespace(now=0.0, chief=ChiefOutput(tmp_path, 0, raw=False))
    monkeypatch.setattr(tail, "time", SimpleNamespace(monotonic=lambda: log.now))

    def write(text="", after=0.0, **options):
        with path.open("a", newline="") as file:
            file.write(text)
        log.now += after
        return [line for lines in log.chief.read(**options) for line in lines]

    log.write = write
    return log


@pytest.mark.parametrize("drawer", DRAWERS)
@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_bars_leave_what_a_terminal_would_however_the_log_is_split(log, drawer, size):
    text = "".join(updates(drawer))
    lines = [line for at in range(0, len(text), size) for line in log.write(text[at : at + size])]
    expected = left_on_screen(text)
    if drawer == "by hand":  # until it is redrawn, nothing tells its first frame from printed lines
        expected[1:1] = ["first 0", "second 0"]
    assert lines + log.write(to_end=True) == expected


@pytest.mark.parametrize("drawer", DRAWERS)
def test_slow_bars_do_not_flood_either(log, drawer):
    pieces = updates(drawer)
    lines = [line for piece in pieces for line in log.write(piece) + log.write(after=60)] + log.write(to_end=True)
    expected, rest = left_on_screen("".join(pieces)), iter(lines)
    assert all(line in rest for line in expected if line)
    assert len(lines) <= len(expected) + 3


def test_bars_are_the_latest_output_and_a_message_soon_scrolls(log):
    assert log.write("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A") == []
    assert (log.write(after=60), log.chief.latest) == ([], "outer 0\ninner 1")
    log.write("\r       \r\n\r       \r\x1b[Amessage\n\router 1\n\rinner 2\x1b[A")
    assert (log.write(after=PATIENCE), log.chief.latest) == (["message"], "outer 1\ninner 2")


def test_a_print_among_bars_is_kept_whole(log):
    text = "\ra long outer bar\n\rinner bar\x1b[Aone\ntwo\n\router\n\rinner\x1b[A"
    assert log.write(text, to_end=True) == ["a long outer barone", "two", "outer", "inner"]


def test_printed_lines_cannot_be_erased(log):
    assert log.write("one\ntwo\n\x1b[9A\x1b[J\x1b[2J\x1b7\x1b(Bthree\n", to_end=True) == ["one", "two", "three"]


def test_noise_and_the_end_of_the_output_are_known_among_bars(log):
    bars = "\r  0%|    | 0/3 [00:00<?, ?it/s]\n\r 50%|##  | 1/2 [00:01<00:01,  1.00s/it, loss=0.5]\x1b[A"
    assert log.write(bars + NOISE + bars + f"\n{END_OF_OUTPUT}\n") == []
    assert log.chief.latest == "  0%|    | 0/3 [00:00<?, ?it/s]"
    assert log.write("Traceback\n", to_end=True) == ["  0%|    | 0/3 [00:00<?, ?it/s]"]


def test_a_hidden_cursor_holds_back_few_lines_and_not_for_long(log):
    lines = [f"line {number}" for number in range(3 * MAX_ROWS)]
    assert log.write("\x1b[?25l" + "\n".join(lines) + "\n") == lines[:-MAX_ROWS]
    assert log.write(after=PATIENCE) == lines[-MAX_ROWS:]


CONTROLS = ["\n", "\r", "\b", "\x1b", "\x07", "\x1b[?25l", "\x1b[?25h", "text", " "]
CONTROLS += [f"\x1b[{number}{kind}" for number in ("", 1, 2, 9999, 10**30) for kind in "ABCDEFGHJKm"]


@given(st.lists(st.lists(st.sampled_from(CONTROLS)).map("".join)))
def test_no_control_gets_through(pieces):
    rows = Rows(PATIENCE)
    lines = [line for now, piece in enumerate(pieces) for line in rows.write(piece, now / 2)]
    assert all(line.isprintable() for line in lines + rows.open)


def test_no_message_is_lost_among_bars_at_any_pace(log):
    out, dice = io.StringIO(), random.Random(0)
    for epoch in bar(out, 20, "epochs"):
        for batch in bar(out, 5, "batches", leave=False):
            message = f"<{epoch} {batch}>"
            print(message, file=out) if dice.random() < 0.5 else tqdm.write(message, file=out)
    text, lines = out.getvalue(), []
    while text:
        size = dice.randrange(1, 200)
        lines, text = lines + log.write(text[:size], after=dice.choice([0, 0.1, 5])), text[size:]
    shown = "\n".join(lines + log.write(to_end=True))
    assert all(shown.count(f"<{epoch} {batch}>") == 1 for epoch in range(20) for batch in range(5))


@pytest.mark.parametrize(("height", "bars"), [(50, 8), (12, 3), (6, 1)])
def test_the_display_has_a_line_for_each_bar_that_fits(height, bars):
    summary = Summary(workers=[Worker(0, "localhost")])
    latest = "\n".join(f"bar {number}" for number in range(20))
    lines = [line.plain for line in display_lines(summary, latest, 80, height, time.time())]
    assert [line for line in lines if line.startswith(">")] == [f"> bar {number}" for number in range(20 - bars, 20)]
    assert len(lines) < height
