"""torch's private names for process groups and the flight recorder, and the patches on them."""

from __future__ import annotations

import contextlib
import functools
import importlib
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

from .registry import Feature

_C10D = "torch.distributed.distributed_c10d"
# Frames, by module and function.
NEW_GROUP_FRAMES = {(_C10D, "_new_group_with_tag")}
CREATING_FRAMES = NEW_GROUP_FRAMES | {(_C10D, "init_process_group"), (_C10D, "split_group")}
WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")

_TABLES = "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg pg_coalesce_state"
_CREATE = f"{_C10D}:_new_process_group_helper"
GROUPS = Feature(
    "process groups",
    "Subgroups do not survive a fault, a deadlock is not noticed, and nothing can end a wait in NCCL.",
    needs=[
        *(f"{_C10D}:_world.{name}" for name in (*_TABLES.split(), "group_count")),
        *(f"{_C10D}:{name}" for name in ("_update_default_pg", "_unregister_all_process_groups")),
        *(f"{_C10D}:ProcessGroup.{name}" for name in ("_get_backend", "_device_types")),
    ],
    patches=[_CREATE, f"{_C10D}:ProcessGroupGloo.__init__"],
)
# The flight recorder's functions are not probed, since some builds of the supported versions have none.
COLLECTIVES = Feature(
    "pending collectives",
    "A deadlock is not noticed, so stop such a cell yourself.",
    needs=[f"{_C10D}:ProcessGroupGloo._get_sequence_number_for_group"],
    patches=[f"{_C10D}:ProcessGroup.{name}" for name in ("send", "recv", "recv_anysource", "monitored_barrier")],
)
SCRIPTS = Feature(
    "init_process_group in cells",
    "Leave init_process_group and destroy_process_group out of your cells, and give new groups a long timeout.",
    needs=[f"{_C10D}:set_timeout|{_C10D}:_set_pg_timeout"],
    patches=[
        *(f"{module}:{verb}_process_group" for module in (_C10D, "torch.distributed") for verb in ("init", "destroy")),
        *(f"{_C10D}:{name}" for name in ("default_pg_timeout", "default_pg_nccl_timeout")),
    ],
)
COLLECTIVE_GUARD = Feature(
    "collective guard",
    "An exception that holds a sharded tensor can leave its rank waiting for the others.",
    needs=["torch.utils._python_dispatch:TorchDispatchMode"],
)
_NAMESPACES = frozenset({"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"})


def _c10d() -> Any:
    return sys.modules.get(_C10D) or importlib.import_module(_C10D)


def process_groups() -> dict[str, Any]:
    """The groups that this rank belongs to, by name, oldest first. A group has one name on all ranks."""
    if GROUPS.is_on:
        return {name: group for group, name in list(_c10d()._world.pg_names.items())}
    return {world.group_name: world} if (world := _c10d().group.WORLD) else {}


@GROUPS.or_else(0)
def groups_created() -> int:
    return int(_c10d()._world.group_count)


@GROUPS.or_else(None)
def set_groups_created(count: int) -> None:
    _c10d()._world.group_count = count


@GROUPS.or_else(None)
def forget_groups() -> None:
    """The last part of `destroy_process_group()`. Unlike that, it also works on groups that are half created."""
    _c10d()._update_default_pg(None)
    for table in _TABLES.split():
        getattr(_c10d()._world, table).clear()
    _c10d()._unregister_all_process_groups()
    set_groups_created(0)


@GROUPS.or_else({})
def backends(group: Any) -> dict[str, Any]:
    """A group's backends, by name. One with NCCL's has gloo's too, for tensors on the CPU."""
    found = map(group._get_backend, group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {backend.name(): getattr(backend, "wrapped_pg", backend) for backend in found}


@COLLECTIVES.or_else(0)
def sequence_number(backend: Any) -> int:
    """Counts its collectives and, on gloo, its sends and receives."""
    return int(backend._get_sequence_number_for_group())


def _intercept(feature: Feature, name: str, ours: Callable[..., Any]) -> None:
    """Have `ours` called in the place of a function of torch's, with that function as its first argument."""
    feature.patch(name, lambda stock: functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs)))


def wrap_group_creation(create: Callable[..., Any]) -> None:
    """Intercept any new group, also on ranks that are not members.

    The `stock` of `create(stock, ranks, backend, store, name)` takes only the arguments that are to be changed.
    """

    def wrap(stock: Any) -> Any:
        names = tuple(inspect.signature(stock).parameters)

        @functools.wraps(stock)
        def creating(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            needed = _creation_arguments(given)
            return create(functools.partial(stock, **given), *needed) if needed else stock(*args, **kwargs)

        return creating

    GROUPS.patch(_CREATE, wrap)


@GROUPS.or_else(None)
def _creation_arguments(given: dict[str, Any]) -> list[Any]:
    return [given[name] for name in ("global_ranks_in_group", "backend", "store", "group_name")]


def wrap_group_method(name: str, ours: Callable[..., Any]) -> None:
    """Such as "ProcessGroup.split_group". Builds without NCCL and older versions lack some, so none is probed."""
    owner, _, method = name.partition(".")
    if hasattr(_c10d(), owner) and hasattr(getattr(_c10d(), owner), method):
        GROUPS.patches = tuple(dict.fromkeys([*GROUPS.patches, f"{_C10D}:{name}"]))
        _intercept(GROUPS, f"{_C10D}:{name}", ours)


def wrap_transfers(ours: Callable[..., Any]) -> None:
    """`ours(name, stock, group, ...)` is called in the place of each of ProcessGroup's sends and receives."""
    for name in COLLECTIVES.patches:
        _intercept(COLLECTIVES, name, functools.partial(ours, name.rpartition(".")[2]))


def replace_init_and_destroy(
    init: Callable[..., None], destroy: Callable[..., None], timeout: timedelta | None = None
) -> None:
    """The functions get torch's own first. `timeout` becomes the default of new groups."""
    for name, ours in (("init_process_group", init), ("destroy_process_group", destroy)):
        _intercept(SCRIPTS, f"{_C10D}:{name}", ours)
        SCRIPTS.patch(f"torch.distributed:{name}", lambda stock: getattr(_c10d(), stock.__name__))
    for name in ("default_pg_timeout", "default_pg_nccl_timeout") if timeout else ():
        SCRIPTS.patch(f"{_C10D}:{name}", lambda _: timeout)


@GROUPS.or_else(None)
def rename_backend(group: Any, name: str) -> None:
    """Set what `get_backend` says of it."""
    groups = _c10d()._world.pg_map
    groups[group] = (name, groups[group][1])


@GROUPS.or_else({})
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


@COLLECTIVES.or_else([])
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


@COLLECTIVES.or_else(False)
def is_in_nccl_collective() -> bool:
    """As the watchdog saw the GPU at most 0.1 s ago. It makes no call to CUDA, and costs next to nothing."""
    uids = {str(nccl.uid) for group in process_groups().values() if (nccl := backends(group).get("nccl"))}
    record = pickle.loads(_recorder("_dump_nccl_trace")(False, False, True))
    return any(
        int(status["last_started_collective"]) > (completed := int(status["last_completed_collective"]))
        and int(status["last_enqueued_collective"]) != completed
        for uid, status in record.get("pg_status", {}).items()
        if uid in uids
    )


@COLLECTIVES.or_else([])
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


def _recorder(name: str) -> Any:
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _flight_record(only_active: bool) -> list[dict[str, Any]]:
    dumps = filter(None, map(_recorder, ("_dump_fr_trace", "_dump_nccl_trace")))
    return [entry for dump in dumps for entry in pickle.loads(dump(True, False, only_active)).get("entries", [])]


def records_gloo() -> bool:
    """Before torch 2.8, the flight recorder knows only NCCL's collectives."""
    return bool(_c10d() and _recorder("_dump_fr_trace"))


def size_older_recorder() -> None:
    """It reads another variable, which newer versions warn about."""
    if not records_gloo():
        os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ.get("TORCH_FR_BUFFER_SIZE", "0")


def collective_in(frame: FrameType | None) -> tuple[Any, str] | None:
    """The group and the name of the collective, if this is the frame of one of torch.distributed's."""
    if frame is None or frame.f_globals is not vars(_c10d()) or frame.f_code.co_name in ("send", "recv"):
        return None
    return frame.f_locals.get("group") or _c10d().GroupMember.WORLD, frame.f_code.co_name


@SCRIPTS.or_else(None)
def set_timeout(timeout: timedelta, group: Any = None) -> None:
    (getattr(_c10d(), "set_timeout", None) or _c10d()._set_pg_timeout)(timeout, group)


@SCRIPTS.or_else(None)
def timeout_of(group: Any) -> timedelta | None:
    return min((backend.options._timeout for backend in backends(group).values()), default=None)


@COLLECTIVE_GUARD.or_else(contextlib.nullcontext([]))
def refusing_collectives() -> contextlib.AbstractContextManager[list[str]]:
    """Inside it, collectives raise in this thread. It gives the names of those that were refused."""
    from torch.utils._python_dispatch import TorchDispatchMode

    refused: list[str] = []

    class Refusing(TorchDispatchMode):
        def __enter__(self) -> list[str]:
            super().__enter__()
            return refused

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.namespace in _NAMESPACES:
                refused.append(str(operator))
                raise RuntimeError(f"{operator} cannot run on one rank alone.")
            # A subclass such as DTensor goes first, so that the operators which it calls come here too.
            if any(cls.__name__ not in ("Tensor", "Parameter") for cls in types):
                return NotImplemented
            return operator(*args, **kwargs or {})

    return Refusing()
