"""Kept runs as text. Pure."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from ..._wording import counted, some
from . import text
from .kept_runs import NONE_YET, KeptRun

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def table(runs: Sequence[KeptRun], dropped: int) -> str:
    """What `%ddp runs` prints."""
    if not runs:
        return NONE_YET
    rows = [("run", "name", "state", "started", "time", "latest")]
    for kept in runs:
        started = time.strftime("%b %d %H:%M", time.localtime(kept.started_at))
        rows.append((str(kept.number), kept.name or "", kept.state, started, text.clock(kept.seconds), _latest(kept)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    names = [kept.name for kept in runs if kept.name]
    if len(set(names)) < len(names):
        lines.append("A name stands for the latest run that has it. The earlier ones go by their numbers.")
    if trimmed := [kept.number for kept in runs if kept.is_trimmed]:
        lines.append(f"To save memory, only the dashboard and the error are left of: {some(trimmed)}.")
    if dropped:
        lines.append(f"To save memory, {counted(dropped, 'run')} had to go.")
    return "\n".join(lines)


def heading(kept: KeptRun) -> str:
    """As in "Run 3 (baseline): done after 1:02"."""
    taken = text.clock(kept.seconds)
    return f"R{kept.label[1:]}: " + (f"{kept.state} after {taken}" if kept.is_over else f"{taken} so far")


def without_colours(words: str) -> str:
    return _ESCAPES.sub("", words)


def _latest(kept: KeptRun) -> str:
    snapshot = kept.snapshot()
    facts = [f"{text.short(each.name)} {text.number(each.latest)}" for each in snapshot.curves[:3]]
    if snapshot.curves:
        facts.insert(0, f"step {text.number(max(each.step for each in snapshot.curves))}")
    elif snapshot.sections:
        section = snapshot.sections[0]
        facts = [text.title(section), text.place(section.loops[min(section.loops)])]
    if kept.state == "failed":
        # Python's tracebacks end with the error, and nbddp's begin with it.
        lines = [line for line in without_colours(kept.error).splitlines() if not line.startswith(("Traceback", " "))]
        facts += lines[:1]
    return text.short(text.joined(facts))
