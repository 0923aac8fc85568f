"""Where this rank is: at which line, and in which collective."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from typing import Any

import torch.distributed as dist

from .. import _torch_private
from .._wire.messages import Position, Traffic
from . import failures, frames
from .process_groups import ProcessGroups

_NEW_GROUP = "new_group"


class Whereabouts:
    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._uncounted: collections.Counter[tuple[int, str]] = collections.Counter()
        self._last_exchange: tuple[str, tuple[int, ...]] | None = None
        self._exchanges = 0
        for name in ("send", "recv", "recv_anysource", "monitored_barrier"):
            setattr(dist.ProcessGroup, name, self._watch(name, getattr(dist.ProcessGroup, name)))

    def traffic(self, with_pending: bool = False) -> dict[str, Traffic]:
        pending = self._pending() if with_pending else {}
        found = {}
        # The main thread may be making or destroying a group.
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            for name, group in _torch_private.process_groups().items():
                issued = _torch_private.sequence_number(group) - self._uncounted[self._groups.formed_at, name]
                members = tuple(dist.get_process_group_ranks(group))
                found[name] = Traffic(members, issued, tuple(pending.get(name, ())))
            # Every rank must make every group, which makes that a collective of sorts.
            everyone = tuple(range(dist.get_world_size()))
            found[_NEW_GROUP] = Traffic(everyone, _torch_private.groups_created(), tuple(pending.get(_NEW_GROUP, ())))
        return found

    def is_waiting(self) -> bool:
        frame = frames.main_frame()
        module, function = next(frames.places(frame), ("", ""))
        if module.startswith("torch.distributed.") or function == "watched":
            return True
        return (module.startswith(_torch_private.WAITING_MODULES) or ".wait(" in frames.users_line(frame)) and bool(
            self._pending()
        )

    def position(self, poll: int, shielded: bool) -> Position:
        frame = frames.main_frame()
        module, function = next(frames.places(frame), ("", ""))
        exchanging = module.startswith("torch.distributed.") and function in ("send", "recv")
        error = frames.handling()
        return Position(
            poll,
            frames.users_line(frame),
            self.traffic(with_pending=True),
            self.is_waiting(),
            self._last_exchange if exchanging else None,
            self._exchanges,
            failures.headline(error) if isinstance(error, Exception) else None,
            shielded,
        )

    def _pending(self) -> dict[str, list[str]]:
        # What the user's other threads do, such as an asynchronous checkpoint, may rightly outlast a cell.
        others = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
        others.discard(threading.main_thread().ident)
        pending = collections.defaultdict(list)
        for entry in _torch_private.unfinished_collectives():
            if entry["created"] >= self._groups.formed_at and entry["thread"] not in others:
                pending[entry["group"]].append(entry["op"])
        if not _torch_private.NEW_GROUP_FRAMES.isdisjoint(frames.places(frames.main_frame())):
            pending[_NEW_GROUP].append(_NEW_GROUP)
        return pending

    def _watch(self, name: str, stock: Any) -> Any:
        """Sends and receives advance a group's sequence number, but not equally on all its ranks."""

        @functools.wraps(stock)
        def watched(group: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(KeyError, IndexError):
                members = dist.get_process_group_ranks(group)
                peers = [members[args[1]]] if name in ("send", "recv") else set(members) - {dist.get_rank()}
                self._last_exchange = (name.partition("_")[0], tuple(peers))
            self._exchanges += 1
            before = _torch_private.sequence_number(group)
            try:
                return stock(group, *args, **kwargs)
            finally:
                advance = _torch_private.sequence_number(group) - before
                self._uncounted[self._groups.formed_at, group.group_name] += advance

        return watched
