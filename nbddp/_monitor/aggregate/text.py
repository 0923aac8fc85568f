"""A run's snapshot as text, and the wording that the dashboard shares with it. Pure."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from ..._wording import counted, name_ranks, size
from ..doctor.case import Finding
from ..reports import LabelledRun, LoopSnapshot, LoopState, RunSnapshot, Section, WorkerSnapshot
from .curves import CurveSnapshot

MOST_RANKS = 8
_MOST_CHARACTERS, _MOST_IN_HEADLINE = 160, 8


def short(words: str) -> str:
    """The user's own words, on one line of bounded length."""
    line = " ".join(words[: 2 * _MOST_CHARACTERS].split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[: _MOST_CHARACTERS - 1]}…"


def whole(name: str) -> str:
    """A metric's name on one line. Long ones often differ only at their ends."""
    return " ".join(name.split())


def title(section: Section) -> str:
    first = section.loops[min(section.loops)]
    # The top level of a cell, as Python and IPython 7 name it.
    return short(first.caption or re.sub(r"^<(module|cell line: \w+)>, ", "", section.title))


def place(loop: LoopSnapshot, separator: str = ", ") -> str:
    """As in "epoch 2, 3/10 batches"."""
    count = f"{loop.done:,}" if loop.total is None else f"{loop.done:,}/{loop.total:,}"
    if loop.epoch is None:
        return f"{count} {short(loop.unit)}".strip()
    is_one = (loop.done if loop.total is None else loop.total) == 1
    return f"epoch {loop.epoch:,}{separator}{count} {'batch' if is_one else 'batches'}"


def rate(amount: float, seconds: float, unit: str = "") -> str:
    if not amount or not seconds:
        return ""
    speed = amount / seconds
    figure = f"{speed / 1e6:,.1f}M" if speed >= 1e6 else f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
    return f"{figure} {unit}".strip() + "/s"


def pace(loop: LoopSnapshot) -> str:
    if loop.epoch is None:
        return rate(loop.done - loop.initial, loop.seconds, short(loop.unit))
    return rate(loop.samples, loop.seconds, "samples")


def time_left(loop: LoopSnapshot) -> str:
    """Or the time taken, where the end is not known or has come."""
    if loop.state is LoopState.RUNNING and loop.total and loop.initial < loop.done <= loop.total:
        # Starting the workers is not paid again for each batch.
        spent = loop.seconds - max((worker.startup or 0 for worker in loop.workers), default=0)
        return f"{clock(max(0, spent) * (loop.total - loop.done) / (loop.done - loop.initial))} left"
    return f"{loop.seconds:.1f} s" if loop.seconds < 10 else clock(loop.seconds)


def waiting(loop: LoopSnapshot) -> str:
    return f"{min(1, loop.waited / loop.seconds):.0%} data wait" if loop.epoch is not None and loop.seconds else ""


def states(workers: Sequence[WorkerSnapshot]) -> str:
    """As in "8 workers: 6 working, 2 idle"."""
    tally = collections.Counter(worker.state for worker in workers)
    return f"{counted(len(workers), 'worker')}: " + ", ".join(f"{n} {state}" for state, n in sorted(tally.items()))


def memory(nbytes: int | None, kind: str = "") -> str:
    return "" if nbytes is None else f"{kind} {size(nbytes)}".strip()


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def curve(each: CurveSnapshot) -> str:
    """As in "loss 0.25 at step 99"."""
    return f"{whole(each.name)} {latest(each)}"


def latest(each: CurveSnapshot) -> str:
    broken = "" if each.broken_at is None else f" (NaN or infinite first at step {number(each.broken_at)})"
    return f"{number(each.latest)} at step {number(each.step)}{broken}"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def lines(snapshot: RunSnapshot) -> list[str]:
    """A line for each rank's loops. Once the run is over they have no times, so that it reads the same each time."""
    found = []
    for section in snapshot.sections:
        # By their words and, while there are few ranks, by rank.
        groups: dict[tuple[str, int | None], list[int]] = collections.defaultdict(list)
        many = len(section.loops) > MOST_RANKS
        for rank, loop in section.loops.items():
            shares = ", ".join(f"{worker.batches:,}" for worker in loop.workers)
            facts = [title(section), place(loop) + (f" (by worker: {shares})" if shares and not many else "")]
            facts += [short(loop.note)] if not many else []
            facts += [pace(loop), time_left(loop), waiting(loop)] if not (snapshot.over or many) else []
            facts += ["straggler"] if snapshot.ranks[rank].straggles else []
            groups[joined(facts), None if many else rank].append(rank)
        for (words, _), ranks in list(groups.items())[:MOST_RANKS]:
            who = name_ranks(ranks) if len(ranks) <= MOST_RANKS or len(groups) == 1 else counted(len(ranks), "rank")
            found.append(f"{who}: " * snapshot.ranked + words)
        if others := sum(map(len, list(groups.values())[MOST_RANKS:])):
            found.append(f"{counted(others, 'more rank')}: {title(section)}, at other places")
        if snapshot.over and section.coverage:
            found.append(f"{title(section)}: {section.coverage}")
    return found + [curve(each) for each in snapshot.curves]


def comparison(runs: Sequence[LabelledRun]) -> list[str]:
    """Each metric's name, and under it a line for each run that logged it."""
    by_name = collections.defaultdict(list)
    for label, run in runs:
        for each in run.curves:
            by_name[each.name].append(f"  {short(label)}: {latest(each)}")
    found = [line for name, own in by_name.items() for line in (whole(name), *own)]
    return found + [f"{short(label)} logged nothing." for label, run in runs if not run.curves]


def headline(snapshot: RunSnapshot) -> str:
    """All in one line: the slowest rank of each running loop, and the latest values, broken ones first."""
    parts = []
    for section in snapshot.sections:
        if running := {rank: loop for rank, loop in section.loops.items() if loop.state is LoopState.RUNNING}:
            rank = min(running, key=lambda each: (running[each].epoch or 0, running[each].done))
            loop = running[rank]
            who = f"rank {rank}: " if snapshot.ranked and len(running) == 1 else ""
            parts.append(who + joined([title(section), place(loop), time_left(loop), short(loop.note)]))
    curves = sorted(snapshot.curves, key=lambda each: each.broken_at is None)
    parts += [f"{whole(each.name)} {number(each.latest)}" for each in curves[:_MOST_IN_HEADLINE]]
    parts += [counted(more, "more metric")] if (more := len(curves[_MOST_IN_HEADLINE:])) else []
    return " | ".join(parts)


def diagnosis(findings: Sequence[Finding], coverage: Mapping[str, str], failures: Sequence[str]) -> str:
    """What `%ddp doctor` prints."""
    parts = [f"{each.code} ({name_ranks(each.ranks)})\n{each.message}" for each in findings]
    parts = parts or ["The doctor found nothing wrong in the last run."]
    return joined([*parts, "\n".join([*(f"{a}: {b}" for a, b in coverage.items()), *failures])], "\n\n")


def joined(facts: Iterable[str], separator: str = ", ") -> str:
    return separator.join(filter(None, facts))
