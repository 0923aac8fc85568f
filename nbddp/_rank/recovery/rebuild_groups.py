"""Create every subgroup again with its name, ranks and options, and put the new groups where the old ones were."""

from __future__ import annotations

import contextlib
import gc
from concurrent import futures
from typing import Any

import torch.distributed as dist

from ..._compat import torch_distributed
from ..._introspect import notebook, objects
from .. import background
from ..collectives.group_creation import GroupCreation


class GroupRebuild:
    """Describes the groups as they are when it is made, and lasts through all attempts to replace them."""

    def __init__(self) -> None:
        self._created = torch_distributed.groups_created()
        # By the name that each group had at first: its ranks and backend, its options, and its newest object.
        self._members: dict[str, tuple[tuple[int, ...], str]] = {}
        self._options: dict[str, dict[str, Any]] = {}
        self._newest: dict[str, Any] = {}
        # The objects of earlier generations, with those names. The user's objects may hold any of them.
        self._old: list[tuple[str, Any]] = []
        for name, group in torch_distributed.process_groups().items():
            with contextlib.suppress(KeyError):  # The fault cut its creation short.
                self._members[name] = tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group))
                self._options[name], self._newest[name] = torch_distributed.group_options(group), group

    def note_old(self) -> None:
        """Before the groups are destroyed."""
        self._old += [*self._newest.items(), *(("", group) for group in torch_distributed.process_groups().values())]

    def create_subgroups(self, creation: GroupCreation, generation: int) -> None:
        """On all ranks at once, in a new default group."""
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (self._members, self._created))
        default, *subgroups = sorted({name for theirs, _ in everyone for name in theirs}, key=lambda n: (len(n), n))
        self._newest[default] = dist.group.WORLD
        for name in subgroups:
            # Ranks that disagreed about creating a group can have different ones under one name.
            for ranks, backend in sorted({theirs[name] for theirs, _ in everyone if name in theirs}):
                is_mine = self._members.get(name) == (ranks, backend)
                is_agreed = all(everyone[rank][0].get(name) == (ranks, backend) for rank in ranks)
                # Device meshes and compiled code know a group by its name.
                new_name = name if is_agreed and is_mine else f"{name}.{ranks[0]}.{len(ranks)}.{generation}"
                group = creation.new_group(new_name, ranks, backend=backend, **(self._options[name] if is_mine else {}))
                if is_mine:
                    self._newest[name] = group
        torch_distributed.set_groups_created(max(torch_distributed.groups_created(), *(count for _, count in everyone)))

    def replace_references(self) -> dict[int, Any]:
        """In variables, wrappers, layers and comm hooks' states. Returns the new groups by the old ones' ids."""
        new = {id(group): self._newest[name] for name, group in self._old if name}
        # The namespace was made in the fork server, and the collector no longer tracks what was made there.
        holders: list[Any] = [notebook.namespace(), *gc.get_referrers(*(group for _, group in self._old))]
        for holder in holders:
            if issubclass(type(holder), list):
                list.__setitem__(holder, slice(None), [new.get(id(item), item) for item in list.copy(holder)])
            for fields in (holder, objects.variables(holder)):
                if issubclass(type(fields), dict):
                    dict.update(fields, {key: new[id(item)] for key, item in objects.items(fields) if id(item) in new})
            for slot in objects.slots(type(holder)).values():
                with contextlib.suppress(AttributeError, KeyError):  # The slot is empty, or holds something else.
                    slot.__set__(holder, new[id(slot.__get__(holder))])
        return new

    def drop_old(self) -> None:
        """Free the old groups' threads and sockets, once nothing else holds them."""
        old, self._old = self._old, []
        # A group's destructor joins its threads, which a broken transfer can have left waiting for good.
        futures.wait([background.start("drop-groups", old.clear)], 1)
