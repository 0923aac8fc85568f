"""Which ranks hold the others up. Pure."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping

from ..reports import LoopState, Section, Vitals

_LESS_SYNCING = 0.25
_BEHIND_SHARE, _BEHIND_BATCHES = 0.75, 2


def stragglers(busy: Mapping[int, Vitals], sections: Iterable[Section]) -> set[int]:
    """Of the ranks that are still at work."""
    # Ranks that train together are never more than a step apart. The slow one is the one that does not wait.
    shares = {rank: vitals.syncing for rank, vitals in busy.items() if vitals.syncing is not None}
    usual = statistics.median_high(shares.values()) if shares else 0
    slow = {rank for rank, share in shares.items() if share < usual - _LESS_SYNCING}
    for section in sections:
        if len({bool(loop.total) for loop in section.loops.values()}) > 1:
            continue
        # In batches of the longest, since ranks may have shares of different sizes.
        longest = max(loop.total or 0 for loop in section.loops.values())
        reached = {
            rank: ((loop.epoch or 1) - 1 + loop.done / loop.total) * longest if loop.total else loop.done
            for rank, loop in section.loops.items()
        }
        if longest or len({loop.epoch for loop in section.loops.values()}) == 1:
            limit = _BEHIND_SHARE * statistics.median_high(reached.values()) - _BEHIND_BATCHES
            # A report is a moment old, which early in a run can be all the difference.
            settled = [
                rank for rank, loop in section.loops.items() if loop.state is LoopState.RUNNING and rank in shares
            ]
            slow |= {rank for rank in settled if reached[rank] < limit}
    return slow
