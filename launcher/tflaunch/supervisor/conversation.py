"""Asking several hosts a series of questions without blocking the loop."""

from collections.abc import Generator, Mapping
from typing import TypeVar

from tflaunch.supervisor.connection import Connection
from tflaunch.wire.messages import Answer, Question

Result = TypeVar("Result")
Steps = Generator[dict[str, Question], dict[str, Answer], Result]


class Conversation:
    """Drives steps that each send orders to some hosts and wait for all replies. No orders means "ask me again"."""

    def __init__(self, steps: Steps[None], hosts: Mapping[str, Connection], attempt: int) -> None:
        self._steps, self._hosts, self._attempt = steps, hosts, attempt
        self._awaited: set[str] = set()
        self._replies: dict[str, Answer] | None = None
        self.is_over = False

    def advance(self) -> None:
        if self._awaited or self.is_over:
            return
        try:
            orders = next(self._steps) if self._replies is None else self._steps.send(self._replies)
        except StopIteration:
            self.is_over = True
            return
        self._awaited, self._replies = set(orders), {}
        for name, order in orders.items():
            self._hosts[name].send(order)

    def hear(self, host: str, reply: Answer) -> None:
        if reply["attempt"] == self._attempt and host in self._awaited and self._replies is not None:
            self._awaited.remove(host)
            self._replies[host] = reply

    def forget(self, host: str) -> None:
        """If the steps cannot do without the host, the policy ends the attempt before they go on."""
        self._awaited.discard(host)
