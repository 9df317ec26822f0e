"""Where the script is: the lines that lead to a call, and the item that each loop around them has reached."""

import ast
import functools
import linecache
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tflaunch.worker.core.frames import PACKAGE, is_user_file

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_THEIR_FRAMES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass(frozen=True)
class _Loop:
    counters: list[str]  # the variables that say which item it is at
    hints: list[str]  # for a loop without any: those that it has set on its way to the line
    is_comprehension: bool = False


@dataclass
class Place:
    lines: list[int] = field(default_factory=list)  # checksums of their text, which outlasts an edit elsewhere
    items: list[Any] = field(default_factory=list)
    in_loop: bool = False
    is_certain: bool = True  # false inside `while True` or a tuner's search, where one place holds many calls


def here() -> Place:
    place = Place()
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if is_user_file(path):
            place.lines.append(_checksum(linecache.getline(path, frame.f_lineno)))
        if not path.startswith(PACKAGE):
            for loop in _loops(path, frame.f_lineno, frame.f_code.co_name):
                _add_item(place, loop, frame)
        frame = frame.f_back
    return place


def lines_of(paths: Iterable[str]) -> set[int]:
    return {_checksum(line) for path in paths for line in linecache.getlines(path)}


def _checksum(line: str) -> int:
    return zlib.crc32(line.strip().encode(errors="replace"))


def _add_item(place: Place, loop: _Loop, frame: FrameType) -> None:
    variables = frame.f_locals
    if loop.is_comprehension and not all(name in variables for name in loop.counters):
        return  # it runs in a frame of its own, or only stands on the same line
    counters = [variables[name] for name in loop.counters if name in variables and name.strip("_")]
    place.in_loop = True
    place.is_certain &= bool(counters) and is_user_file(frame.f_code.co_filename)
    hints = [] if counters else [variables.get(name) for name in (*loop.counters, *loop.hints)]
    place.items += counters + [value for value in hints if isinstance(value, int | float | str)]


@functools.lru_cache(maxsize=16)
def _parse(path: str) -> ast.AST:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(linecache.getlines(path)))
        except (SyntaxError, ValueError):  # a compiled module names a source that is not Python
            return ast.Module([], [])


@functools.cache
def _loops(path: str, line: int, function: str) -> list[_Loop]:
    """Those around a line, within the function that it belongs to."""
    loops: list[_Loop] = []
    for node in _nodes_at(_parse(path), line):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and line >= node.body[0].lineno:
            loops.clear()
        elif isinstance(node, _COMPREHENSIONS):
            loops.append(_Loop(_names((part.target for part in node.generators), ast.Store), [], True))
        elif isinstance(node, ast.For | ast.While) and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0):
            if isinstance(node, ast.For):
                counters = _names([node.target], ast.Store)
            else:
                counters = [name for name in _names([node.test], ast.Load) if _counts(node, name)]
            loops.append(_Loop(counters, _names(node.body, ast.Store, before=line) if is_user_file(path) else []))
    # A lambda or a comprehension shares its line with the frame that called it, which reports the statement's loops.
    return [loop for loop in loops if loop.is_comprehension or function not in ("<lambda>", *_THEIR_FRAMES)]


def _counts(loop: ast.While, name: str) -> bool:
    """Whether the loop counts a variable up or down. One that holds a loss or a flag says nothing of the item."""
    steps = (node.target for node in ast.walk(loop) if isinstance(node, ast.AugAssign))
    return name in _names(steps, ast.Store)


def _nodes_at(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _nodes_at(child, line)


def _names(trees: Iterable[ast.AST], use: type, before: int = sys.maxsize) -> list[str]:
    names = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, use) and name.lineno < before))
