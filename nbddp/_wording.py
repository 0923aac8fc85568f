"""Wording that several messages share."""

from __future__ import annotations

from collections.abc import Iterable


def listing(items: Iterable[object]) -> str:
    """Join as in "a, b and c"."""
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def quoted(names: Iterable[str]) -> str:
    """Join as in "`a` and `b`"."""
    return listing(f"`{name}`" for name in names)


def some(names: Iterable[object], most: int = 8) -> str:
    """Join as in "a, b and 60 more"."""
    names = list(names)
    return listing([*names[:most], f"{len(names) - most} more"] if len(names) > most else names)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name as in "rank 1", "ranks 0 and 2" or "ranks 0 to 7"."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    if len(ordered) > 3 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"ranks {ordered[0]} to {ordered[-1]}"
    return f"ranks {listing(ordered)}"


def on_hosts(hosts: Iterable[str | None]) -> str:
    """As in " on gpu1 and gpu2", or nothing for the kernel's own machine."""
    names = list(dict.fromkeys(filter(None, hosts)))
    return f" on {listing(names) if len(names) <= 4 else counted(len(names), 'host')}" if names else ""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Count as in "1 rank" or "1,000 batches"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    """Write as in "12 MiB" or "1.5 GiB"."""
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
