"""The rules for one name: whose value counts, and when the user is told. Pure.

The latest assignment wins. Changes in place are for merge.py.
"""

from __future__ import annotations

import keyword
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...errors import OptionError

Ranks = frozenset[int]
NOBODY: Ranks = frozenset()


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise OptionError(f"{name!r} is not the name of a variable.")


def successors(ranks: Ranks, like: Mapping[int, int]) -> Ranks:
    return frozenset(new for new, old in like.items() if old in ranks)


@dataclass(frozen=True)
class Decision:
    send: Ranks = NOBODY
    # Ranks whose own work the send replaces.
    replaced: Ranks = NOBODY


@dataclass(frozen=True)
class NameState:
    """Which value each rank has under one name."""

    everyone: Ranks
    # The kernel's assignment is later than anything that these have.
    behind: Ranks = NOBODY
    # These have assigned or deleted it themselves.
    own: Ranks = NOBODY
    # These have a copy that the kernel sent, which they may have changed since.
    copies: Ranks = NOBODY

    def kernel_assigned(self) -> NameState:
        return replace(self, behind=self.everyone)

    def kernel_deleted(self) -> NameState:
        return replace(self, behind=NOBODY)

    def ranks_assigned(self, ranks: Ranks, before_kernel: bool = False) -> NameState:
        behind = self.behind if before_kernel else self.behind - ranks
        return NameState(self.everyone, behind, self.own | ranks, self.copies - ranks)

    def sent(self, ranks: Ranks) -> NameState:
        return NameState(self.everyone, self.behind - ranks, self.own - ranks, self.copies | ranks)

    def dropped(self, ranks: Ranks) -> NameState:
        return replace(self, copies=self.copies - ranks)

    def pulled(self, absent: Ranks, changed: Ranks) -> NameState:
        """Pulling is no assignment. It only gives the kernel something for the ranks that have nothing.

        What the ranks had `changed` remains their own work, though the kernel now has it too.
        """
        return NameState(self.everyone, absent - self.own, self.own | changed, self.copies - changed)

    def inherited(self, everyone: Ranks, like: Mapping[int, int], absent: Ranks, in_kernel: bool) -> NameState:
        """For other ranks. Each is `like` an earlier one, or is to go without, or else has yet to get the kernel's."""
        others = everyone - like.keys() - absent if in_kernel else NOBODY
        behind, own, copies = (successors(each, like) for each in (self.behind, self.own, self.copies))
        return NameState(everyone, behind | others, own | absent, copies)

    def to_ask(self) -> Ranks:
        """The ranks of which `decide` needs to know whether they changed their copy."""
        return self.copies & self.behind

    def decide(self, changed: Ranks) -> Decision:
        """For a name that is about to be read, and whose copy these ranks have `changed`."""
        return Decision(self.behind, self.behind & (self.own | (changed & self.copies)))
