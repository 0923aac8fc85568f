"""The default process group: form it, keep it through pasted scripts, break it, and form it again."""

from __future__ import annotations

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

from ... import distributed
from ..._compat import torch_distributed, torch_store
from ..._introspect import notebook
from ..._process import timers
from ..._protocol.channel import LOOPBACK
from .. import gpu
from .group_creation import GroupCreation

# A slow rank is never stopped.
_FOR_EVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 7
# gloo's thread wakes every 10 ms, which is all that an idle rank does. Closing a connection can wait for its next
# waking, so a group with many is left as it is.
_SLACK_SECONDS, _MOST_WITH_SLACK = 0.01, 8

# Elsewhere gloo runs on libuv, where neither a timeout nor a closed socket wakes another waiter.
CAN_CLOSE_GLOO = sys.platform == "linux"

_hosted: list[Any] = []


def find_backends() -> None:
    """torch looks for a backend among the entry points of all installed packages, the first time that it is named."""
    for backend in filter(dist.is_backend_available, ("gloo", "nccl")):
        dist.BackendConfig(dist.Backend(backend))


def store_port() -> int:
    """The port of torchrun's store. Without torchrun, start one on a free port of the loopback interface only."""
    if port := int(os.environ["MASTER_PORT"]):
        return port
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    port = int(listener.getsockname()[1])
    _hosted.append(torch_store.serve(listener))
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
        self.creation = GroupCreation()
        self.formed_at = 0
        self.are_released = False

    @property
    def uses_nccl(self) -> bool:
        return self._backend == "nccl"

    def join(self, port: int, backend: str) -> None:
        self._port, self._backend = port, backend
        os.environ["MASTER_PORT"] = str(port)
        torch_distributed.set_default_timeouts(_FOR_EVER)
        torch_distributed.size_older_recorder()
        self.creation.install(self.uses_nccl)
        self._form(0)
        for name, ours in (("init_process_group", self._init), ("destroy_process_group", self._destroy)):
            replacement = functools.wraps(getattr(dist, name))(lambda *a, _ours=ours, **k: _ours(*a, **k))
            setattr(dist, name, replacement)
            setattr(dist.distributed_c10d, name, replacement)

    def end_cell(self) -> None:
        if self._timeout_was_set:
            self._timeout_was_set = False
            torch_distributed.set_timeout(_FOR_EVER)

    def unfinished(self) -> list[torch_distributed.Operation]:
        """What these groups have under way, oldest first."""
        found = self._on_record()
        is_idle = any(each.abandoned for each in found) and not gpu.is_busy()
        return [each for each in found if not (each.abandoned and is_idle)]

    def timed_out(self) -> list[torch_distributed.Operation]:
        """NCCL's operations that outlasted their group's timeout, whether or not they have ended since."""
        return [each for each in self._on_record() if each.exceeded] if self.uses_nccl else []

    def in_flight(self) -> bool:
        """Whether NCCL has work on the GPU, or queued for it."""
        return self.uses_nccl and not gpu.is_lost() and any(each.backend == "nccl" for each in self.unfinished())

    def release(self) -> None:
        """From another thread: end every collective. The groups are useless afterwards."""
        with self._releasing:
            for group in torch_distributed.process_groups().values():
                self._close_gloo(group)
                if "nccl" in torch_distributed.backends(group) and not self.are_released:
                    # An abort can itself hang, and that must not keep the other groups from theirs.
                    abort = functools.partial(torch_distributed.abort_group, group)
                    self._aborts.append(threading.Thread(target=abort, name="nbddp-nccl-abort", daemon=True))
                    self._aborts[-1].start()
            self.are_released = True
            if self.creation.is_under_way and not self.creation.awaits_ranks:
                self._close_store_connections()

    def rebuild(self, generation: int) -> dict[int, Any]:
        """Replace every group with a new one of its name, ranks and options. Returns the new by the id of the old."""
        while self._aborts:
            self._aborts.pop().join()
        with self._releasing:
            old, created = torch_distributed.process_groups(), torch_distributed.groups_created()
            mine = {
                name: (tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group)))
                for name, group in old.items()
            }
            options = {name: torch_distributed.group_options(group) for name, group in old.items()}
            # The old groups' threads may still wait for peers, and could then never be joined.
            for name in old:
                self._close_gloo(old[name])
            if any("nccl" in backend for _, backend in mine.values()):
                torch_distributed.abort_all_groups()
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
                new_name = name if is_agreed and is_mine else f"{name}.{ranks[0]}.{len(ranks)}.{generation}"
                group = self.creation.new_group(new_name, ranks, backend=backend, **(options[name] if is_mine else {}))
                if is_mine:
                    new[name] = group
        torch_distributed.set_groups_created(max(torch_distributed.groups_created(), *(count for _, count in everyone)))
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

    def _on_record(self) -> list[torch_distributed.Operation]:
        with contextlib.suppress(RuntimeError):  # After a fatal CUDA error, when nothing is under way any more.
            if not self.are_released:
                return [each for each in torch_distributed.unfinished_operations() if each.created >= self.formed_at]
        return []

    def _form(self, generation: int) -> None:
        store = torch_store.connect(self._master, self._port)
        # With the device given, NCCL connects now. Connecting at a first collective could not be aborted.
        device = distributed.device() if self.uses_nccl else None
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
            torch_distributed.set_timeout(asked["timeout"])

    def _destroy(self, group: Any = None) -> None:
        """Stands in for destroy_process_group: the next cell, and its wrapped models, need the default group."""
        if group is not None and group is not dist.group.WORLD:
            self._stock_destroy(group)

    def _close_gloo(self, group: Any) -> None:
        # gloo has no abort, but it closes all of a group's connections when any wait on it times out.
        if not CAN_CLOSE_GLOO or "gloo" not in torch_distributed.backends(group):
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
