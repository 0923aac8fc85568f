"""Private names of torch's, for process groups and the flight recorder."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

NEW_GROUP_FRAMES = {("torch.distributed.distributed_c10d", "_new_group_with_tag")}
WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")


def _c10d() -> Any:
    import torch.distributed

    return torch.distributed.distributed_c10d


def process_groups() -> dict[str, Any]:
    """The groups that this rank belongs to, by name, oldest first. A group has one name on all ranks."""
    return {name: group for group, name in list(_c10d()._world.pg_names.items())}


def groups_created() -> int:
    return int(_c10d()._world.group_count)


def set_groups_created(count: int) -> None:
    _c10d()._world.group_count = count


def backends(group: Any) -> dict[str, Any]:
    """A group's backends, by name. One with NCCL's has gloo's too, for tensors on the CPU."""
    found = map(group._get_backend, group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {backend.name(): getattr(backend, "wrapped_pg", backend) for backend in found}


def sequence_number(backend: Any) -> int:
    """Counts its collectives and, on gloo, its sends and receives."""
    return int(backend._get_sequence_number_for_group())


def wrap_group_creation(wrapper: Callable[..., Any]) -> None:
    """However a group is made, `wrapper(create, size, rank, ranks, backend, store, name, **options)` does it.

    It is called on the ranks that are not members too, and returns the group and its store.
    """
    _c10d()._new_process_group_helper = functools.partial(wrapper, _c10d()._new_process_group_helper)


def rename_backend(group: Any, name: str) -> None:
    """Set what `get_backend` says of it."""
    groups = _c10d()._world.pg_map
    groups[group] = (name, groups[group][1])


def group_options(group: Any) -> dict[str, Any]:
    """The arguments with which `new_group` makes one like it, but for the ranks and the backend."""
    found = backends(group)
    options = (found.get("nccl") or found["gloo"]).options
    return {"timeout": options._timeout, "group_desc": group.group_desc, "pg_options": found.get("nccl") and options}


def new_group_in_order(ranks: Iterable[int], **options: Any) -> Any:
    """`split_group` can have put ranks in any order. Only newer versions of `new_group` can do the same."""
    in_order = {"sort_ranks": False} if "sort_ranks" in inspect.signature(_c10d().new_group).parameters else {}
    return _c10d().new_group(list(ranks), **options, **in_order)


@dataclass(frozen=True)
class Operation:
    """A collective, a send, a receive or a batch of them, as the flight recorder has it."""

    group: str
    backend: str
    name: str
    thread: int
    # In ns.
    created: int
    # Whether the GPU has come to it. Always true of gloo's.
    started: bool
    # As in "4 Float", if every rank must pass the same.
    size: str
    # "send" or "recv", and the peer's rank within the group.
    transfers: tuple[tuple[str, int], ...]
    # The group's timeout in seconds, if NCCL's has passed.
    exceeded: float | None
    # NCCL's watchdog has given up on it, and so nobody will note its end.
    abandoned: bool


_SAME_SIZE = re.compile(r"all_reduce|broadcast|reduce|_?all_?gather(_base)?|_?reduce_scatter(_base)?")


def unfinished_operations() -> list[Operation]:
    """Oldest first. gloo's sends and receives are not among them."""
    entries = _flight_record(only_active=True)
    # The parts of a batch stay "scheduled" for good. Only the entry after them has the state, and it may have ended.
    if any(_is_nccl(entry) and entry["state"] == "scheduled" for entry in entries):
        entries = _flight_record(only_active=False)

    def launch(entry: dict[str, Any]) -> object:
        return (entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]) if _is_nccl(entry) else id(entry)

    found = []
    for _, batch in itertools.groupby(entries, launch):
        *parts, entry = batch
        # gloo's `state` never leaves "scheduled".
        if entry["state"] != "completed" and (_is_nccl(entry) or not (entry["retired"] or entry.get("is_p2p"))):
            found.append(_operation(entry, parts))
    return found


def _is_nccl(entry: dict[str, Any]) -> bool:
    return bool(entry["profiling_name"].startswith("nccl:"))


def _operation(entry: dict[str, Any], parts: list[dict[str, Any]]) -> Operation:
    backend, _, name = entry["profiling_name"].partition(":")
    transfers = re.findall(r"(send|recv) \d+(?:->|<-)(\d+)", " ".join(e["profiling_name"] for e in (*parts, entry)))
    has_size = backend == "nccl" and _SAME_SIZE.fullmatch(name)
    timeout = entry["timeout_ms"] / 1000
    return Operation(
        group=entry["process_group"][0],
        backend=backend,
        name="barrier" if name == "all_reduce_barrier" else name,
        thread=int(entry.get("thread_id") or 0),
        created=entry["time_created_ns"],
        started=backend != "nccl" or entry["state"] == "started" or entry["retired"],
        size=f"{sum(map(math.prod, entry['input_sizes']))} {entry['input_dtypes'][0]}" if has_size else "",
        transfers=tuple((kind, int(peer)) for kind, peer in transfers),
        exceeded=timeout if backend == "nccl" and time.time() - entry["time_created_ns"] / 1e9 > timeout else None,
        abandoned=entry["retired"],
    )


def is_in_nccl_collective() -> bool:
    """As the watchdog saw the GPU at most 0.1 s ago. It makes no call to CUDA, and costs next to nothing."""
    import torch

    uids = {str(nccl.uid) for group in process_groups().values() if (nccl := backends(group).get("nccl"))}
    record = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(False, False, True))  # type: ignore[attr-defined]
    return any(
        int(status["last_started_collective"]) > (completed := int(status["last_completed_collective"]))
        and int(status["last_enqueued_collective"]) != completed
        for uid, status in record.get("pg_status", {}).items()
        if uid in uids
    )


def collective_sizes(since: int) -> list[int]:
    """For each collective that the recorder still has from that time on (in ns), its floating-point elements.

    Gathers count as 0. They are how predictions are collected, and seldom how weights are.
    """
    return [
        sum(
            math.prod(shape)
            for shape, kind in zip(entry["input_sizes"], entry["input_dtypes"], strict=False)
            if ("Float" in kind or kind in ("Half", "Double")) and "gather" not in entry["profiling_name"]
        )
        for entry in _flight_record(only_active=False)
        if entry["time_created_ns"] >= since
    ]


def _flight_record(only_active: bool) -> list[dict[str, Any]]:
    import torch

    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            entries += pickle.loads(dump(True, False, only_active)).get("entries", [])
    return entries


def records_gloo() -> bool:
    """Before torch 2.8, the flight recorder knows only NCCL's collectives."""
    import torch

    return hasattr(torch._C._distributed_c10d, "_dump_fr_trace")


def size_older_recorder() -> None:
    """It reads another variable, which newer versions warn about."""
    if not records_gloo():
        os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ.get("TORCH_FR_BUFFER_SIZE", "0")


def collective_in(frame: FrameType | None) -> tuple[Any, str] | None:
    """The group and the name of the collective, if this is the frame of one of torch.distributed's."""
    if frame is None or frame.f_globals is not vars(_c10d()) or frame.f_code.co_name in ("send", "recv"):
        return None
    return frame.f_locals.get("group") or _c10d().GroupMember.WORLD, frame.f_code.co_name


def set_default_timeouts(timeout: timedelta) -> None:
    _c10d().default_pg_timeout = _c10d().default_pg_nccl_timeout = timeout


def set_timeout(timeout: timedelta) -> None:
    (getattr(_c10d(), "set_timeout", None) or _c10d()._set_pg_timeout)(timeout)


def abort_group(group: Any) -> None:
    """For NCCL. In torch 2.6 only the backend has the method."""
    (group if hasattr(group, "abort") else group._get_backend(sys.modules["torch"].device("cuda"))).abort()


def abort_all_groups() -> None:
    _c10d()._abort_process_group()
