"""What is shown of the chief's log."""

import pytest

from tflaunch.store.rows import MAX_LINE
from tflaunch.store.tail import CHUNK, MAX_BACKLOG
from tflaunch.ui.chief import MAX_HELD, ChiefOutput
from tflaunch.wire.messages import END_OF_OUTPUT

TRACEBACK = "Traceback (most recent call last):"
NOISE = """\
WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
I0000 00:00:1798190007.569298    5019 cpu_feature_guard.cc:227] This TensorFlow binary is optimized
To enable the following instructions: AVX2 FMA, in other operations, rebuild TensorFlow
E0000 00:00:1798190012.708024    5019 cuda_platform.cc:57] failed call to cuInit
=== Source Location Trace: ===
external/xla/xla/stream_executor/cuda/cuda_status.cc:50

2026-12-25 09:10:21.123456: I tensorflow/core/framework/local_rendezvous.cc:407] Local rendezvous is aborting
\t [[{{node IteratorGetNext}}]]
\t [[{{node CollectiveGatherV2}}]] [type.googleapis.com/tensorflow.DerivedStatus='']
2026-12-25 09:10:21.123457: W tensorflow/core/grappler/optimizers/data/auto_shard.cc:553] Found: name: "A"
op: "TensorSliceDataset"
input: "Placeholder/_0"
attr {
  key: "Toutput_types"
}

\r1/8 ━━━ 2s - loss: 0.5I0000 00:00:1798190012.708024    5019 device_compiler.h:196] Compiled cluster
"""


class Log:
    def __init__(self, folder, raw=False):
        self.path = folder / "logs/attempt-0/rank-0.log"
        self.path.parent.mkdir(parents=True)
        self.chief = ChiefOutput(folder, 0, raw)

    def write(self, data, **options):
        with self.path.open("ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        return flat(self.chief.read(**options))


def flat(pieces):
    return [line for piece in pieces for line in ([f"<{piece}>"] if isinstance(piece, str) else piece)]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def test_a_missing_log_is_empty(log):
    assert flat(log.chief.read(to_end=True)) == log.chief.recent() == []


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"abcdef\rXY", "XYcdef"),
        (b"abc\b\bX", "aXc"),
        (b"windows\r", "windows"),
        (b"a long one\r\x1b[Kshort", "short"),
        (b"\x1b]0;title\x1b\\\x1b[2J\x07text\tand tab  ", "text\tand tab  "),
        (b"bad \xff byte", "bad \ufffd byte"),
        (("\r\x1b[1m1/2\x1b[0m ━ 10s" + "\b" * 9 + "\r\x1b[1m2/2\x1b[0m ━ 0s ").encode(), "2/2 ━ 0s"),
    ],
)
def test_lines_read_as_on_a_terminal_however_they_are_split(log, data, line):
    data += b"\nnext\n"
    assert log.write(data) == [line, "next"]
    assert [shown for byte in data for shown in log.write(bytes([byte]))] == [line, "next"]


def test_an_unfinished_line_is_the_latest_output_until_the_end(log):
    assert log.write("one\n\r1/3\r2/3") == ["one"]
    assert log.chief.latest == "2/3"
    assert log.write("", to_end=True) == ["2/3"]
    assert log.chief.latest == ""


def test_long_lines_are_cut(log):
    assert log.write("x" * 3 * CHUNK + "\nnext\n", to_end=True) == ["x" * MAX_LINE + " [line cut]", "next"]


def test_a_gigabyte_is_skipped_and_the_last_lines_are_shown(log):
    with log.path.open("wb") as file:
        file.write(b"first\n")
        file.truncate(1 << 30)
    first, remark, *rest = log.write("\nnext to last\nlast\n")
    assert (first, rest) == ("first", ["next to last", "last"])
    assert remark == f"<skipped 1024 MiB of output; all of it is in {log.path}>"


def test_a_flood_that_ends_in_an_error_hides_the_traceback(log):
    shown = log.write(("x" * 99 + "\n") * (MAX_BACKLOG // 50) + f"last\n\n{END_OF_OUTPUT}\n{TRACEBACK}\n", to_end=True)
    assert shown[-1] == "last"
    assert len(shown) < 3 * CHUNK // 100


def test_noise_is_hidden_and_the_script_is_not(log):
    own = [
        "  indented",
        "",
        "train.py:3: UserWarning: careful",
        "I1225 09:10:21.123456 1403 train.py:12] logged through absl",
        "2026-12-25 09:10:21.123456: I am the script",
        "To enable the following instructions: ask",
        "F0000 00:00:1798190012.708024    5019 tensor.cc:57] Check failed",
    ]
    assert log.write(NOISE + "\n".join(own) + "\n" + NOISE + "end\n") == [*own, "end"]


@pytest.mark.parametrize("before", ["last", "last\n"])
def test_nothing_shows_from_the_marker_on(log, before):
    shown = log.write(before + "\n") + log.write(f"{END_OF_OUTPUT}\n{TRACEBACK}\nError")
    assert log.chief.latest == ""
    assert shown + log.write("more\n", to_end=True) == ["last"]


def test_a_handled_traceback_shows(log):
    assert log.write(f"{TRACEBACK}\nKeyError\n") == [TRACEBACK, "KeyError"]


def test_a_raw_run_holds_back_a_bounded_number_of_lines(tmp_path):
    log = Log(tmp_path, raw=True)
    assert log.write(f"before\n{TRACEBACK}\n" + "more\n" * 3 * MAX_HELD + "last", to_end=True) == ["before"]
    held = flat(log.chief.release())
    assert (held[0], held[-1], len(held)) == (TRACEBACK, "last", 2 * MAX_HELD + 1)
    assert held[MAX_HELD].startswith("<skipped 1,002 lines")
