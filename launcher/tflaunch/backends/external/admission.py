"""Who may join rank 0: whoever knows the run's secret, or, without one, whoever calls from a host of TF_CONFIG."""

import hmac
import math
import os
import socket
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tflaunch.config.run import JOIN_SECRET_VARIABLE
from tflaunch.errors import UsageError

MIN_SECRET_LENGTH = 16  # whoever sees one proof can try guesses at leisure
FRESH_TIME = 1.0
LOOKUPS = 16


def take_secret() -> str:
    """It leaves the environment, so that no script can print it."""
    secret = os.environ.pop(JOIN_SECRET_VARIABLE, "").strip()
    if 0 < len(secret) < MIN_SECRET_LENGTH:
        raise UsageError(f"{JOIN_SECRET_VARIABLE} needs {MIN_SECRET_LENGTH} or more characters. Use a random text.")
    return secret


def proof(secret: str, challenge: str) -> str:
    return hmac.new(os.fsencode(secret), challenge.encode(errors="replace"), "sha256").hexdigest()


def plain(address: str) -> str:
    """Without what a dual-stack socket, or a link's scope, adds to it."""
    return address.removeprefix("::ffff:").partition("%")[0]


class Addresses:
    """Those of some hosts, kept fresh in the background. A pod's name may resolve late, and later to another."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(LOOKUPS)
        self._asked: dict[str, Future[list[str]]] = {}
        self._answered_at: dict[str, float] = {}
        self.of: dict[str, list[str]] = {}

    def refresh(self, hosts: Iterable[str]) -> None:
        now, wanted = time.monotonic(), set(hosts)
        for host in [host for host, asked in self._asked.items() if asked.done()]:
            self.of[host], self._answered_at[host] = self._asked.pop(host).result(), now
        self.of = {host: found for host, found in self.of.items() if host in wanted}
        for host in wanted - self._asked.keys():
            if now - self._answered_at.get(host, -math.inf) > FRESH_TIME:
                self._asked[host] = self._pool.submit(_resolve, host)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _resolve(host: str) -> list[str]:
    try:
        return [plain(str(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []
