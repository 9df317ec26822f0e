"""The fence around a port, as root and as an ordinary user, to whom recent kernels refuse a packet filter."""

import subprocess
import sys

import pytest

PROGRAM = """
    import os, socket, sys
    from tflaunch import fence

    user, family, peers = int(sys.argv[1]), getattr(socket, sys.argv[2]), sys.argv[3:]
    listener = socket.create_server(("", 2222), family=family, dualstack_ipv6=family == socket.AF_INET6)
    if not os.fork():
        os.setuid(user)
        fence.ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as a process that this user had started
        os._exit(not fence.close(2222, peers))
    assert os.wait()[1] == 0
    socket.create_connection(("127.0.0.1", 2222), 5)
    print("fenced", flush=True)
    sys.stdin.read()
"""
KNOCK = "import socket, sys; socket.create_connection((sys.argv[1], 2222), 1)"


@pytest.mark.parametrize("user", [0, 1000])
def test_only_peers_get_through(lab, hosts, user):
    script, (own, peer, stranger) = lab.write("listen.py", PROGRAM), hosts.names[:3]

    def gets_through(name):
        lab.prefix = hosts.inside(name)
        return lab.start("-c", KNOCK, hosts.address(own), program=sys.executable).wait() == 0

    for family, peers in [
        ("AF_INET6", [hosts.address(peer), "fd00::1"]),
        ("AF_INET", [hosts.address(peer)]),
        ("AF_INET6", []),
    ]:
        lab.prefix = hosts.inside(own)
        server = lab.start(script, user, family, *peers, program=sys.executable, stdin=subprocess.PIPE)
        assert server.stdout.readline() == "fenced\n", server.communicate()
        assert (gets_through(peer), gets_through(stranger)) == (bool(peers), False)
        lab.finish(server)
