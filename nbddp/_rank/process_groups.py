"""The default process group: form it, keep it through pasted scripts, break it, and form it again."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import os
import socket
import sys
import threading
import time
import warnings
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from .. import _store, _torch_private, _training
from .._host import timers
from .._ship import notebook
from .._wire.channel import LOOPBACK
from . import frames, gpu

# A slow rank is never stopped.
_FOR_EVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 7
# gloo's thread wakes every 10 ms, which is all that an idle rank does. Closing a connection can wait for its next
# waking, so a group with many is left as it is.
_SLACK_SECONDS, _MOST_WITH_SLACK = 0.01, 8

_BOTH_BACKENDS = "cpu:gloo,cuda:nccl"
# Elsewhere gloo runs on libuv, where neither a timeout nor a closed socket wakes another waiter.
CAN_CLOSE_GLOO = sys.platform == "linux"

_NCCL_DEFAULTS = {
    # NCCL can be aborted safely only in this mode, and NVIDIA's own in-process restart also turns NVLS off.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "NCCL_NVLS_ENABLE": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(_FOR_EVER.total_seconds())),
    # With it, the flight recorder tells a collective that the GPU waits in from one that is still queued.
    "TORCH_NCCL_ENABLE_TIMING": "1",
    # Or the watchdog kills the process when it meets a fatal CUDA error.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After a timeout the watchdog would write a file on each rank, and keep new collectives waiting for a minute.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}

_hosted: list[Any] = []


def find_backends() -> None:
    """torch looks for a backend among the entry points of all installed packages, the first time that it is named."""
    for backend in filter(dist.is_backend_available, ("gloo", "nccl")):
        dist.BackendConfig(dist.Backend(backend))


def nccl_defaults(version: tuple[int, ...]) -> dict[str, str]:
    """The variables that a rank on this version of NCCL gets, unless the user has set them."""
    # NCCL 2.26 can hang at random in nonblocking mode, for which torch 2.7.1 stopped using it.
    return _NCCL_DEFAULTS | ({"TORCH_NCCL_USE_COMM_NONBLOCKING": "0"} if version[:2] == (2, 26) else {})


def store_port() -> int:
    """The port of torchrun's store. Without torchrun, start one on a free port of the loopback interface only."""
    if port := int(os.environ["MASTER_PORT"]):
        return port
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    port = int(listener.getsockname()[1])
    _hosted.append(_store.serve(listener))
    return port


class ProcessGroups:
    """This rank's process groups."""

    def __init__(self) -> None:
        self._stock_init, self._stock_destroy = dist.init_process_group, dist.destroy_process_group
        self._stock_recv = dist.ProcessGroup.recv
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._backend = ""
        self._master, self._port = os.environ["MASTER_ADDR"], 0
        self._timeout_was_set = False
        self._releasing = threading.Lock()
        self._retired: list[Any] = []
        self._aborts: list[threading.Thread] = []
        # While a group is made again, the name that it had.
        self._old_name: str | None = None
        # The group that the main thread is splitting, and how often each has been split.
        self._splitting: Any = None
        self._splits: collections.Counter[tuple[int, str]] = collections.Counter()
        self.formed_at = 0
        self.are_released = False

    @property
    def uses_nccl(self) -> bool:
        return self._backend == "nccl"

    @property
    def is_making_group(self) -> bool:
        """Whether the main thread is in a call that all ranks must make."""
        in_new_group = not _torch_private.NEW_GROUP_FRAMES.isdisjoint(frames.places(frames.main_frame()))
        return in_new_group or (self._splitting is not None and self._splitting is dist.group.WORLD)

    def join(self, port: int, backend: str) -> None:
        self._port, self._backend = port, backend
        os.environ["MASTER_PORT"] = str(port)
        _torch_private.set_default_timeouts(_FOR_EVER)
        _torch_private.size_older_recorder()
        _torch_private.wrap_group_creation(self._create)
        if self.uses_nccl:
            for name, value in nccl_defaults(torch.cuda.nccl.version()).items():
                os.environ.setdefault(name, value)
            if stock := getattr(dist.ProcessGroup, "split_group", None):
                dist.ProcessGroup.split_group = self._splitter(stock)  # type: ignore[method-assign]
        self._form(0)
        for name, ours in (("init_process_group", self._init), ("destroy_process_group", self._destroy)):
            replacement = functools.wraps(getattr(dist, name))(lambda *a, _ours=ours, **k: _ours(*a, **k))
            setattr(dist, name, replacement)
            setattr(dist.distributed_c10d, name, replacement)

    def end_cell(self) -> None:
        if self._timeout_was_set:
            self._timeout_was_set = False
            _torch_private.set_timeout(_FOR_EVER)

    def unfinished(self) -> list[_torch_private.Operation]:
        """What these groups have under way, oldest first."""
        found = self._on_record()
        is_idle = any(each.abandoned for each in found) and not gpu.is_busy()
        return [each for each in found if not (each.abandoned and is_idle)]

    def timed_out(self) -> list[_torch_private.Operation] | None:
        """NCCL's operations that outlasted their group's timeout, whether or not they have ended since."""
        return [each for each in self._on_record() if each.exceeded] or None if self.uses_nccl else None

    def in_flight(self) -> bool:
        """Whether NCCL has work on the GPU, or queued for it."""
        return self.uses_nccl and not gpu.is_lost() and any(each.backend == "nccl" for each in self.unfinished())

    def release(self) -> None:
        """From another thread: end every collective. The groups are useless afterwards."""
        with self._releasing:
            for group in _torch_private.process_groups().values():
                self._close_gloo(group)
                if "nccl" in _torch_private.backends(group) and not self.are_released:
                    # An abort can itself hang, and that must not keep the other groups from theirs.
                    abort = functools.partial(_torch_private.abort_group, group)
                    self._aborts.append(threading.Thread(target=abort, name="nbddp-nccl-abort", daemon=True))
                    self._aborts[-1].start()
            self.are_released = True
            if self.is_making_group and (__name__, _await_ranks.__name__) not in frames.places(frames.main_frame()):
                self._close_store_connections()

    def rebuild(self, generation: int) -> dict[int, Any]:
        """Replace every group with a new one of its name, ranks and options. Returns the new by the id of the old."""
        while self._aborts:
            self._aborts.pop().join()
        with self._releasing:
            old, created = _torch_private.process_groups(), _torch_private.groups_created()
            mine = {
                name: (tuple(dist.get_process_group_ranks(group)), _backend_of(group)) for name, group in old.items()
            }
            options = {name: _torch_private.group_options(group) for name, group in old.items()}
            # The old groups' threads may still wait for peers, and could then never be joined.
            for name in old:
                self._close_gloo(old[name])
            if any("nccl" in backend for _, backend in mine.values()):
                _torch_private.abort_all_groups()
            elif dist.is_initialized():
                self._stock_destroy()
            self.are_released = False
        self._form(generation)
        everyone: list[Any] = [None] * self._size
        dist.all_gather_object(everyone, (mine, created))
        default, *subgroups = sorted({name for theirs, _ in everyone for name in theirs}, key=lambda n: (len(n), n))
        new: dict[str, Any] = {default: dist.group.WORLD}
        for name in subgroups:
            # Ranks that disagreed about making a group can have different ones under one name.
            for ranks, backend in sorted({theirs[name] for theirs, _ in everyone if name in theirs}):
                is_mine = mine.get(name) == (ranks, backend)
                is_agreed = all(everyone[rank][0].get(name) == (ranks, backend) for rank in ranks)
                # Device meshes and compiled code know a group by its name.
                self._old_name = name if is_agreed and is_mine else f"{name}.{ranks[0]}.{len(ranks)}.{generation}"
                try:
                    group = _torch_private.new_group_in_order(
                        ranks, backend=backend, **options[name] if is_mine else {}
                    )
                finally:
                    self._old_name = None
                if is_mine:
                    new[name] = group
        _torch_private.set_groups_created(max(_torch_private.groups_created(), *(count for _, count in everyone)))
        replacements = {id(group): new[name] for name, group in old.items()}
        self._retired = list(old.values())
        del old
        _redirect(self._retired, replacements)
        return replacements

    def drop_retired(self) -> None:
        """Free the old groups' threads and sockets. Call it once nothing else holds them."""
        retired, self._retired = self._retired, []
        # A group's destructor joins its threads, which a bad transfer can have stranded.
        thread = threading.Thread(target=retired.clear, name="nbddp-drop-groups", daemon=True)
        thread.start()
        thread.join(1)

    def _on_record(self) -> list[_torch_private.Operation]:
        with contextlib.suppress(RuntimeError):  # After a fatal CUDA error, when nothing is under way any more.
            if not self.are_released:
                return [each for each in _torch_private.unfinished_operations() if each.created >= self.formed_at]
        return []

    def _form(self, generation: int) -> None:
        store = _store.connect(self._master, self._port)
        # With the device given, NCCL connects now. Connecting at a first collective could not be aborted.
        device = _training.device() if self.uses_nccl else None
        hook = sys.excepthook
        self.formed_at = time.time_ns()
        is_slack = self._backend == "gloo" and self._size <= _MOST_WITH_SLACK
        with timers.slack_for_new_threads(_SLACK_SECONDS) if is_slack else contextlib.nullcontext():
            self._stock_init(
                self._backend,
                store=dist.PrefixStore(f"nbddp/{generation}", store),
                rank=self._rank,
                world_size=self._size,
                timeout=_FOR_EVER,
                device_id=device,
            )
        sys.excepthook = hook
        if device:
            # NCCL opens its links only now. If they are broken, it shows here rather than in the user's first step.
            dist.all_reduce(torch.zeros(1, device=device))
            gpu.wait()

    def _create(
        self, create: Any, size: int, rank: int, ranks: list[int], backend: str, store: Any, name: str, **options: Any
    ) -> tuple[Any, Any]:
        """Around the making of any group. `ranks` is empty for the default one."""
        if self.uses_nccl and ranks:
            if backend == "gloo" and self._rank not in ranks:
                # torch would split NCCL's communicator here, which the members do not join.
                return dist.GroupMember.NON_GROUP_MEMBER, None
            if backend != "gloo" and name.isdigit():  # The others are made by their members alone.
                _await_ranks(store, name, self._size)
        both = backend == "nccl" and dist.is_gloo_available()
        group, store = create(
            size, rank, ranks, _BOTH_BACKENDS if both else backend, store, self._old_name or name, **options
        )
        if both and group != dist.GroupMember.NON_GROUP_MEMBER:
            # Lightning and users' scripts compare it with "nccl".
            _torch_private.rename_backend(group, backend)
        return group, store

    def _splitter(self, stock: Any) -> Any:
        """Device meshes make their groups in this way."""

        def split_group(parent: Any, *args: Any, **kwargs: Any) -> Any:
            self._splits[key := (self.formed_at, parent.group_name)] += 1
            self._splitting = parent
            try:
                _await_ranks(parent.get_group_store(), f"split {self._splits[key]}", parent.size())
                return stock(parent, *args, **kwargs)
            finally:
                self._splitting = None

        return split_group

    def _init(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for init_process_group: the group is there already."""
        asked = inspect.signature(self._stock_init).bind(*args, **kwargs).arguments
        for name, actual in (("rank", self._rank), ("world_size", self._size)):
            if asked.get(name, -1) not in (-1, actual):
                raise ValueError(
                    f"init_process_group was given {name}={asked[name]}, but here it is {actual}. "
                    "Leave it out, or use `%ddp restart -n N` for another number of ranks."
                )
        if (backend := asked.get("backend")) and self._backend not in backend.lower():
            warnings.warn(
                f"init_process_group asked for {backend}, but these ranks use {self._backend} and go on with it. "
                "`%ddp restart --backend` chooses.",
                stacklevel=3,
            )
        if asked.get("timeout"):
            self._timeout_was_set = True
            _torch_private.set_timeout(asked["timeout"])

    def _destroy(self, group: Any = None) -> None:
        """Stands in for destroy_process_group: the next cell, and its wrapped models, need the default group."""
        if group is not None and group is not dist.group.WORLD:
            self._stock_destroy(group)

    def _close_gloo(self, group: Any) -> None:
        # gloo has no abort, but it closes all of a group's connections when any wait on it times out.
        if not CAN_CLOSE_GLOO or "gloo" not in _torch_private.backends(group):
            return
        for peer in range(group.size()):
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    self._stock_recv(group, [torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )

    def _close_store_connections(self) -> None:
        process: Any = psutil.Process()
        # Before psutil 6 it has the other name.
        for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
            if connection.raddr and connection.raddr.port == self._port:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
                    sock.shutdown(socket.SHUT_RDWR)


def _await_ranks(store: Any, name: str, count: int) -> None:
    """Before a new communicator. A rank that waited for the others inside NCCL's set-up could not be released."""
    arrived = store.add(f"arrived/{name}", 1)
    while arrived < count:
        time.sleep(0.005)
        arrived = store.add(f"arrived/{name}", 0)


def _backend_of(group: Any) -> str:
    return str(dist.get_backend(group))


def _redirect(old: list[Any], replacements: dict[int, Any]) -> None:
    """Variables, wrappers, SyncBatchNorm layers and the states of comm hooks all hold groups."""
    # The namespace was made in the template, and the collector no longer knows what was made there.
    for holder in (notebook.namespace(), *gc.get_referrers(*old)):
        if isinstance(holder, list) and holder is not old:
            holder[:] = [replacements.get(id(item), item) for item in holder]
        elif inspect.isframe(holder) or isinstance(holder, tuple | list):
            continue
        elif isinstance(holder, dict) or hasattr(holder, "__dict__"):
            fields = holder if isinstance(holder, dict) else vars(holder)
            fields.update({key: replacements[id(item)] for key, item in fields.items() if id(item) in replacements})
        else:
            for name in getattr(type(holder), "__slots__", ()):
                if id(item := getattr(holder, name, None)) in replacements:
                    setattr(holder, name, replacements[id(item)])
