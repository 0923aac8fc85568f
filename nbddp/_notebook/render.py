"""Snapshots as HTML. Pure.

Styles are inline and colours come from the page, so that the result survives the sanitising of an
untrusted notebook and suits any theme.
"""

from __future__ import annotations

from html import escape

from .._group.view import Loaders
from .._watch import text
from .._watch.snapshots import LoaderSnapshot

_MOST_ROWS = 48
_ROW = "display:flex;flex-wrap:wrap;align-items:center;column-gap:12px;"
_BLUE = "var(--jp-brand-color1,#1976d2)"
_GREEN = "var(--jp-success-color1,#388e3c)"


def html(loaders: Loaders, status: str) -> str:
    by_label: dict[str, list[tuple[int, LoaderSnapshot]]] = {}
    for rank, own in sorted(loaders.items()):
        for loader in own:
            by_label.setdefault(loader.label, []).append((rank, loader))
    rows = sum(1 + len(loader.workers) for own in loaders.values() for loader in own)
    parts = []
    for label, entries in by_label.items():
        parts.append(f'<div style="font-weight:600;margin-top:4px">{escape(label)}</div>')
        for rank, loader in entries:
            parts.append(_rank(rank, loader))
            if rows <= _MOST_ROWS:
                parts += [_worker(loader, index) for index in range(len(loader.workers))]
    if status:
        parts.append(f'<div style="white-space:pre-wrap;margin-top:4px">{escape(status)}</div>')
    style = "font-size:13px;line-height:20px;font-variant-numeric:tabular-nums;max-width:820px"
    return f'<div class="nbddp" style="{style}">{"".join(parts)}</div>' if parts else ""


def _rank(rank: int, loader: LoaderSnapshot) -> str:
    share = 1.0 if loader.finished else loader.batches / loader.total if loader.total else None
    facts = f"epoch {loader.epoch} · {text.counts(loader)}"
    return _row("nbddp-rank", f"rank {rank}", _bar(share, 10, loader.finished), facts, text.pace(loader), "")


def _worker(loader: LoaderSnapshot, index: int) -> str:
    worker = loader.workers[index]
    due = len(range(index, loader.total, len(loader.workers))) if loader.total else 0
    share = 1.0 if loader.finished else worker.batches / due if due else None
    facts = text.counted(worker.batches, "batch", "batches")
    bar = _bar(share, 4, loader.finished)
    return _row("nbddp-worker", f"&ensp;worker {index}", bar, facts, worker.state, "font-size:12px;opacity:.8")


def _row(kind: str, name: str, bar: str, facts: str, more: str, style: str) -> str:
    return (
        f'<div class="{kind}" style="{_ROW}{style}"><span style="width:72px">{name}</span>{bar}'
        f'<span style="width:210px">{facts}</span><span style="width:190px">{more}</span></div>'
    )


def _bar(share: float | None, height: int, finished: bool) -> str:
    """With no `share`, the end is unknown, and the bar is only tinted."""
    width = 100 if share is None else min(100, round(100 * share, 1))
    fill = f"width:{width}%;height:100%;background:{_GREEN if finished else _BLUE}"
    return (
        f'<div style="flex:1 1 100px;height:{height}px;border-radius:3px;overflow:hidden;'
        f'background:rgba(128,128,128,.25)"><div style="{fill}{";opacity:.35" * (share is None)}"></div></div>'
    )
