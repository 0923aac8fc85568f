"""The command that makes this machine a node: read the ticket, find the kernel, and serve it."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from .._protocol.channel import Channel, WrongKey, dial
from .._protocol.ticket import Ticket
from ..errors import NbddpError
from .agent import Agent

# The next address is tried if the last has not answered after this long.
_HEAD_START_SECONDS = 0.5
_LONGEST_TICKET = 2**16


def main(source: str) -> None:
    """`source` is the ticket's file, or - for standard input."""
    if sys.platform == "win32":
        sys.exit("nbddp: A node must run Linux or macOS. On Windows, join from WSL.")
    # With -m, Python looks first in the working folder, where a user's `random.py` would break torchrun.
    if sys.path[0] == os.getcwd() != str(Path(__file__).parents[2]):
        del sys.path[0]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up is to be ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _on_signal)
    try:
        ticket = _read_ticket(source)
        Agent(ticket, _find_kernel(ticket)).serve()
    except NbddpError as error:
        sys.exit(f"nbddp: {error}")


def _on_signal(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second must not cut the clean-up short.
    raise NbddpError(f"The node was told to end, by {signal.Signals(number).name}.")


def _read_ticket(source: str) -> Ticket:
    try:
        with contextlib.nullcontext(sys.stdin) if source == "-" else open(source) as file:
            if source != "-" and os.fstat(file.fileno()).st_mode & 0o077:
                raise NbddpError(f"Other users can read {source}, which has the group's key. Use `chmod 600` on it.")
            return Ticket.decode(file.readline(_LONGEST_TICKET))
    except OSError as error:
        raise NbddpError(
            f"{source} cannot be read: {error.strerror}. It exists while the notebook waits for its nodes. "
            "If this machine does not share that folder, copy the file here, or give it on standard input with `-`."
        ) from None
    except ValueError:
        what = "Standard input" if source == "-" else source
        raise NbddpError(f"{what} is not a ticket from `%ddp start --nnodes`.") from None


def _find_kernel(ticket: Ticket) -> Channel:
    """The kernel cannot know which of its addresses leads to it from here, and a wrong one may never answer."""
    # sshd says where the launcher came from.
    caller = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    untried = sorted(ticket.addresses, key=lambda address: address != caller)
    results: queue.SimpleQueue[tuple[str, Channel | OSError]] = queue.SimpleQueue()

    def attempt(address: str) -> None:
        try:
            results.put((address, dial((address, ticket.port), ticket.key)))
        except OSError as error:
            results.put((address, error))

    failures: list[tuple[str, OSError]] = []
    while len(failures) < len(ticket.addresses):
        if untried:
            threading.Thread(target=attempt, args=(untried.pop(0),), name="nbddp-dial", daemon=True).start()
        with contextlib.suppress(queue.Empty):
            address, result = results.get(timeout=_HEAD_START_SECONDS)
            if isinstance(result, Channel):
                return result
            failures.append((address, result))
    raise NbddpError(_why_not(failures, ticket.port))


def _why_not(failures: Sequence[tuple[str, OSError]], port: int) -> str:
    for _, error in failures:
        if isinstance(error, WrongKey):
            return f"The ticket was refused: {error}. Use the ticket of the notebook that is waiting now."
    return "\n".join(
        [
            f"The kernel cannot be reached at port {port}.",
            *(f"  {address}: {error.strerror or error}" for address, error in failures),
            "If it is still waiting, give it an address and a port that the firewall lets through: "
            "`--listen ADDRESS:PORT`.",
        ]
    )
