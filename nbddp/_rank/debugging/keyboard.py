"""Read a line from the user, who types it in the notebook."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable

from ..._compat import stdlib_process
from ..._protocol.keyboard_messages import LeftDebugger, Prompt, PromptKind, Typed
from ...errors import NbddpError


class Keyboard:
    """`before_prompt` sends the output so far, and raises if the request is being stopped."""

    def __init__(self, send: Callable[[object], None], before_prompt: Callable[[], None]) -> None:
        self._send, self._before_prompt = send, before_prompt
        # The rank's, since its children have no keyboard.
        self.pid = 0
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._answers: queue.SimpleQueue[Typed] = queue.SimpleQueue()
        self.hear = self._answers.put
        # The request that is under way, or 0.
        self.serial = 0

    def input(self, prompt: object = "") -> str:
        return self.read(PromptKind.INPUT, str(prompt))

    def getpass(self, prompt: str = "Password: ", *_: object, **__: object) -> str:
        return self.read(PromptKind.PASSWORD, str(prompt))

    def read(self, kind: PromptKind, prompt: str, shown: str = "") -> str:
        """`shown` is output that goes with the prompt."""
        __tracebackhide__ = True
        what = "breakpoint()" if kind is PromptKind.DEBUGGER else "input()"
        self.refuse_in_child(what)
        with self._lock:
            self._before_prompt()
            serial, number = self.serial, next(self._numbers)
            self._send(Prompt(serial, number, kind, prompt, shown))
            while serial and self.serial:
                # On Windows no signal ends an unlimited wait.
                with contextlib.suppress(queue.Empty):
                    if (typed := self._answers.get(timeout=0.1)).number == number:
                        if typed.refusal:
                            raise NbddpError(f"{what} cannot be used {typed.refusal}")
                        return typed.text
        raise NbddpError(f"{what} cannot be used in a thread that has outlived its cell.")

    def leave_debugger(self, quits: bool) -> None:
        self._send(LeftDebugger(self.serial, quits))

    def refuse_in_child(self, what: str) -> None:
        if os.getpid() != self.pid:
            stdlib_process.refuse_keyboard(what)
