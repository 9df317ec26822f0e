"""Running a notebook's cells in an IPython shell that has no prompt. It needs the `notebook` extra."""

import ast
import asyncio
import inspect
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt
from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from tflaunch.wire import notebooks
from tflaunch.worker.core import sources
from tflaunch.worker.core.frames import CELLS
from tflaunch.worker.core.runtime import run
from tflaunch.worker.files import commands
from tflaunch.worker.files.board import inside
from tflaunch.worker.startup.figures import Figures

_SCRIPTS = ("script", "sh", "bash", "perl", "ruby", "python", "python2", "python3", "pypy")  # cell magics
_LEFT_OUT = {
    "tensorboard": "it would start a server on each worker. Run `tensorboard` in a terminal",
    "tensorflow_version": "only Colab has it",
}


def execute(main: ModuleType, path: str) -> None:
    try:
        cells = notebooks.code_cells(sources.read_pinned(path))
    except ValueError as error:
        run.refuse(f"cannot run {os.path.basename(path)}: {error}")
    # As in Jupyter:
    os.chdir(os.path.dirname(path))
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    with inside.set(True):
        (home := run.scratch / f"ipython-{run.rank}").mkdir(exist_ok=True)
        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
        shell = Shell.instance(user_module=main, ipython_dir=str(home), config=config, display_pub_class=Figures)
    vars(main)["__file__"] = path  # by which checkpoints know the notebook's classes for the user's own
    shell.run_all(path, cells)


class Shell(InteractiveShell):
    """IPython's magics, with cells that run as a script's lines do: an error ends the run, and each has a name."""

    def run_all(self, path: str, cells: list[str]) -> None:
        self._path, self._cells, self._number, self._parts = path, cells, 0, 0
        for number, cell in enumerate(cells, 1):
            sources.register(notebooks.cell_name(path, number), cell)
        wrapt.register_post_import_hook(lambda _: self.enable_matplotlib(), "matplotlib.pyplot")
        # From a frame whose line is the cell's number, one worker can tell that another has passed it.
        lines = "\n".join(f"run({number})" for number in range(1, len(cells) + 1))
        with self.builtin_trap:
            exec(compile(lines, CELLS, "exec"), {"run": self._run_numbered})

    def _run_numbered(self, number: int) -> None:
        self._number = number
        self.display_pub.begin_cell(number)
        self.run_cell(self._cells[number - 1])

    def run_cell(self, raw_cell: str, *_: Any, **__: Any) -> None:
        """Magics such as %%capture call it too, with the rest of their cell."""
        name, whole = notebooks.cell_name(self._path, self._number), self._cells[self._number - 1].rstrip()
        if whole.endswith(raw_cell.strip()):
            skipped = whole.count("\n") - raw_cell.rstrip().count("\n")
        else:
            self._parts += 1
            name, skipped = f"{name}, part {self._parts}", 0
        source = "\n" * skipped + notebooks.as_python(raw_cell, self.transform_cell)
        sources.show_as(name, source)
        with self.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            tree = self.compile.ast_parse(source, name)
            if tree.body and isinstance(last := tree.body[-1], ast.Expr):
                is_quiet = DisplayHook.semicolon_at_end_of_expression(source)
                last.value = last.value if is_quiet else _shown(last.value)
            code = self.compile(tree, name, "exec")
        self.events.trigger("pre_execute")
        outcome = eval(code, self.user_ns)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(outcome)
        self.events.trigger("post_execute")  # which shows the open figures

    def show_value(self, value: object) -> None:
        if value is not None:
            display(value)

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """Magics such as %run would show an error and go on."""
        if error := (exc_tuple or sys.exc_info())[1]:
            raise error

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in _LEFT_OUT:
            return run.notice(f"%{magic_name} is left out: {_LEFT_OUT[magic_name]}", "info")
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        magic = partial(super().run_cell_magic, magic_name, line, cell)
        if magic_name == "time":  # IPython's own would hide the cell's lines and loops from checkpoints
            began = time.monotonic()
            self.run_cell(cell)
            print(f"Wall time: {time.monotonic() - began:.3g} s")
        elif magic_name in _SCRIPTS:
            self._run_script(magic, self.var_expand(line, 1), cell)
        else:
            return magic()

    def _run_script(self, magic: Callable[[], None], line: str, cell: str) -> None:
        """%%bash and its like. With an option such as --out, it sets variables."""

        def perform() -> dict[str, str]:
            before = dict(self.user_ns)
            magic()
            return {
                key: new for key, new in self.user_ns.items() if isinstance(new, str) and new is not before.get(key)
            }

        is_needed_again = "--" in line or commands.leaves_a_process(cell)
        self.user_ns.update(
            commands.once_per_host(f"{line}\n{cell}", perform, dict[str, str](), is_needed_again=is_needed_again)
        )

    def system(self, cmd: str) -> None:
        self.user_ns["_exit_code"] = commands.system(self.var_expand(cmd, depth=1))

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        output = commands.output_of(self.var_expand(cmd, depth=depth + 1))
        return SList(output.splitlines()) if split else LSString(output)

    def enable_matplotlib(self, gui: str | None = None) -> Any:
        """There is no window or widget to draw in, so each backend is the inline one."""
        return super().enable_matplotlib("inline")

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def init_virtualenv(self) -> None:
        """IPython would add the packages of the environment in which `up` was typed."""


def _shown(value: ast.expr) -> ast.expr:
    call = ast.parse("get_ipython().show_value()", mode="eval").body
    assert isinstance(call, ast.Call)
    for node in ast.walk(call):
        ast.copy_location(node, value)
    call.args = [value]
    return call
