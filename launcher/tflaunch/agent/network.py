"""Finding this host's addresses, and trying those of its peers on the very ports that the workers will use."""

import fcntl
import ipaddress
import os
import selectors
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tflaunch.wire.channel import Poller

DIAL_TIME = 2.5
_SIOCGIFADDR = 0x8915


def addresses() -> list[str]:
    """The likeliest first. A host's own name is no guide: it often resolves to 127.0.1.1."""
    found = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found.append(socket.inet_ntoa(answer[20:24]))
    with suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found += [str(ipaddress.ip_address(int(line[:32], 16))) for line in lines]
    parsed = [ipaddress.ip_address(address.partition("%")[0]) for address in found]
    usable = [str(address) for address in parsed if not (address.is_loopback or address.is_link_local)]
    return list(dict.fromkeys([*usable, "127.0.0.1"]))  # loopback serves two entries that are one machine


def listen(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=1024)
    listener.setblocking(False)
    return listener


class TokenServer:
    """Answers with a token, since two hosts can own the same private address. It reads nothing."""

    def __init__(self, poller: Poller, port: int, token: str) -> None:
        self._poller, self._token = poller, token.encode()
        self._socket = listen(port)
        poller.watch(self._socket.fileno(), selectors.EVENT_READ, self._answer)

    def _answer(self) -> None:
        with suppress(OSError):
            connection, peer = self._socket.accept()
            with connection:
                connection.send(b"%s %s" % (self._token, peer[0].removeprefix("::ffff:").encode()))

    def close(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._socket.close()


def dial(targets: list[tuple[str, int, str]]) -> list[str | None]:
    """For each address, port and token: the address under which the peer saw us, if it answered."""
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(lambda target: _dial(*target), targets))


def _dial(address: str, port: int, token: str) -> str | None:
    with suppress(OSError, UnicodeError), socket.create_connection((address, port), DIAL_TIME) as connection:
        answer, _, seen_as = connection.recv(200).decode().partition(" ")
        return seen_as if answer == token else None
    return None
