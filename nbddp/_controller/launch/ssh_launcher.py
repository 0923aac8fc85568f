"""Start a node's agent through the user's launcher.

ssh hands its command to a shell, while srun runs it as it is. The one word `sh` means the same to both,
so that is the command, and all else goes to its standard input. The key is then in no argument either.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from ..._process import crashes, temp_folders
from ..._process.interpreter import start_apart
from ..._process.process_tree import end_gently
from ..._protocol.ticket import Ticket
from ...errors import NbddpError

_NOT_INSTALLED = 97
_SCRIPT = """
tried=
for python in {python} python3 python; do
    if error=$("$python" -c 'import nbddp.__main__' 2>&1 </dev/null); then
        exec "$python" -m nbddp join - <<'END'
{ticket}
END
    fi
    tried="$tried$python: $(printf '%s\\n' "$error" | tail -n 1)
"
done
printf '%s' "$tried"
exit {not_installed}
"""


class Launcher:
    """One running launcher, whose output goes to `log`."""

    def __init__(self, host: str, prefix: list[str], ticket: Ticket, log: Path) -> None:
        self.host, self._prefix, self._log, self._secret = host, prefix, log, ticket.encode()
        self.exitcode: Future[int] = Future()
        self.reaper = temp_folders.reaper()
        try:
            # With no terminal, ssh fails at once where it would ask for a password.
            with open(log, "wb") as file:
                self._process = start_apart([*prefix, "sh"], stdin=subprocess.PIPE, stdout=file, stderr=file)
        except OSError as error:
            raise NbddpError(
                f"The launcher for {host} could not be run: `{prefix[0]}`: {error.strerror}.\n"
                "Install it on the kernel's machine, or choose another with `--launcher`."
            ) from None
        self.leader = self.reaper.watch(self._process.pid, gently=True)
        threading.Thread(target=self._run, name="nbddp-launcher", daemon=True).start()

    def why_it_ended(self) -> str:
        """For a launcher that ended before its node had joined."""
        code = self.exitcode.result()
        if code == _NOT_INSTALLED:
            first = f"nbddp is not installed on {self.host}. These Pythons were tried:"
            advice = f"Install it there for {sys.executable}, or for the `python3` that the launcher finds."
        else:
            first = f"The launcher for {self.host} {crashes.ending(code)} before the node had joined."
            advice = "" if "nbddp: " in "".join(self.output()) else self.advice()
        return "\n".join(filter(None, [first, *self.output(), advice]))

    def advice(self) -> str:
        command = shlex.join([*self._prefix, "sh"])
        return f"`echo hostname | {command}` must print the host's name, without asking anything."

    def output(self) -> list[str]:
        # A launcher that makes a terminal, as `ssh -tt` does, echoes its input.
        return crashes.quoted(crashes.read_end(self._log).replace(self._secret, "<ticket>"), 20)

    def last_words(self) -> list[str]:
        """For a node that is lost."""
        return (
            [f"Its launcher {crashes.ending(self.exitcode.result())}.", *self.output()] if self.exitcode.done() else []
        )

    def _run(self) -> None:
        script = _SCRIPT.format(python=shlex.quote(sys.executable), ticket=self._secret, not_installed=_NOT_INSTALLED)
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin:
            self._process.stdin.write(os.fsencode(script))
        self.exitcode.set_result(self._process.wait())


def end_launchers(launchers: Sequence[Launcher], seconds: float) -> None:
    """End those that have not ended by themselves after `seconds`, and all that they started on this machine."""
    end_gently([launcher.leader for launcher in launchers], seconds)
    for launcher in launchers:
        launcher.reaper.forget(launcher.leader)
