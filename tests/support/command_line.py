"""Commands that start no run, called without the cost of a new interpreter."""

import io
import os
import signal
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest import mock

from tflaunch.__main__ import main


def call(lab, *args, code=0, env=()):
    """As `lab.run`."""
    output, ended = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), 0
    with ExitStack() as stack, redirect_stdout(output), redirect_stderr(output):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(os.chdir, os.getcwd())
        stack.enter_context(mock.patch.dict(os.environ, lab.env | dict(env), clear=True))
        stack.enter_context(mock.patch.object(sys, "argv", ["tflaunch", *map(str, args)]))
        os.chdir(lab.project)
        try:
            main()
        except SystemExit as leaving:
            ended = leaving.code
    printed = output.buffer.getvalue().decode()
    assert ended == code, printed
    return printed
