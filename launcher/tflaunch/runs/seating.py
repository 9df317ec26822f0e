"""Dividing hosts among runs that go side by side. A seat is one worker's GPU and cores."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tflaunch import text
from tflaunch.config import placement
from tflaunch.config.run import HostConfig, RunConfig, Share
from tflaunch.runs.visiting import Found

MEMORY_OF_A_WORKER = 2**30  # TensorFlow alone takes over half of it


def capacity(host: HostConfig, found: Found, cores: int | None) -> int:
    """How many workers a host has room for: one for each GPU, or else for each core."""
    by_cores = found.machine.cores // (cores or 1)
    by_memory = by_cores if found.memory is None else found.memory // MEMORY_OF_A_WORKER
    return host.workers or len(placement.usable_gpus(host, found.machine)) or max(1, min(by_cores, by_memory))


class Seating:
    """
    seating = Seating(hosts, found, wanted=4, cores=None)
    if hosts := seating.take(workers=2, cores=None): ...; seating.give_back(hosts)
    """

    def __init__(self, hosts: Sequence[HostConfig], found: Mapping[str, Found], wanted: int, cores: int | None) -> None:
        self._hosts, self._cores = {host.name: host for host in hosts}, cores
        self._seats: dict[str, list[Share]] = {}
        self._taken: dict[str, list[Share]] = {name: [] for name in self._hosts}
        self.lost = {name for name in self._hosts if name not in found}
        self.warnings: list[str] = []
        regular = [name for name in found if not self._hosts[name].spare] or list(found)
        places = [(self._rank(name, found[name], index), name) for name in regular for index in range(wanted)]
        self._counts = Counter(name for _, name in sorted(places, key=lambda place: place[0])[:wanted])
        for name, one in found.items():
            self.admit(name, one)
            if (count := self._counts[name]) > (room := capacity(self._hosts[name], one, cores)):
                self.warnings.append(f"{name} has room for {text.plural(room, 'worker')}, and {count} share it")

    def _rank(self, name: str, found: Found, index: int) -> tuple[int, float]:
        """GPUs are dealt round first, then cores, and only then is either shared."""
        host = self._hosts[name]
        if index >= (room := capacity(host, found, self._cores)):
            return 2, (index + 1) / room
        return not placement.usable_gpus(host, found.machine), index

    def admit(self, name: str, found: Found) -> None:
        """A host that was dealt no seat stands in for one that is lost."""
        host = self._hosts[name]
        count = self._counts[name] or min(capacity(host, found, self._cores), max(self._counts.values()))
        self._seats[name] = placement.divide(host, found.machine, count, self._cores)
        if name in self.lost and not host.spare:  # it may have been missing when the seats were dealt
            self._counts[name] = count
        self.lost.discard(name)

    def _usable(self, without: Iterable[str] = ()) -> list[str]:
        gone = self.lost.union(without)
        up = [name for name in self._hosts if name not in gone]
        stand_ins = [name for name in up if name not in self._counts][: len(gone & self._counts.keys())]
        return [name for name in up if name in self._counts] + stand_ins

    @property
    def hosts_in_use(self) -> int:
        return len(self._usable())

    def size(self, without: Iterable[str] = ()) -> int:
        """The seats that are not lost, taken or not."""
        return sum(len(self._seats[name]) for name in self._usable(without))

    def _free(self, name: str) -> list[Share]:
        free = list(self._seats[name])
        for taken in self._taken[name]:
            if free:  # a run of an earlier command may have a seat that this one has not laid out
                free.remove(next((seat for seat in free if _is_part(taken, seat)), free[-1]))
        return free

    def take(self, workers: int, cores: int | None) -> list[HostConfig] | None:
        """A run's hosts, as few and as idle as can be. None while too few seats are free."""
        free, hosts = {name: self._free(name) for name in self._usable()}, []
        if sum(map(len, free.values())) < workers:
            return None
        for name in sorted(free, key=lambda name: (-min(workers, len(free[name])), len(self._taken[name]))):
            if seats := free[name][:workers]:
                seats = [replace(seat, threads=cores or seat.threads, cpus=seat.cpus[:cores]) for seat in seats]
                hosts.append(replace(self._hosts[name], workers=len(seats), seats=seats, spare=False))
                workers -= len(seats)
        self.occupy(hosts)
        return hosts

    def first_seat(self) -> HostConfig | None:
        """For a process that idles while the others work, and so takes none. It may use all of its host's cores."""
        for name in self._usable():
            seat = replace(self._seats[name][0], cpus=[], threads=sum(one.threads for one in self._seats[name]))
            return replace(self._hosts[name], workers=1, seats=[seat], spare=False)
        return None

    def occupy(self, hosts: Iterable[HostConfig]) -> None:
        for host in hosts:
            self._taken.setdefault(host.name, []).extend(host.seats)

    def give_back(self, hosts: Iterable[HostConfig]) -> None:
        for host in hosts:
            for seat in host.seats:
                self._taken[host.name].remove(seat)


def _is_part(taken: Share, seat: Share) -> bool:
    return taken.gpu == seat.gpu and set(taken.cpus) <= set(seat.cpus)


def seated(config: RunConfig, hosts: list[HostConfig]) -> RunConfig:
    """A run on one host talks over loopback, and leaves the range that the firewall lets through to the others."""
    return replace(config, hosts=hosts, ports=config.ports if len(hosts) > 1 else None)
