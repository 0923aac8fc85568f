"""Give the keyboard to one rank at a time, for input() and the debugger.

    rank ── Prompt ──> event loop ── updates.py ──> the cell's thread calls input() ── Typed ──> rank

A rank in the debugger keeps the keyboard until it leaves, `rank N` moves on, or it waits for another that is paused.
"""

from __future__ import annotations

import getpass
import re
import time
from collections.abc import Callable, Set
from dataclasses import replace

from .._protocol.keyboard_messages import Prompt, PromptKind, Typed
from .._protocol.output_messages import Text
from .._wording import name_ranks
from . import stop_button
from .view import View

# Ranks that pause at one line come within this time of each other, and the lowest is asked first.
_TOGETHER_SECONDS = 0.5
_MOVE = re.compile(r"\s*rank\s+(\d+)\s*")
IN_BACKGROUND = "in a background run, where nobody can type. Use it in a cell without --background, or with --now."
NO_KEYBOARD = "here, where nobody can type, as under nbconvert or in a script without a terminal."


def ask(view: View, rank: int, prompt: Prompt, names_rank: bool) -> Typed | None:
    """In the cell's thread. None stands for the stop button."""
    if prompt.shown:
        view.output(Text("stdout", prompt.shown))
    view.status("")
    text = f"[rank {rank}] {prompt.text}" if names_rank or prompt.kind is PromptKind.DEBUGGER else prompt.text
    try:
        with stop_button.let_through():
            return Typed(prompt.number, (getpass.getpass if prompt.kind is PromptKind.PASSWORD else input)(text))
    except KeyboardInterrupt:
        return None
    except Exception:  # Each front end has its own, and a script's input may be at its end or closed.
        return Typed(prompt.number, refusal=NO_KEYBOARD)


class PromptQueue:
    """For one request, on the event loop. `show` has the user asked, and `first` is the rank to begin with
    if all are sure to prompt.
    """

    def __init__(
        self, post: Callable[[int, object], None], show: Callable[[int, Prompt], None], first: int | None = None
    ) -> None:
        self._post, self._show, self._first = post, show, first
        self._holder: int | None = None
        self._waiting: dict[int, Prompt] = {}
        self._is_asking, self._has_quit, self._since = False, False, 0.0
        # Lines to go before the next prompt.
        self._remarks = ""

    @property
    def is_in_use(self) -> bool:
        return bool(self._waiting) or self._holder is not None

    @property
    def needs_polls(self) -> bool:
        """Whether the rank that has the keyboard is running, while others wait for it."""
        return bool(self._waiting) and self._holder is not None and self._holder not in self._waiting

    def hear(self, rank: int, prompt: Prompt) -> None:
        if self._has_quit:
            self._post(rank, Typed(prompt.number, "quit"))
            return
        self._since = self._since if self._waiting else time.monotonic()
        self._waiting[rank] = prompt

    def drop(self, rank: int) -> None:
        """It has left the debugger, or the request."""
        self._waiting.pop(rank, None)
        if self._holder == rank:
            self._holder = None

    def quit_all(self) -> None:
        waiting, self._waiting, self._holder, self._has_quit = self._waiting, {}, None, True
        for rank, prompt in waiting.items():
            self.hear(rank, prompt)

    def remark(self, line: str) -> None:
        self._remarks += f"{line}\n"

    def paused(self) -> set[int]:
        return set(self._waiting)

    def on_stuck(self, ranks: Set[int]) -> None:
        """These cannot go on unless a paused rank does."""
        if self._holder in ranks:
            self.remark(f"Rank {self._holder} waits for another rank that is paused.")
            self._holder = None

    def advance(self, ranks: Set[int]) -> None:
        """`ranks` are those that may yet prompt."""
        if self._is_asking or not self._waiting:
            return
        is_late = self._first is None and time.monotonic() - self._since > _TOGETHER_SECONDS
        if self._holder is None and (ranks <= self._waiting.keys() or is_late):
            self._holder, self._first = self._first if self._first in self._waiting else min(self._waiting), None
        if self._holder is not None and (prompt := self._waiting.get(self._holder)):
            self._show(self._holder, replace(prompt, shown=self._remarks + prompt.shown))
            self._is_asking, self._remarks = True, ""
            self._waiting[self._holder] = replace(prompt, shown="")

    def answer(self, rank: int, typed: Typed) -> None:
        self._is_asking = False
        if not (prompt := self._waiting.get(rank)):
            return
        is_debugger = prompt.kind is PromptKind.DEBUGGER
        if is_debugger and (move := _MOVE.fullmatch(typed.text)):
            self._move(int(move[1]))
            return
        del self._waiting[rank]
        self._post(rank, typed)
        if typed.refusal or not is_debugger:
            self._holder = None

    def _move(self, rank: int) -> None:
        if (prompt := self._waiting.get(rank)) is None:
            self.remark(f"Rank {rank} is not paused. Paused now: {name_ranks(self._waiting)}.")
            return
        self._holder = rank
        if prompt.kind is PromptKind.DEBUGGER and not prompt.shown:  # It shows where it is once more.
            del self._waiting[rank]
            self._post(rank, Typed(prompt.number, f"rank {rank}"))
