"""A file that changes while `fetch` reads it."""

import os

import pytest

from tflaunch.agent.fetching import steady_chunks
from tflaunch.store import transfer

DATA = b"a" * (2 * transfer.CHUNK + 5)


@pytest.mark.parametrize(
    ("mode", "written", "arrives"),
    [("ab", b"", True), ("ab", b"more", True), ("r+b", b"b" * len(DATA), False), ("wb", b"short", False)],
    ids=["unchanged", "grown", "rewritten", "cut"],
)
def test_it_arrives_as_it_was_or_not_at_all(tmp_path, mode, written, arrives):
    (source := tmp_path / "source").write_bytes(DATA)
    os.utime(source, (0, 0))
    with open(source, "rb") as file:
        chunks = filter(None, steady_chunks(file, os.fstat(file.fileno()), "target"))
        transfer.receive(tmp_path, next(chunks))
        with open(source, mode) as writer:
            writer.write(written)
        for chunk in chunks:
            transfer.receive(tmp_path, chunk)
    assert [path.read_bytes() for path in tmp_path.glob("target")] == [DATA] * arrives
