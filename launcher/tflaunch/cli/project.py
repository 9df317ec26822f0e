"""`init`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tflaunch import text


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path()) -> None:
    """Write a commented cluster.yaml and the example workloads. Existing files are left as they are."""
    from tflaunch.store.examples import copy_examples

    for path, written in copy_examples(folder):
        print(text.printable(f"{'wrote' if written else 'kept '} {path}"))
    print("Next, in that folder: tflaunch up --workers 2 workloads/ionosphere.py")
