"""What is said for input() and the debugger, and for Tab.

rank ── Prompt ──> kernel ── Typed ──> rank ── LeftDebugger ──> kernel
kernel ── Lookup ──> rank ── Found ──> kernel
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class PromptKind(Enum):
    INPUT = auto()
    PASSWORD = auto()
    DEBUGGER = auto()


@dataclass(frozen=True)
class Prompt:
    """Rank to kernel: show `shown`, ask the user for a line, and answer with Typed."""

    serial: int
    number: int
    kind: PromptKind
    text: str
    shown: str = ""


@dataclass(frozen=True)
class Typed:
    """Kernel to rank: the line for that Prompt, or else where nobody could type one."""

    number: int
    text: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class LeftDebugger:
    """Rank to kernel: it needs the keyboard no more. If the user `quits`, the request is to end on all ranks."""

    serial: int
    quits: bool


class LookupKind(Enum):
    NAMES = auto()
    ATTRIBUTES = auto()
    KEYS = auto()
    DESCRIPTION = auto()
    SOURCE = auto()


@dataclass(frozen=True)
class Lookup:
    """Kernel to rank: answer with Found, whatever the main thread is doing."""

    number: int
    kind: LookupKind
    expression: str


@dataclass(frozen=True)
class Found:
    """Rank to kernel: names or a text, or None if it has no such value."""

    number: int
    value: list[str] | str | None
