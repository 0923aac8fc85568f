"""A child of ours that is talked to over a channel: the fork server, or torchrun's process on a node."""

from __future__ import annotations

import os
import socket
import subprocess

from .._protocol.channel import Channel
from . import crashes, temp_folders
from .interpreter import hash_seed, start_python


class Service:
    """Runs `module.main(the descriptor of its end of the channel, *args)`. It never outlives this process."""

    def __init__(self, module: str, *args: str) -> None:
        self._reaper = temp_folders.reaper()
        self._log = temp_folders.current().disk / f"{module.rpartition('.')[2]}.log"
        ours, theirs = socket.socketpair()
        with theirs, open(self._log, "wb") as log:
            environment = os.environ | {"PYTHONHASHSEED": hash_seed()}
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": environment}
            self.process = start_python(module, str(theirs.fileno()), *args, pass_fds=[theirs.fileno()], **options)
        self.leader, self.channel = self._reaper.watch(self.process.pid), Channel(ours)

    def last_words(self, name: str) -> str:
        """Once its channel has ended: wait for its exit, and describe that."""
        lines = [f"{name} {crashes.ending(self.process.wait())}."]
        self._reaper.forget(self.leader)
        return "\n".join(lines + crashes.quoted(crashes.read_end(self._log, 4000)))
