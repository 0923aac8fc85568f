"""Who can reach a group, and what they can learn."""

import contextlib
import pickle
import queue
import socket
import struct
import threading

import psutil
import pytest

import nbddp
from nbddp._protocol.channel import LOOPBACK, dial
from nbddp._protocol.connection import Listener

KEY = b"k" * 32


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def framed(message):
    body = pickle.dumps(message)
    return struct.pack("!2Q", 1, len(body)) + body


@pytest.fixture
def listener():
    channels = queue.SimpleQueue()
    with contextlib.closing(Listener(KEY, channels.put)) as listener:
        listener.channels = channels
        yield listener


def test_strangers_are_never_unpickled_and_hold_nobody_up(listener, tmp_path):
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(listener.address)) for _ in range(300)]
        strangers[-1].sendall(framed(Trap(tmp_path / "sprung")) * 3)
        strangers[-2].sendall(b"GET /")
        strangers[-3].close()
        with pytest.raises(ConnectionError):
            dial(listener.address, b"another key")
        ours = stack.enter_context(contextlib.closing(dial(listener.address, KEY)))
        theirs = stack.enter_context(contextlib.closing(listener.channels.get(timeout=30)))
        ours.send(["hello", pickle.PickleBuffer(bytearray(2**17))])
        assert theirs.receive() == ["hello", bytearray(2**17)]
    assert listener.channels.empty() and not (tmp_path / "sprung").exists()


def test_a_rank_does_not_trust_a_listener_that_echoes_its_proof():
    def impostor(server):
        with server.accept()[0] as peer:
            peer.sendall(bytes(32))
            peer.sendall(peer.recv(64, socket.MSG_WAITALL)[32:])

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=impostor, args=(server,), daemon=True).start()
        with pytest.raises(ConnectionError):
            dial(server.getsockname(), KEY)


def test_a_group_listens_on_loopback_only_and_outlives_stray_connections():
    with nbddp.Group(2) as group, contextlib.ExitStack() as stack:
        pids = {psutil.Process().pid, *group.pids}
        ports = [c.laddr for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
        assert ports and {address.ip for address in ports} == {LOOPBACK}
        for address in ports:
            stack.enter_context(socket.create_connection(address))
            with socket.create_connection(address) as stray:
                stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert group.run(nbddp.reduce, (1,)) == [2, 2]
        with pytest.raises(nbddp.RankError, match="keep their variables"):
            group.run(lambda: 1 / 0)
        assert group.run(nbddp.reduce, (1,)) == [2, 2]


@pytest.mark.parametrize("method", ["template", "spawn"])
def test_the_key_is_in_no_argument_variable_or_repr(monkeypatch, method):
    monkeypatch.setenv("NBDDP_START", method)
    with nbddp.Group(1) as group:
        spec = group._controller.group.hosts._supervisor._running[0][0]
        rank = psutil.Process(group.pids[0])
        visible = repr([rank.cmdline(), rank.environ(), group.run(lambda: dict(__import__("os").environ)), spec])
    assert spec.key.hex() not in visible and repr(spec.key)[2:-1] not in visible
