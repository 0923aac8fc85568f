"""What the kernel has read of earlier ranks, which new rank gets what of it, and the lines that say so."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._introspect import notebook
from .._protocol import messages as m
from .._serialization import blobs, classes, payload
from .._wording import counted, listing, name_ranks, some
from .variables import inheritance
from .variables.inheritance import DigestHistory, Estate
from .variables.name_rules import Ranks, successors
from .variables.sync import VariableSync

_MOST_NAMES = 24
_SIZE_NAMES = re.compile(r"world|ranks|procs|processes|replicas|gpus|^(ws|size)$", re.IGNORECASE)


@dataclass
class RankExport:
    """What one rank has exported, with its large buffers in the kernel's files."""

    answer: m.Exported
    entry: payload.Entry
    held: list[blobs.Blob]


@dataclass
class Saved:
    """What the kernel has read of a group's ranks, by their numbers there."""

    holdings: dict[int, m.Holdings] = field(default_factory=dict)
    exports: dict[int, RankExport] = field(default_factory=dict)
    histories: dict[int, DigestHistory] = field(default_factory=dict)
    # The ranks whose training state may be copied, the best first.
    sources: list[int] = field(default_factory=list)

    @property
    def subgroups(self) -> tuple[m.Subgroup, ...]:
        return tuple({group[:2]: group for each in self.holdings.values() for group in each.subgroups}.values())


@dataclass
class Inheritance:
    """Of one new rank: the earlier rank that it gets each key from, and why it goes without others."""

    givers: dict[str, int] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)


def divide(saved: Saved, earlier: VariableSync, heirs: Ranks, size: int) -> dict[int, Inheritance]:
    """A rank that has not exported yet is taken to be able to export everything."""
    holdings = {rank: each.names for rank, each in saved.holdings.items()}
    states = {key: each.state for key, each in earlier.table.records.items() if not classes.is_key(key)}
    estate, found = Estate(holdings, saved.histories, states), {}

    def refusal(name: str, giver: int) -> str | None:
        return saved.exports[giver].answer.refused.get(name) if giver in saved.exports else None

    for heir in heirs if holdings else ():
        source, found[heir] = estate.best_source(saved.sources, heir, size), Inheritance()
        own = saved.exports[heir].answer if heir in saved.exports else None
        for name in estate.names():
            reason: str | None = inheritance.DIFFERS
            if own and name in own.keys:
                found[heir].givers[name] = heir
                continue
            if own and name not in holdings[heir]:
                continue
            giver = next((each for each in saved.sources if estate.has_same_group(name, heir, each)), source)
            if giver is not None and name in holdings[giver]:
                reason = estate.objection(name, heir, giver, size) or refusal(name, giver)
                if not reason:
                    found[heir].givers[name] = giver
                    continue
            was_held = heir not in saved.histories or name in saved.histories[heir].latest
            is_held = was_held or any(name in each for each in holdings.values())
            if name.isidentifier() and not estate.is_kernels(name, heir):
                # A name that all have deleted stays so, without a word.
                reason = own.refused.get(name, reason) if own else reason
                found[heir].absent[name] = reason if reason and is_held and name.strip("_") else ""
    return found


def note_in_records(variables: VariableSync, saved: Saved, divided: Mapping[int, Inheritance]) -> None:
    table = variables.table
    for name in {name for each in divided.values() for name in (*each.givers, *each.absent) if name.isidentifier()}:
        table.record(name)
    for key, record in table.records.items():
        like = {rank: rank for rank in table.everyone - divided.keys()}
        holders = [rank for rank, each in saved.holdings.items() if key in each.names]
        absent = frozenset(heir for heir, each in divided.items() if key in each.absent)
        for heir, each in divided.items():
            if classes.is_key(key):
                givers = set(each.givers.values())
                like.update((heir, giver) for giver in givers if key in saved.exports[giver].answer.keys)
            elif key in each.givers:
                like[heir] = each.givers[key]
            elif heir in saved.exports and heir not in holders:
                like[heir] = heir
        record.absent = {rank: why for rank, why in record.absent.items() if like.get(rank) == rank or rank in absent}
        pullable = (rank for rank in sorted(holders) if saved.holdings[rank].names[key].can_be_pulled)
        holder = next((rank for rank in pullable if like.get(rank) == rank), None)
        for heir in absent:
            if reason := divided[heir].absent[key]:
                record.absent[heir] = inheritance.explanation(key, heir, reason, holder)
        # A rank that was stuck has not told of its last assignments.
        state = record.state.ranks_assigned(frozenset(holders) - record.state.own - record.state.copies)
        in_kernel = classes.value_of(key) is not notebook.MISSING
        record.state = state.inherited(table.everyone, like, absent, in_kernel)
        record.newer, record.checked = successors(record.newer, like), None
    table.runs += 1


def common_positions(saved: Saved, divided: Mapping[int, Inheritance]) -> dict[str, dict[str, Any]]:
    """Of the loaders that all ranks have."""
    found = saved.holdings[saved.sources[0]].names if saved.sources else {}
    held = [each.givers.keys() for each in divided.values()]
    held_by_others = [each.names.keys() for rank, each in saved.holdings.items() if rank not in divided]
    everywhere = set(found).intersection(*held, *held_by_others)
    return {name: its.position for name, its in found.items() if its.position and name in everywhere}


def sharded_names(holdings: Iterable[m.Holdings]) -> tuple[str, ...]:
    return tuple(sorted({name for each in holdings for name, its in each.names.items() if its.role is m.Role.SHARD}))


def names_to_export(holdings: m.Holdings, *, with_training: bool) -> list[str]:
    training = (m.Role.REPLICA, m.Role.SHARD)
    return [name for name, each in holdings.names.items() if with_training or each.role not in training]


def report(saved: Saved, divided: Mapping[int, Inheritance], size: int, is_restart: bool) -> list[str]:
    lines, lacking = [], collections.defaultdict[tuple[str, str], list[int]](list)
    if not is_restart:
        sources = {giver for heir, each in divided.items() for giver in each.givers.values() if giver != heir}
        parts = [f"what could be read of {name_ranks(own)}"] if (own := divided.keys() & saved.exports.keys()) else []
        parts += [f"the training state of {name_ranks(sources)}"] if sources else []
        lines.append(
            f"Replaced {name_ranks(divided)}, with {listing(parts or ['no variables, since no rank was left'])}."
        )
    elif size != len(saved.histories) and (own_names := _differing(saved)):
        dropped = f", and not those of {name_ranks(extra)}" if (extra := range(size, len(saved.histories))) else ""
        lines.append(
            f"Kept as they were made for {counted(len(saved.histories), 'rank')}, each on its own rank{dropped}: "
            f"{quoted(own_names)}."
        )
    if size != (earlier := len(saved.histories)) and saved.sources:
        names = saved.holdings[saved.sources[0]].names
        if stale := [name for name in filter(_SIZE_NAMES.search, names) if names[name].digest == f"{m.COUNT}{earlier}"]:
            lines.append(f"Still {earlier}, the earlier number of ranks: {quoted(stale)}.")
    for heir, each in divided.items():
        for reason in sorted(set(filter(None, each.absent.values()))):
            lacking[reason, quoted(name for name, why in each.absent.items() if why == reason)].append(heir)
    return lines + [f"Absent on {name_ranks(ranks)}: {names} ({reason})." for (reason, names), ranks in lacking.items()]


def _differing(saved: Saved) -> list[str]:
    digests = collections.defaultdict(set)
    for holdings in saved.holdings.values():
        for name, each in holdings.names.items():
            digests[name].add(each.digest)
    return [name for name, found in digests.items() if len(found) > 1 and name.isidentifier()]


def quoted(names: Iterable[str]) -> str:
    return some((f"`{name}`" for name in sorted(names)), _MOST_NAMES)
