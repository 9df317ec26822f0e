"""How hosts are divided among runs that go side by side."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tflaunch.config.placement import Machine
from tflaunch.config.run import HostConfig
from tflaunch.runs.seating import Seating, capacity
from tflaunch.runs.visiting import Found


def found(cores, gpus=0, memory=None):
    return Found(Machine(list(range(cores)), cores, list(map(str, range(gpus)))), memory)


def seating(machines, wanted, cores=None, spare=()):
    return Seating([HostConfig(name, "python", spare=name in spare) for name in machines], machines, wanted, cores)


def places(hosts):
    return [(host.name, seat.gpu, seat.cpus) for host in hosts for seat in host.seats]


def test_room_is_a_gpu_each_or_else_cores_and_memory():
    host = HostConfig("a", "python")
    assert [capacity(host, found(8, 2), None), capacity(host, found(8), None), capacity(host, found(8), 3)] == [2, 8, 2]
    assert capacity(host, found(64, memory=3 * 2**30), None) == 3 and capacity(host, found(2, memory=0), 4) == 1
    assert capacity(HostConfig("a", "python", gpus=[]), found(8, 2), None) == 8
    assert capacity(HostConfig("a", "python", workers=5), found(8, 2), None) == 5


def test_gpus_are_dealt_before_cores_and_sharing_is_told():
    seats = seating({"cpu": found(4), "gpu": found(4, 2)}, 3)
    taken = [places(seats.take(1, None)) for _ in range(3)]
    assert taken == [[("cpu", None, [0, 1, 2, 3])], [("gpu", "0", [0, 1])], [("gpu", "1", [2, 3])]]
    assert seats.take(1, None) is None and not seats.warnings
    assert seating({"gpu": found(4, 2)}, 3).warnings == ["gpu has room for 2 workers, and 3 share it"]


def test_a_run_of_several_workers_keeps_to_one_host_where_it_can():
    seats = seating({"a": found(4), "b": found(4)}, 4, cores=2)
    assert places(seats.take(1, 1)) == [("a", None, [0])]
    assert places(seats.take(2, 2)) == [("b", None, [0, 1]), ("b", None, [2, 3])]
    assert places(seats.take(1, 2)) == [("a", None, [2, 3])]


def test_a_spare_has_seats_only_while_a_host_is_lost():
    seats = seating({"a": found(2), "b": found(2), "c": found(2)}, 2, spare=["c"])
    assert [seats.take(1, None)[0].name for _ in range(2)] == ["a", "b"] and seats.take(1, None) is None
    seats.lost.add("a")
    hosts = seats.take(1, None)
    assert (hosts[0].name, hosts[0].spare, seats.size(), seats.size(without=["b"])) == ("c", False, 2, 1)
    seats.give_back(hosts)
    seats.admit("a", found(2))
    assert seats.take(1, None) is None


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.integers(4, 12), st.integers(0, 4)), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=30),
)
def test_no_two_workers_have_one_gpu_or_core(sizes, turns):
    machines = {f"h{index}": found(*size) for index, size in enumerate(sizes)}
    room = sum(capacity(HostConfig(name, "python"), one, None) for name, one in machines.items())
    seats, live = seating(machines, room), []
    for workers, ends_one in turns:
        if ends_one and live:
            seats.give_back(live.pop(0))
        has_room = sum(len(places(hosts)) for hosts in live) + workers <= room
        hosts = seats.take(workers, None)
        assert bool(hosts) == has_room
        live += [hosts] if hosts else []
        every = [place for hosts in live for place in places(hosts)]
        used = [(name, "gpu", gpu) for name, gpu, _ in every if gpu] + [
            (name, cpu) for name, _, cpus in every for cpu in cpus
        ]
        assert len(used) == len(set(used))
