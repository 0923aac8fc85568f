"""A run's snapshot as HTML. Pure.

Styles are inline and plain, so that the summary survives the sanitising of an untrusted notebook. Text takes
the page's colour, and the few others suit light and dark themes alike. Whatever has a colour has a word too.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ..._monitor.aggregate import text
from ..._monitor.doctor.case import Finding
from ..._monitor.reports import LabelledRun, LoopSnapshot, LoopState, RankSnapshot, RunSnapshot, Section, WorkerSnapshot
from ..._wording import counted, name_ranks
from .colours import AMBER, BLUE, GREEN, GREY, RED

# Beyond this many ranks, each host gets a row, and only ranks that need a look get their own.
MOST_RANK_ROWS = 8
MOST_WORKER_ROWS = 16
_MOST_NOTABLE, _MOST_HOSTS = 4, 8
_ROW = "display:flex;flex-wrap:wrap;align-items:center;"
_TRACK = "rgba(128,128,128,0.25)"
_DIM = "opacity:0.75;"
_SMALL = "font-size:12px;line-height:18px;"
_SIGNS = {
    "starting": ("◌", GREY),
    "working": ("●", BLUE),
    "idle": ("○", GREY),
    "running": ("▶", BLUE),
    "waits for data": ("◔", AMBER),
    "waits for ranks": ("◑", GREY),
    "done": ("✓", GREEN),
    "stopped": ("■", AMBER),
    "failed": ("✕", RED),
    "dead": ("✕", RED),
}
_COLOURS = {LoopState.RUNNING: BLUE, LoopState.FINISHED: GREEN, LoopState.LEFT: GREY}
_TROUBLE = ("failed", "dead")


def html(snapshot: RunSnapshot, status: str, earlier: Sequence[LabelledRun] = ()) -> str:
    """All of the dashboard in one piece. The curves of the `earlier` runs are drawn behind those of the same names."""
    if not snapshot.curves:
        return progress(snapshot, status)
    from .charts import layout

    return framed(_progress(snapshot, status) + layout.html(layout.of_run(snapshot, earlier), snapshot.over))


def progress(snapshot: RunSnapshot, status: str) -> str:
    """All but the charts."""
    return framed(_progress(snapshot, status))


def comparison(runs: Sequence[LabelledRun]) -> str:
    """These runs' curves on shared axes."""
    from .charts import layout

    metrics = layout.of_comparison(runs)
    empty = "".join(f"<div>{escape(text.short(label))} logged nothing.</div>" for label, run in runs if not run.curves)
    return framed((layout.html(metrics, is_final=True) if metrics else "") + empty)


def _progress(snapshot: RunSnapshot, status: str) -> str:
    rows = sum(len(loop.workers) for section in snapshot.sections for loop in section.loops.values())
    parts = [_finding(each) for each in snapshot.findings]
    parts += [_section(section, snapshot, rows) for section in snapshot.sections]
    parts += [_processes(snapshot)] if snapshot.sections else []
    if status:
        parts.append(f'<div style="white-space:pre-wrap;margin-top:6px">{escape(status)}</div>')
    return f'<div style="max-width:860px">{"".join(parts)}</div>' if parts else ""


def framed(markup: str) -> str:
    style = "font-size:13px;line-height:20px;font-variant-numeric:tabular-nums;white-space:normal"
    # Those classes keep MathJax from taking a user's `$` for a formula.
    return f'<div class="nbddp tex2jax_ignore mathjax_ignore" style="{style}">{markup}</div>' if markup else ""


def marked(markup: str, mark: str) -> str:
    """So that `hiding` can hide it."""
    return markup.replace('class="nbddp ', f'class="nbddp {mark} ', 1)


def hiding(mark: str, markup: str) -> str:
    return f"<style>.{mark}{{display:none}}.widget-html-content:has(>.nbddp){{width:100%}}</style>{markup}"


def _finding(finding: Finding) -> str:
    message = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(finding.message)).replace("\n", "<br>")
    style = f"border-left:3px solid {AMBER};background-color:rgba(217,130,43,0.12);padding:4px 10px;margin:4px 0"
    return f'<div class="nbddp-finding" style="{style}"><b>⚠ {finding.code}</b>&ensp;{message}</div>'


def _section(section: Section, snapshot: RunSnapshot, worker_rows: int) -> str:
    note = escape(text.short(section.loops[min(section.loops)].note))
    parts = [f'<div style="margin-top:6px"><b>{escape(text.title(section))}</b>&ensp;{_span(note, _DIM)}</div>']
    few = len(snapshot.ranks) <= MOST_RANK_ROWS
    with_rows = list(section.loops) if few else [rank for rank in _notable(snapshot, section) if rank in section.loops]
    hosts = _by_host(snapshot, section.loops)
    for host, ranks in hosts.items():
        if not few:
            parts.append(_many(host, {rank: section.loops[rank] for rank in ranks}, snapshot))
        elif len(hosts) > 1:
            parts.append(f'<div style="{_SMALL}{_DIM}">{escape(text.short(host))}</div>')
        for rank in (rank for rank in ranks if rank in with_rows):
            loop = section.loops[rank]
            parts.append(_loop(f"rank {rank}" if snapshot.ranked else "", loop, snapshot.ranks[rank]))
            # With no room for all workers, those of one rank stand for the rest.
            first = rank == next((each for each in with_rows if snapshot.ranks[each].straggles), with_rows[0])
            if worker_rows <= MOST_WORKER_ROWS or (first and len(loop.workers) <= MOST_WORKER_ROWS):
                parts += [_worker(loop, number) for number in range(len(loop.workers))]
            elif loop.workers:
                parts.append(_workers_in_brief(loop.workers))
    if snapshot.over and section.coverage:
        parts.append(f'<div class="nbddp-coverage" style="{_SMALL}">{escape(section.coverage)}</div>')
    return "".join(parts)


def _loop(name: str, loop: LoopSnapshot, rank: RankSnapshot) -> str:
    colour = _colour(loop, rank)
    name = f"<b>{name} {'✕' if colour == RED else '▲'}</b>" if colour in (RED, AMBER) else name
    return _row("nbddp-rank", name, _bar(_share(loop), 10, colour), _facts(loop, text.pace(loop), text.waiting(loop)))


def _colour(loop: LoopSnapshot, rank: RankSnapshot) -> str:
    if rank.ending in _TROUBLE and loop.state is not LoopState.FINISHED:
        return RED
    return AMBER if rank.straggles and loop.state is LoopState.RUNNING else _COLOURS[loop.state]


def _facts(loop: LoopSnapshot, pace: str, waiting: str) -> list[tuple[str, int]]:
    columns = (text.place(loop, " · "), pace, text.time_left(loop), waiting)
    return list(zip(map(escape, columns), (230, 140, 90, 110), strict=True))


def _worker(loop: LoopSnapshot, number: int) -> str:
    worker = loop.workers[number]
    # Against an even share or, since workers need not get even shares, against the busiest.
    due = math.ceil(loop.total / len(loop.workers)) if loop.total else 0
    most = max(due, *(each.batches for each in loop.workers), 1)
    share = None if _share(loop) is None and worker.batches else worker.batches / most
    colour = RED if worker.state == "dead" else _COLOURS[loop.state]
    batches = _dotted(counted(worker.batches, "batch", "batches"), text.rate(worker.batches, loop.seconds))
    started = "" if worker.startup is None else f"start {worker.startup:.2f} s" if worker.startup else "warm"
    cpu = "" if worker.cpu is None else f"CPU {worker.cpu:.0%}"
    columns = (batches, started, cpu, text.memory(worker.memory), _signed(worker.state))
    facts = list(zip(columns, (230, 85, 75, 70, 110), strict=True))
    return _row("nbddp-worker", f"&ensp;worker {number}", _bar(share, 4, colour), facts, _SMALL + _DIM)


def _workers_in_brief(workers: Sequence[WorkerSnapshot]) -> str:
    signs = "".join(_SIGNS[worker.state][0] for worker in workers[:64])
    return f'<div class="nbddp-workers" style="{_SMALL}{_DIM}">&ensp;{signs}&ensp;{text.states(workers)}</div>'


def _many(host: str, loops: Mapping[int, LoopSnapshot], snapshot: RunSnapshot) -> str:
    """One row for these ranks. Its bar has a piece for each."""
    slowest = min(loops.values(), key=lambda loop: (loop.epoch or 0, _share(loop) or 0, loop.done))
    pieces = [
        _bar(_share(loop), 10, _colour(loop, snapshot.ranks[rank]), "flex:1;margin-right:1px")
        for rank, loop in list(loops.items())[:: -(-len(loops) // 32)]
    ]
    bar = f'<div style="display:flex;flex:1 1 100px;margin-right:11px">{"".join(pieces)}</div>'
    speed = sum(loop.samples / loop.seconds for loop in loops.values() if loop.seconds)
    wait = max(loops.values(), key=lambda loop: loop.waited / (loop.seconds or 1))
    facts = _facts(slowest, text.rate(speed, 1, "samples"), text.waiting(wait))
    workers = [worker for loop in loops.values() for worker in loop.workers]
    words = _dotted(escape(text.short(host)), _ranks(loops), text.states(workers) if workers else "")
    heading = f'<div style="{_SMALL}{_DIM}">{words}</div>'
    return heading + _row("nbddp-host", counted(len(loops), "rank"), bar, facts)


def _processes(snapshot: RunSnapshot) -> str:
    """Each rank's state, memory and latest line."""
    ranks = snapshot.ranks
    few = len(ranks) <= MOST_RANK_ROWS
    rows = []
    if not few:
        tally = collections.Counter(rank.state for rank in ranks.values())
        most = [max(getattr(rank.vitals, kind) or 0 for rank in ranks.values()) for kind in ("memory", "gpu_memory")]
        words = [f"{_signed(state)}: {count}" for state, count in sorted(tally.items())]
        words += [_dotted(text.memory(most[0] or None, "RAM up to"), text.memory(most[1] or None, "GPU up to"))]
        words += [f"<b>▲ stragglers: {count}</b>"] if (count := sum(rank.straggles for rank in ranks.values())) else []
        rows.append(f"<div>{'&emsp;'.join(words)}</div>")
    for number in ranks if few else _notable(snapshot, None):
        rank = ranks[number]
        state = f'<b style="color:{AMBER}">▲ straggler</b>' if rank.straggles else _signed(rank.state)
        memory = _dotted(text.memory(rank.vitals.memory, "RAM"), text.memory(rank.vitals.gpu_memory, "GPU"))
        cut = "flex:1 1 0;min-width:0;overflow:hidden;text-overflow:ellipsis;white-space:nowrap;font-family:monospace;"
        cells = [_span(f"rank {number}" if snapshot.ranked else "", "width:80px;"), _span(state, "width:120px;")]
        cells += [_span(memory, "margin-right:12px;"), _span(escape(text.short(rank.line)), cut + _DIM)]
        rows.append(f'<div class="nbddp-process" style="{_ROW}">{"".join(cells)}</div>')
    return f'<div style="{_SMALL}margin-top:6px;padding-top:4px;border-top:1px solid {_TRACK}">{"".join(rows)}</div>'


def _notable(snapshot: RunSnapshot, section: Section | None) -> list[int]:
    """Those in trouble first, then stragglers. Where all is well, the first rank stands for the others."""

    def concern(rank: int) -> int:
        own, loop = snapshot.ranks[rank], section.loops.get(rank) if section else None
        lost_worker = loop is not None and any(worker.state == "dead" for worker in loop.workers)
        return 2 * (own.ending in _TROUBLE or lost_worker) + own.straggles

    ranks = sorted(filter(concern, snapshot.ranks), key=concern, reverse=True)[:_MOST_NOTABLE]
    return sorted(ranks) or [min(section.loops if section else snapshot.ranks)]


def _by_host(snapshot: RunSnapshot, ranks: Iterable[int]) -> dict[str, list[int]]:
    hosts = collections.defaultdict(list)
    for rank in ranks:
        hosts[snapshot.ranks[rank].host].append(rank)
    if len(hosts) > _MOST_HOSTS:
        return {counted(len(hosts), "host"): sorted(rank for own in hosts.values() for rank in own)}
    return hosts if len({rank.host for rank in snapshot.ranks.values()}) > 1 else {"": [*next(iter(hosts.values()))]}


def _ranks(ranks: Mapping[int, object]) -> str:
    return name_ranks(ranks) if len(ranks) <= 3 or max(ranks) - min(ranks) == len(ranks) - 1 else ""


def _share(loop: LoopSnapshot) -> float | None:
    """None if it has begun, and its end is not known."""
    if loop.total or not loop.done:
        return loop.done / (loop.total or 1)
    return 1.0 if loop.state is LoopState.FINISHED else None


def _signed(state: str) -> str:
    sign, colour = _SIGNS[state]
    return f'<span style="color:{colour}">{sign}</span> {state}'


def _row(kind: str, name: str, bar: str, facts: list[tuple[str, int]], style: str = "") -> str:
    """Each fact has its share of the width. Where the pane is narrow they close up, and go under the bar."""
    cell = "box-sizing:border-box;padding-right:8px;white-space:nowrap"
    cells = "".join(_span(markup, f"flex-grow:{share};flex-basis:0;{cell}") for markup, share in facts)
    return (
        f'<div class="{kind}" style="{_ROW}{style}">{_span(name, "width:80px")}{bar}'
        f'<div style="{_ROW}width:{sum(share for _, share in facts)}px">{cells}</div></div>'
    )


def _dotted(*words: str) -> str:
    return text.joined(words, " · ")


def _span(markup: str, style: str) -> str:
    return f'<span style="{style.rstrip(";")}">{markup}</span>'


def _bar(share: float | None, height: int, colour: str, place: str = "flex:1 1 100px;margin-right:12px") -> str:
    """With no `share`, the end is unknown, and the bar is only tinted."""
    width = 100 if share is None else min(100, round(100 * share, 1))
    fill = f"width:{width}%;height:100%;background-color:{colour}{';opacity:0.35' * (share is None)}"
    track = f"{place};height:{height}px;border-radius:3px;overflow:hidden;background-color:{_TRACK}"
    return f'<div style="{track}"><div style="{fill}"></div></div>'
