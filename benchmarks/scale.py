"""What a group costs the kernel as it grows: real ranks on two loopback nodes, then simulated ones.

Simulated nodes and ranks share one process, speak the real protocol over a socket each, and run no code. In a busy
cell each plays back what a real rank sent. The kernel cannot tell them from real ones.
"""

import contextlib
import functools
import pickle
import sched
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from common import kernel, run_parts, seconds, show

from nbddp._process.crashes import CrashReport
from nbddp._protocol import messages as m
from nbddp._protocol import node_messages as n
from nbddp._protocol.channel import LOOPBACK, dial
from nbddp._protocol.connection import Connection
from nbddp._protocol.process_messages import Hello, RankEnded, RankStarted
from nbddp._protocol.ticket import Ticket, node_info

REAL, SIMULATED, ON_A_SIMULATED_NODE = (2, 8, 32), 512, 8
EMPTY_CELLS = 50
EMPTY = "%%ddp\npass"
BUSY = "%%ddp\nfor batch in torch.utils.data.DataLoader(range(100)):\n    time.sleep(0.05)"
RECORD = """
import gc
from nbddp._controller.rank_group import RankGroup
(group,) = [each for each in gc.get_objects() if type(each) is RankGroup]
link, tape = group.ranks[1]._connection, []
def on_message(link, message, stock=link.on_message):
    tape.append((time.monotonic(), message))
    stock(link, message)
link.on_message = on_message
"""


def measure(notebook, label, start):
    process = psutil.Process(notebook.pid)

    def cpu():
        return sum(process.cpu_times()[:2])

    before = process.memory_info().rss
    show(f"{label}: start", [seconds(start)])
    notebook.run(BUSY)
    used = cpu()
    show(f"{label}: empty cell", [1000 * seconds(notebook.run, EMPTY) for _ in range(EMPTY_CELLS)], "ms")
    show(f"{label}: kernel's CPU for an empty cell", [1000 * (cpu() - used) / EMPTY_CELLS], "ms")
    shares = []
    for _ in range(3):
        used, took = cpu(), seconds(notebook.run, BUSY)
        shares.append(100 * (cpu() - used) / took)
    show(f"{label}: kernel's CPU in a busy cell", shares, "% of a core")
    show(f"{label}: kernel's added memory", [(process.memory_info().rss - before) / 2**20], "MiB")


def starter(notebook, ranks):
    where = f"--hosts one,two --launcher 'env NODE={{host}}' --listen {LOOPBACK}"
    return lambda: notebook.run(f"%ddp start -n {ranks // 2} --devices cpu {where}")


def real():
    for ranks in REAL:
        with kernel(NBDDP_PREWARM="0") as notebook:
            measure(notebook, f"{ranks} ranks", starter(notebook, ranks))


def record():
    """What one of two real ranks sends in a busy cell, and when, and one answer of its about where it is."""
    with kernel(NBDDP_PREWARM="0") as notebook:
        starter(notebook, 2)()
        for cell in (RECORD, "%%ddp\ntime.sleep(2)", BUSY, BUSY):
            notebook.run(cell)
        tape = pickle.loads(notebook.value("__import__('pickle').dumps(tape)"))
    position = next(message for _, message in tape if isinstance(message, m.Position))
    *_, before, last = (at for at, (_, message) in enumerate(tape) if isinstance(message, m.Done))
    return pickle.dumps(([(when - tape[before][0], each) for when, each in tape[before + 1 : last + 1]], position))


def simulated():
    tape = record()
    with kernel(NBDDP_PREWARM="0") as notebook, contextlib.ExitStack() as stack:
        (notebook.folder / "tape").write_bytes(tape)
        nodes = SIMULATED // ON_A_SIMULATED_NODE

        def start():
            running = notebook.start(f"%ddp start -n {ON_A_SIMULATED_NODE} --nnodes {nodes} --listen {LOOPBACK}")
            ticket = shlex.split(running.wait_for("pipe it in").result.lines[1])[-1]
            command = [sys.executable, __file__, "--simulate", ticket, notebook.folder / "tape"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
            assert running.finish().error is None, running.result.traceback

        measure(notebook, f"{SIMULATED} simulated", start)
        notebook.run("%ddp stop")


class Simulation:
    """Nodes and ranks that only answer."""

    def __init__(self, ticket, tape):
        self.ticket = Ticket.decode(Path(ticket).read_text())
        self.tape, self.position = pickle.loads(Path(tape).read_bytes())
        everyone = range(SIMULATED)
        self.collectives = {name: replace(each, members=everyone) for name, each in self.position.collectives.items()}
        self.timetable = sched.scheduler()

    def run(self, nodes):
        info, hardware = node_info(), n.Hardware(str(torch.__version__), 0, False)
        for _ in range(nodes):
            agent = self.connect(self.as_agent)
            agent.post(info)
            agent.post(n.NodeResources(hardware, 1, (LOOPBACK,), "/", (), "/mirror"))
        while True:
            self.timetable.run(blocking=False)
            time.sleep(0.005)

    def connect(self, on_message):
        return Connection(dial((self.ticket.addresses[0], self.ticket.port), self.ticket.key), on_message)

    def as_agent(self, connection, message):
        match message:
            case n.Ping():
                connection.post(n.Pong(time.time()))
            case n.NodeQuery(serial, task):
                answers = {n.NodeTask.OPEN_STORE: 1, n.NodeTask.CONNECT: "lo", n.NodeTask.CHECK_FOLDER: True}
                connection.post(n.NodeAnswer(serial, answers.get(task)))
            case n.Start(node_rank=number, own=own):
                for rank in range(number * len(own), (number + 1) * len(own)):
                    connection.post(RankStarted(rank, rank + 1))
                    self.connect(functools.partial(self.as_rank, rank, connection)).post(Hello(rank, "", None))
            case n.Shutdown():
                connection.close()

    def as_rank(self, rank, agent, connection, message):
        match message:
            case m.Where(poll):
                connection.post(replace(self.position, poll=poll, collectives=self.collectives))
            case m.Request(serial, m.Execute(code)) if "DataLoader" in code:
                for delay, each in self.tape:
                    each = m.Done(serial, collectives=self.collectives) if isinstance(each, m.Done) else each
                    if not isinstance(each, m.Position):
                        self.timetable.enter(delay, 0, connection.post, (each,))
            case m.Request(serial, m.Inspect(compare=compare)):
                unchanged = m.Inspection(changes={key: {} for key in compare})
                connection.post(m.Done(serial, unchanged, collectives=self.collectives))
            case m.Request(serial, job) if not isinstance(job, m.Settle):
                connection.post(m.Done(serial, [], collectives=self.collectives))
            case m.Stop():
                connection.close()
                agent.post(RankEnded(rank, 0, time.time(), CrashReport()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--simulate"]:
        Simulation(*sys.argv[2:]).run(SIMULATED // ON_A_SIMULATED_NODE)
    else:
        run_parts(real, simulated)
