"""What the kernel can tell of the ranks' variables between commands. It starts no rank, and waits for no busy one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from .._protocol.keyboard_messages import Lookup, LookupKind

if TYPE_CHECKING:
    from .._controller.controller import Controller

# A rank's listening thread answers within milliseconds, unless C code keeps Python from running.
_ANSWER_SECONDS = 0.3


class RankNames:
    def __init__(self, get_group: Callable[[], Controller | None]) -> None:
        self._get_group = get_group

    def look_up(self, kind: LookupKind, expression: str) -> Any:
        """None if the next cell would get the kernel's value, or if no rank answers."""
        if not (controller := self._get_group()):
            return None
        table, name = controller.variables.table, re.split(r"\W", expression)[0]
        table.notice()
        ranks = table.everyone
        if (record := table.records.get(name)) and name not in table.in_use:
            ranks = (record.state.own | record.state.copies) - record.state.behind
        rank, found = _ask_first(controller, ranks, kind, expression)
        if kind is not LookupKind.NAMES:
            return found
        # Those that the rank which has answered knows nothing of.
        others = {
            key for key, each in table.records.items() if each.state.own and not (found and rank in each.state.own)
        }
        return sorted({*(found or table.run_binds), *others})

    def where_is(self, name: str) -> str | None:
        """A line for a name that the kernel lacks."""
        if not (name and (controller := self._get_group())):
            return None
        table = controller.variables.table
        ranks = table.records[name].state.own if name in table.records else frozenset()
        # A rank that has assigned it may have deleted it since, and a background run has yet to tell of its names.
        ranks = ranks or (table.everyone if controller.background else ranks)
        rank, text = _ask_first(controller, ranks, LookupKind.DESCRIPTION, name)
        source = f" --rank {rank}" if rank else ""
        return text and f"`{name}` exists only in the ranks. `%ddp pull {name}{source}` brings it here."


def _ask_first(controller: Controller, ranks: Iterable[int], kind: LookupKind, expression: str) -> tuple[int, Any]:
    """The lowest of these ranks that lives, and its answer or None."""
    living = [rank for rank in sorted(ranks) if not controller.group.ranks[rank].exit]
    answers = controller.group.query(living[:1], lambda number: Lookup(number, kind, expression), _ANSWER_SECONDS)
    return next(((rank, answer.value) for rank, answer in answers.items()), (0, None))
