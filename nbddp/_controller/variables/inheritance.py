"""Which of the other ranks' variables a new rank gets, and why it goes without the rest. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..._protocol.messages import COUNT, GROUP, Holding, Role
from ..._wording import name_ranks
from .name_rules import NameState

DIFFERS = "the ranks were not known to agree on it"
OF_OTHER_RANKS = "it was trained on other ranks"


@dataclass
class DigestHistory:
    """What a rank has said of its variables, which outlasts the rank."""

    latest: dict[str, str] = field(default_factory=dict)
    # Of its last cell, by the number of steps.
    by_step: dict[int, Mapping[str, str | None]] = field(default_factory=dict)

    def begin_cell(self) -> None:
        self.by_step = {}

    def hear(self, digests: Mapping[str, str | None], steps: int | None = None) -> None:
        for name, digest in digests.items():
            self.latest.pop(name, None) if digest is None else self.latest.update({name: digest})
        if steps is not None:
            self.by_step[steps] = digests


@dataclass
class Estate:
    """All that is known of a group's variables: what some ranks hold now, and what the others last said."""

    holdings: Mapping[int, Mapping[str, Holding]]
    histories: Mapping[int, DigestHistory]
    states: Mapping[str, NameState]

    def names(self) -> set[str]:
        return {name for each in self.holdings.values() for name in each} | self.states.keys()

    def is_kernels(self, name: str, heir: int) -> bool:
        """Whether the kernel's value, if it has one, is the right one for that rank."""
        if not (state := self.states.get(name)):
            return not any(name in each for each in self.holdings.values())
        held = {rank: each[name] for rank, each in self.holdings.items() if name in each and rank not in state.behind}
        if any(each.is_changed or rank not in state.copies for rank, each in held.items()):
            return False
        if heir in state.behind:
            return not (state.own - state.behind).intersection(self.holdings)
        theirs = self.histories[heir].latest.get(name) if heir in self.histories else None
        had_changed = theirs and any(each.digest and each.digest != theirs for each in held.values())
        return not (had_changed or (state.own - state.behind) & {heir, *self.holdings})

    def objection(self, name: str, heir: int, source: int, size: int) -> str | None:
        """Why rank `heir` of `size` cannot have the value that `source` holds."""
        holding = self.holdings[source][name]
        if holding.among is not None and (heir not in holding.among or size != len(self.histories)):
            return OF_OTHER_RANKS
        if holding.role in (Role.REPLICA, Role.SHARD) or self.is_kernels(name, heir):
            return None
        if holding.is_restored and size == len(self.histories):
            return None  # The rank's own value is about to be loaded into the copy.
        digests = [self._digest(name, rank) for rank in self.histories]
        if self.has_same_group(name, heir, source):
            return None
        if holding.role is Role.DEFINITION:
            return DIFFERS if len(set(filter(None, digests))) > 1 else None
        present = {each[name].digest if name in each else None for each in self.holdings.values()}
        if holding.was_saved_alike and present == {holding.digest} and (not holding.digest or self._began_alike(name)):
            return None
        # What one rank alone has agreed with may be its number.
        if len(digests) < 2 or not holding.digest:
            return DIFFERS
        is_agreed = set(digests) == {holding.digest} or (present == {holding.digest} and self._counts_alike(name))
        return None if is_agreed else DIFFERS

    def has_same_group(self, name: str, heir: int, source: int) -> bool:
        """Only the members of a process group have it, and those need not be all ranks."""
        digest = self._digest(name, source) or ""
        return digest.startswith(GROUP) and heir in self.histories and self._digest(name, heir) == digest

    def best_source(self, among: Iterable[int], heir: int, size: int) -> int | None:
        """The first of those that share the most training state with that rank."""

        def shared(source: int) -> int:
            replicas = (name for name, each in self.holdings[source].items() if each.role is Role.REPLICA)
            return sum(not self.objection(name, heir, source, size) for name in replicas)

        return max(among, key=shared, default=None)

    def _digest(self, name: str, rank: int) -> str | None:
        if rank not in self.holdings:
            return self.histories[rank].latest.get(name)
        return self.holdings[rank][name].digest if name in self.holdings[rank] else None

    def _said_by_step(self, name: str) -> list[set[str | None]]:
        """The ranks' digests of it, at each step of the last cell at which all have reported."""
        histories = list(self.histories.values())
        common = set(histories[0].by_step).intersection(*(each.by_step for each in histories))
        return [{each.by_step[steps].get(name) for each in histories} for steps in common]

    def _began_alike(self, name: str) -> bool:
        """Whether the last cell trained, and it was equal on all ranks each time that they said."""
        seen = [each for each in self._said_by_step(name) if each != {None}]
        return bool(seen) and all(len(each) == 1 for each in seen)

    def _counts_alike(self, name: str) -> bool:
        """Whether it is an integer that moved in the last cell, and was equal on all ranks each time that they said."""
        seen = self._said_by_step(name)
        values = set[str | None]().union(*seen) - {None}
        are_counts = all(value and value.startswith(COUNT) for value in values)
        return are_counts and len(values) > 1 and all(len(each) == 1 for each in seen)


def explanation(name: str, heir: int, reason: str, holder: int | None) -> str:
    """For whoever reads a name that a new rank went without."""
    first = f"Rank {heir} is new, and did not get `{name}`: {reason}."
    if reason == DIFFERS and holder is not None:
        copy = f"`%ddp pull {name} --rank {holder}` and `%ddp push {name}`"
        return f"{first} Assign it in a %%ddp cell, or give all ranks that of {name_ranks([holder])}: {copy}."
    return f"{first} Make it again in a %%ddp cell."
