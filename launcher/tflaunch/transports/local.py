"""An agent on this machine, under tflaunch's own interpreter."""

import sys

from tflaunch.transports.link import Loss, Route


def route() -> Route:
    return Route(
        [sys.executable, "-m", "tflaunch.agent"], lambda errors, code: Loss(f"its agent ended with status {code}")
    )
