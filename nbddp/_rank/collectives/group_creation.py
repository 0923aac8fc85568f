"""What happens around the making of any process group, be it by the user, a library or recovery."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..._compat import torch_distributed
from .. import main_thread

_BOTH_BACKENDS = "cpu:gloo,cuda:nccl"
_NCCL_DEFAULTS = {
    # NCCL can be aborted safely only in this mode, and NVIDIA's own in-process restart also turns NVLS off.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "NCCL_NVLS_ENABLE": "0",
    # Ten years, since a slow rank is never stopped.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "315360000",
    # After a timeout the watchdog would write a file on each rank, and keep new collectives waiting for a minute.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def nccl_defaults(version: tuple[int, ...]) -> dict[str, str]:
    """The variables that a rank on this version of NCCL gets, unless the user has set them."""
    # NCCL 2.26 can hang at random in nonblocking mode, for which torch 2.7.1 stopped using it.
    return _NCCL_DEFAULTS | ({"TORCH_NCCL_USE_COMM_NONBLOCKING": "0"} if version[:2] == (2, 26) else {})


class GroupCreation:
    def __init__(self) -> None:
        self._uses_nccl = False
        # The name that the next group is to have, and the group that the main thread is splitting.
        self._name: str | None = None
        self._splitting: Any = None
        self.awaits_ranks = False
        # What the user should know about the settings, if anything.
        self.note = ""

    @property
    def is_under_way(self) -> bool:
        """Whether the main thread is making a group in a call that all ranks must make."""
        in_new_group = not torch_distributed.NEW_GROUP_FRAMES.isdisjoint(main_thread.places(main_thread.main_frame()))
        return in_new_group or (self._splitting is not None and self._splitting is dist.group.WORLD)

    def install(self, uses_nccl: bool) -> None:
        self._uses_nccl = uses_nccl
        torch_distributed.wrap_group_creation(self._create)
        if not uses_nccl:
            return
        for name, value in nccl_defaults(torch.cuda.nccl.version()).items():
            os.environ.setdefault(name, value)
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            # At that level each collective first waits in a hidden group, from which nothing could release it.
            dist.set_debug_level(dist.DebugLevel.INFO)
            self.note = "TORCH_DISTRIBUTED_DEBUG=DETAIL would keep these ranks from recovering, so they use INFO."
        # Device meshes make their groups with it. Older versions of torch lack it.
        with contextlib.suppress(AttributeError):
            stock = dist.ProcessGroup.split_group
            dist.ProcessGroup.split_group = lambda *a, **k: self._split(stock, *a, **k)  # type: ignore[method-assign]

    def new_group(self, name: str, ranks: Iterable[int], **options: Any) -> Any:
        self._name = name
        try:
            return torch_distributed.new_group_in_order(ranks, **options)
        finally:
            self._name = None

    def _create(
        self, create: Any, size: int, rank: int, ranks: list[int], backend: str, store: Any, name: str, **options: Any
    ) -> tuple[Any, Any]:
        """`ranks` is empty for the default group."""
        if self._uses_nccl and ranks:
            if backend == "gloo" and dist.get_rank() not in ranks:
                # torch would split NCCL's communicator here, which the members do not join.
                return dist.GroupMember.NON_GROUP_MEMBER, None
            if backend != "gloo" and name.isdigit():  # The others are made by their members alone.
                self._await_ranks(store, dist.get_world_size())
        both = backend == "nccl" and dist.is_gloo_available()
        backends = _BOTH_BACKENDS if both else backend
        group, store = create(size, rank, ranks, backends, store, self._name or name, **options)
        if both and group != dist.GroupMember.NON_GROUP_MEMBER:
            # Lightning and users' scripts compare it with "nccl".
            torch_distributed.rename_backend(group, backend)
        return group, store

    def _split(self, stock: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        self._splitting = parent
        try:
            self._await_ranks(parent.get_group_store(), parent.size())
            return stock(parent, *args, **kwargs)
        finally:
            self._splitting = None

    def _await_ranks(self, store: Any, count: int) -> None:
        """A barrier. A rank that waited for the others inside NCCL's set-up could not be released."""
        self.awaits_ranks = True
        try:
            arrived = store.add("arrived", 1)
            complete = arrived + -arrived % count
            while arrived < complete:
                time.sleep(0.005)
                arrived = store.add("arrived", 0)
        finally:
            self.awaits_ranks = False
