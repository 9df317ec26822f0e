"""Tell TensorFlow's own log lines from a script's."""

import re

# Only C++ sources count, since a script may log through absl in the same format. Fatal lines explain a crash, and stay.
_SOURCE = r"\S+\.(?:cc|cpp|c|h):\d+"
_HEAD = re.compile(
    # A log line that lands on an unfinished bar of Keras or tqdm takes the bar with it, which is then drawn again.
    r"(?: *\d+/(?:\d+|Unknown) .*?|.*? \[[\d:]+[<,][^\]]*\] *)?"
    rf"(?:[IWE]\d{{4}} \d\d:\d\d:\d+\.\d+ +\d+ {_SOURCE}\]"
    rf"|\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+: [IWE] {_SOURCE}\]"
    r"|WARNING: All log messages before absl::InitializeLog\(\))"
)
_SEQUEL = re.compile(
    r"To enable the following instructions: |Skipping registering GPU devices|\t \[\[.*\]$"
    r"|Additional GRPC error information|:[A-Z_]+:|The error could be from a previous operation"
)
# The first line of a block within a message, and the lines that may follow it up to an empty one.
_BLOCKS = (
    (re.compile(r"=== Source Location Trace: ===\s*$"), re.compile(rf"{_SOURCE}$")),
    (re.compile(r'op: "\w+"$'), re.compile(r'input: "|\w+ \{$|\}$|  ')),
)


class NoiseFilter:
    def __init__(self) -> None:
        self._in_message = False
        self._block: re.Pattern[str] | None = None

    def hides(self, line: str) -> bool:
        """Whether this line, the next of the log, is TensorFlow's."""
        if self._block and (not line or self._block.match(line)):
            self._block = self._block if line else None
            return True
        self._block = None
        if self._in_message:
            self._block = next((body for first, body in _BLOCKS if first.match(line)), None)
            if self._block or _SEQUEL.match(line):
                return True
        self._in_message = _HEAD.match(line) is not None
        return self._in_message
