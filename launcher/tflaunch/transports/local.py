"""An agent on this machine, under tflaunch's own interpreter."""

import sys


def command() -> list[str]:
    return [sys.executable, "-m", "tflaunch.agent"]
