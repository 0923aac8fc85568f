"""What happens around the creation of any process group, whether by the user, a library or recovery."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ... import distributed
from ..._compat import torch_distributed
from .. import background, main_thread

_T = TypeVar("_T")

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
    def __init__(self, on_created: Callable[[], None]) -> None:
        self._on_created, self._uses_nccl = on_created, False
        # The name that the next group is to have, and the group that the main thread is splitting.
        self._name: str | None = None
        self._splitting: Any = None
        # The store in which all ranks are to meet before NCCL sets up the next group.
        self._barrier_store: Any = None
        # The call of `interruptibly` that has not returned, or that an interrupt left behind.
        self._wait: futures.Future[Any] | None = None
        torch_distributed.wrap_group_creation(self._create)
        # gloo waits for its peers in the store and then on its own sockets, and nothing can end the second wait.
        torch_distributed.wrap_group_method("ProcessGroupGloo.__init__", self.interruptibly)

    @property
    def is_under_way(self) -> bool:
        """Whether the main thread is creating a group in a call that all ranks must make."""
        in_new_group = not torch_distributed.NEW_GROUP_FRAMES.isdisjoint(main_thread.places(main_thread.main_frame()))
        return in_new_group or (self._splitting is not None and self._splitting is dist.group.WORLD)

    def use_nccl(self) -> list[str]:
        """Returns lines for the user."""
        self._uses_nccl = True
        torch_distributed.wrap_group_method("ProcessGroupNCCL.__init__", self._init_nccl)
        torch_distributed.wrap_group_method("ProcessGroup.split_group", self._split)
        for name, value in nccl_defaults(torch.cuda.nccl.version()).items():
            os.environ.setdefault(name, value)
        if dist.get_debug_level() != dist.DebugLevel.DETAIL:
            return []
        # At that level each collective first waits in a hidden group, from which nothing could release it.
        dist.set_debug_level(dist.DebugLevel.INFO)
        return ["TORCH_DISTRIBUTED_DEBUG=DETAIL would keep these ranks from recovering, so they use INFO."]

    def new_group(self, name: str, ranks: Iterable[int], **options: Any) -> Any:
        self._name = name
        try:
            return torch_distributed.new_group_in_order(ranks, **options)
        finally:
            self._name = None

    def interruptibly(self, call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Make a call that waits for other ranks in C++ on another thread, which an interrupt leaves behind."""
        wait = background.start("connect", lambda: call(*args, **kwargs))
        self._wait = wait
        background.join(wait)
        self._wait = None
        return wait.result()

    def release(self, port: int) -> None:
        """From another thread: end the main thread's wait for NCCL's id, which comes through the store."""
        places = main_thread.places(main_thread.main_frame())
        if self._wait is None and {(__name__, "_create"), (__name__, "_split")} & set(places):
            _close_connections(port)

    def end_abandoned_wait(self, port: int) -> None:
        if self._wait:
            _close_connections(port)
            futures.wait([self._wait], 1)
            self._wait = None

    def _create(self, create: Any, ranks: list[int], backend: str, store: Any, name: str) -> tuple[Any, Any]:
        """`ranks` is empty for the default group."""
        # Groups with hashed names are created by their members alone.
        self._barrier_store = store if self._uses_nccl and "nccl" in backend and name.isdigit() else None
        if self._uses_nccl and ranks and dist.get_rank() not in ranks:
            if "nccl" not in backend:
                # torch would split NCCL's communicator here, which the members do not join.
                return dist.GroupMember.NON_GROUP_MEMBER, None
            self._wait_for_all_ranks()
        both = backend == "nccl" and dist.is_gloo_available()
        group, store = create(backend=_BOTH_BACKENDS if both else backend, group_name=self._name or name)
        if both and group != dist.GroupMember.NON_GROUP_MEMBER:
            # Lightning and users' scripts compare it with "nccl".
            torch_distributed.rename_backend(group, backend)
        self._on_created()
        return group, store

    def _init_nccl(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        # This is the last point before NCCL connects, so no rank waits in there for one that has failed earlier.
        self._wait_for_all_ranks()

    def _wait_for_all_ranks(self) -> None:
        store, self._barrier_store = self._barrier_store, None
        if store is not None:
            self.interruptibly(_barrier, store, distributed.world_size())

    def _split(self, stock: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        self._splitting = parent
        try:
            self.interruptibly(_barrier, parent.get_group_store(), parent.size())
            return stock(parent, *args, **kwargs)
        finally:
            self._splitting = None


def _barrier(store: Any, count: int) -> None:
    """Before NCCL's set-up, since a rank that waited for the others in there could not be released."""
    number, position = divmod(store.add("arrived", 1) - 1, count)
    if position == count - 1:
        store.set(f"all arrived {number}", "yes")
    store.wait([f"all arrived {number}"])


def _close_connections(port: int) -> None:
    process: Any = psutil.Process()
    # Before psutil 6 it has the other name.
    for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
        if connection.raddr and connection.raddr.port == port:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
                sock.shutdown(socket.SHUT_RDWR)
