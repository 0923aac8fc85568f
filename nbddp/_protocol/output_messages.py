"""What a rank prints and displays. A kept run holds its output in the same form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Text:
    """Rank to kernel: output on "stdout" or "stderr"."""

    stream: str
    text: str


@dataclass(frozen=True)
class Display:
    """Rank to kernel: rich output, as IPython publishes it."""

    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    """Rank to kernel: `clear_output` was called."""

    wait: bool


Output = Text | Display | Clear
