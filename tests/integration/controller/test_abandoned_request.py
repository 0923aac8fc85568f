"""An error from a signal's handler ends the wait for a request, but not the request."""

import asyncio
import os
import signal

import pytest
from harness import eventually

import nbddp
from nbddp._protocol import event_loop


@pytest.fixture
def failing_handler():
    previous = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    yield
    signal.signal(signal.SIGUSR1, previous)


def test_the_next_request_waits_for_it_and_both_end(failing_handler):
    with nbddp.Group(1) as group:
        group.push(word="old")
        with pytest.raises(ZeroDivisionError):
            group.execute(f"import os, time\nos.kill({os.getpid()}, {signal.SIGUSR1:d})\ntime.sleep(2)\nword = 'new'")
        assert group.pull("word") == "new"
        assert eventually(lambda: not asyncio.all_tasks(event_loop.get()), 10)
        assert group.run(nbddp.reduce, (1,)) == [1]
