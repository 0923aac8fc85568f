"""The default process group: form it, keep it when pasted scripts destroy it, and abort or destroy all groups."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import re
import sys
import time
import warnings
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _log, distributed
from ..._compat import torch_distributed, torch_loader, torch_store
from ..._process import timers
from .. import background, gpu
from .group_creation import GroupCreation
from .timeouts import FOR_EVER, GroupTimeouts

_UNUSED_TAG = 2**31 - 7
# gloo's thread wakes every 10 ms, which is all that an idle rank does, so it is allowed to wake later. But closing
# a connection can wait for that thread, so large groups get no such slack.
_SLACK_SECONDS, _MOST_WITH_SLACK = 0.01, 8
# One entry of torch's log, down to the end of its C++ stack.
_WATCHDOG_REPORT = re.compile(
    r"(\[rank\d+\]:)?\[E.*ProcessGroupNCCL\.cpp:\d+\].* raised the following async exception: (?s:.*?)\nframe #.*\n\n"
)

# Elsewhere gloo runs on libuv, where neither a timeout nor a closed socket wakes another waiter.
CAN_CLOSE_GLOO = sys.platform == "linux"


def find_backends() -> None:
    """torch looks for a backend among the entry points of all installed packages, the first time that it is named."""
    for backend in filter(dist.is_backend_available, ("gloo", "nccl")):
        dist.BackendConfig(dist.Backend(backend))


class ProcessGroups:
    """This rank's process groups."""

    def __init__(self) -> None:
        self._stock_init, self._stock_destroy = dist.init_process_group, dist.destroy_process_group
        # These are known once it has joined.
        self._rank, self._size, self._backend, self._master, self._port = 0, 0, "", "", 0
        self._store: Any = None
        self._timeout_was_set = False
        self._aborts: dict[Any, futures.Future[None]] = {}
        # In ns. The flight recorder's entries before this time belong to groups that were released.
        self._formed_at = math.inf
        self.timeouts = GroupTimeouts()
        self.creation = GroupCreation(self.timeouts.follow)
        torch_distributed.replace_init_and_destroy(self._init, _destroy_subgroup, FOR_EVER)
        torch_loader.note_sampler_epochs()

    @property
    def uses_nccl(self) -> bool:
        return self._backend == "nccl"

    def join(self, port: int, backend: str, is_late: bool) -> list[str]:
        """Returns lines for the user. A rank that `is_late` forms its groups when the others form theirs again."""
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._backend, self._master, self._port = backend, os.environ["MASTER_ADDR"], port
        os.environ["MASTER_PORT"] = str(port)
        torch_distributed.size_older_recorder()
        lines = self.creation.use_nccl() if self.uses_nccl else []
        if not is_late:
            self.form(0)
        return lines

    def wait_until_all_have_loaded(self) -> None:
        """Once in a rank's life. It is no collective, and the last to come does not wait."""
        if self._store.add("nbddp/loaded", 1) == self._size:
            self._store.set("nbddp/all loaded", "yes")
        else:
            self.creation.interruptibly(self._store.wait, ["nbddp/all loaded"])

    def end_cell(self) -> None:
        if self._timeout_was_set:
            self._timeout_was_set = False
            torch_distributed.set_timeout(FOR_EVER)

    def on_record(self) -> list[torch_distributed.Operation]:
        """The operations of these groups whose end the flight recorder has not seen, oldest first."""
        with contextlib.suppress(RuntimeError):  # After a fatal CUDA error, when nothing is under way any more.
            return [each for each in torch_distributed.unfinished_operations() if each.created >= self._formed_at]
        return []

    def unfinished(self) -> list[torch_distributed.Operation]:
        """Those of them that are still under way."""
        found = self.on_record()
        is_idle = any(each.abandoned for each in found) and not gpu.is_busy()
        return [each for each in found if not (each.abandoned and is_idle)]

    def in_flight(self) -> bool:
        """Whether NCCL has work on the GPU, or queued for it."""
        if not self.uses_nccl or gpu.is_lost():
            return False
        is_recorded = torch_distributed.COLLECTIVES.is_on
        return any(each.backend == "nccl" for each in self.unfinished()) if is_recorded else gpu.is_busy()

    def release(self) -> None:
        """From any thread: end every collective. The groups are useless afterwards."""
        _log.debug("aborting the process groups")
        for group in torch_distributed.process_groups().values():
            _close_gloo(group)
            if (nccl := torch_distributed.backends(group).get("nccl")) and group not in self._aborts:
                # An abort can itself hang, and that must not keep the other groups from theirs.
                self._aborts[group] = background.start("nccl-abort", nccl.abort)
        self._formed_at = math.inf
        self.creation.release(self._port)

    def without_abort_reports(self, output: str) -> str:
        """If torch's watchdog looks just as we abort NCCL, it logs that as an error. That goes to the debug log."""
        for found in _WATCHDOG_REPORT.finditer(output) if self._aborts else ():
            _log.debug("after the abort: %s", found[0])
            output = output.replace(found[0], "")
        return output

    def destroy(self) -> None:
        """Destroy all groups, in whatever state a fault or an earlier call has left them."""
        self.creation.end_abandoned_wait(self._port)
        # Otherwise the groups' threads may still wait for peers, and could never be joined.
        self.release()
        futures.wait(self._aborts.values())
        self._aborts, self._store = {}, None
        torch_distributed.forget_groups()
        if dist.is_initialized():  # That feature is off.
            self._stock_destroy()

    def form(self, generation: int) -> None:
        store = self._store = self.creation.interruptibly(torch_store.connect, self._master, self._port)
        # With the device given, NCCL connects now. Connecting at a first collective could not be aborted.
        device = distributed.device() if self.uses_nccl else None
        hook = sys.excepthook
        self._formed_at = time.time_ns()
        is_slack = self._backend == "gloo" and self._size <= _MOST_WITH_SLACK
        with timers.slack_for_new_threads(_SLACK_SECONDS) if is_slack else contextlib.nullcontext():
            self._stock_init(
                self._backend,
                store=dist.PrefixStore(f"nbddp/{generation}", store),
                rank=self._rank,
                world_size=self._size,
                timeout=FOR_EVER,
                device_id=device,
            )
        sys.excepthook = hook
        if device:
            # NCCL opens its links only now. If they are broken, it shows here rather than in the user's first step.
            dist.all_reduce(torch.zeros(1, device=device))
            gpu.wait()

    def _init(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        """Replaces init_process_group, since the group is there already."""
        asked = inspect.signature(stock).bind(*args, **kwargs).arguments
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
            self.timeouts.follow()


def _destroy_subgroup(stock: Any, group: Any = None) -> None:
    """Replaces destroy_process_group, since the next cell and its wrapped models need the default group."""
    if group is not None and group is not dist.group.WORLD:
        stock(group)


def _close_gloo(group: Any) -> None:
    # gloo has no abort, but it closes all of a group's connections when any wait on it times out.
    for peer in set(range(group.size())) - {group.rank()} if CAN_CLOSE_GLOO else ():
        with contextlib.suppress(RuntimeError):  # The timeout, or the group has no gloo.
            group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
