"""The rules for one name: whose value counts, and when the user is told. Pure.

The latest assignment wins. A change in place in the kernel is followed, unless that would undo what
the ranks have done.
"""

from __future__ import annotations

import keyword
from dataclasses import dataclass, replace

from ...errors import OptionError

Ranks = frozenset[int]
NOBODY: Ranks = frozenset()


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise OptionError(f"{name!r} is not the name of a variable.")


@dataclass(frozen=True)
class Decision:
    send: Ranks = NOBODY
    # Ranks whose own work the send replaces, and ranks whose own work keeps a change from being sent.
    replaced: Ranks = NOBODY
    kept: Ranks = NOBODY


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

    def ranks_assigned(self, ranks: Ranks) -> NameState:
        return NameState(self.everyone, self.behind - ranks, self.own | ranks, self.copies - ranks)

    def sent(self, ranks: Ranks) -> NameState:
        return NameState(self.everyone, self.behind - ranks, self.own - ranks, self.copies | ranks)

    def dropped(self, ranks: Ranks) -> NameState:
        return replace(self, copies=self.copies - ranks)

    def pulled(self, absent: Ranks) -> NameState:
        """Pulling is no assignment. It only gives the kernel something for the ranks that have nothing."""
        return replace(self, behind=absent - self.own)

    def to_ask(self, edited: bool) -> Ranks:
        """The ranks of which `decide` needs to know whether they changed their copy."""
        return self.copies if edited else self.copies & self.behind

    def decide(self, edited: bool, changed: Ranks) -> Decision:
        """For a name that is about to be read. It was `edited` in the kernel, and `changed` by these ranks."""
        theirs = self.own | (changed & self.copies)
        kept = theirs - self.behind if edited else NOBODY
        send = self.everyone if edited and not kept else self.behind
        return Decision(send, send & theirs, kept)
