"""What torchrun runs for each rank: a small process that starts the rank, and stays to start its replacement.

When one of torchrun's processes fails, it kills all the others on the node, and their models with them.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .._process.supervisor import spawn_rank
from .._protocol.channel import dial
from .._protocol.process_messages import RankSpec
from .._protocol.ticket import Ticket


def main(ticket_file: str) -> None:
    ticket = Ticket.decode(Path(ticket_file).read_text())
    agent = dial((ticket.addresses[0], ticket.port), ticket.key)
    agent.send(dict(os.environ))
    with contextlib.suppress(EOFError):
        while isinstance(spec := agent.receive(), RankSpec):
            spawn_rank(spec, agent.send)
