"""Where this rank is: at which line, and in which collective."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from types import FrameType
from typing import Any

import torch.distributed as dist

from .. import _torch_private
from .._wire.messages import Position, Traffic
from . import failures, frames
from .process_groups import ProcessGroups

_NEW_GROUP = "new_group"
_MONITORED = "monitored_barrier"

Exchange = tuple[str, tuple[int, ...]]


class Whereabouts:
    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._uncounted: collections.Counter[tuple[int, str]] = collections.Counter()
        self._started: weakref.WeakKeyDictionary[Any, Exchange] = weakref.WeakKeyDictionary()
        self._barriers: collections.Counter[tuple[int, str]] = collections.Counter()
        self._in_barrier: str | None = None
        self._exchanges = 0
        for name in ("send", "recv", "recv_anysource", "monitored_barrier"):
            setattr(dist.ProcessGroup, name, self._watch(name, getattr(dist.ProcessGroup, name)))

    def traffic(self, with_pending: bool = False) -> dict[str, Traffic]:
        pending = self._pending() if with_pending else {}
        # A lead over the others may be the work of another thread, unless the main one is seen to wait.
        unrecorded = _unrecorded() if with_pending else []
        partial = unrecorded if unrecorded and (self.is_waiting() or not _users_threads()) else []
        found = {}
        # The main thread may be making or destroying a group.
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            for name, group in _torch_private.process_groups().items():
                issued = _torch_private.sequence_number(group) - self._uncounted[self._groups.formed_at, name]
                members = tuple(dist.get_process_group_ranks(group))
                found[name] = Traffic(members, issued, tuple(pending.get(name, ())), group in partial)
                if barriers := self._barriers[self._groups.formed_at, name]:
                    found[f"{_MONITORED} {name}"] = Traffic(
                        members, barriers, (_MONITORED,) * (self._in_barrier == name)
                    )
            # Every rank must make every group, which makes that a collective of sorts.
            everyone = tuple(range(dist.get_world_size()))
            found[_NEW_GROUP] = Traffic(everyone, _torch_private.groups_created(), tuple(pending.get(_NEW_GROUP, ())))
        return found

    def is_waiting(self) -> bool:
        frame = frames.main_frame()
        module, _ = next(frames.places(frame), ("", ""))
        if module.startswith("torch.distributed.") or self._in_barrier or self._exchange(frame):
            return True
        may_wait = module.startswith(_torch_private.WAITING_MODULES) or _calls_wait(frame)
        return may_wait and bool(self._pending() or _unrecorded())

    def position(self, poll: int, shielded: bool) -> Position:
        frame = frames.main_frame()
        error = frames.handling()
        return Position(
            poll=poll,
            line=frames.users_line(frame),
            traffic=self.traffic(with_pending=True),
            waiting=self.is_waiting(),
            exchange=self._exchange(frame),
            offers=self._offers(),
            exchanges=self._exchanges,
            handling=failures.headline(error) if isinstance(error, Exception) else None,
            shielded=shielded,
        )

    def _offers(self) -> tuple[Exchange, ...]:
        with contextlib.suppress(RuntimeError):  # The main thread is adding one.
            return tuple(exchange for work, exchange in list(self._started.items()) if not work.is_completed())
        return ()

    def _exchange(self, frame: FrameType | None) -> Exchange | None:
        """The send or receive that the main thread waits in. If it could be one of several, they count as one."""
        module, function = next(frames.places(frame), ("", ""))
        if module.startswith("torch.distributed.") and function in ("send", "recv"):
            offers = self._offers()[-1:]
        else:
            offers = self._offers() if _calls_wait(frame) and not self._pending() else ()
        if not offers:
            return None
        return " or ".join(sorted({op for op, _ in offers})), tuple(sorted({r for _, peers in offers for r in peers}))

    def _pending(self) -> dict[str, list[str]]:
        # What the user's other threads do, such as an asynchronous checkpoint, may rightly outlast a cell.
        others, frame = _users_threads(), frames.main_frame()
        pending = collections.defaultdict(list)
        for entry in _torch_private.unfinished_collectives():
            if entry["created"] >= self._groups.formed_at and entry["thread"] not in others:
                pending[entry["group"]].append(entry["op"])
        if frame and _calls_wait(frame) and (call := _torch_private.collective_in(frame)) and call[0] in _unrecorded():
            pending[call[0].group_name].append(call[1])
        if not _torch_private.NEW_GROUP_FRAMES.isdisjoint(frames.places(frame)):
            pending[_NEW_GROUP].append(_NEW_GROUP)
        return pending

    def _watch(self, name: str, stock: Any) -> Any:
        """Sends and receives advance a group's sequence number, but not equally on all its ranks."""

        @functools.wraps(stock)
        def watched(group: Any, *args: Any, **kwargs: Any) -> Any:
            self._exchanges += 1
            key = (self._groups.formed_at, group.group_name)
            if name == _MONITORED:
                self._barriers[key] += 1
                self._in_barrier = group.group_name
            before = _torch_private.sequence_number(group)
            try:
                work = stock(group, *args, **kwargs)
            finally:
                self._in_barrier = None
                self._uncounted[key] += _torch_private.sequence_number(group) - before
            with contextlib.suppress(KeyError, IndexError, TypeError):
                members = dist.get_process_group_ranks(group)
                peers = [members[args[1]]] if name in ("send", "recv") else set(members) - {dist.get_rank()}
                self._started[work] = (name.partition("_")[0], tuple(peers))
            return work

        return watched


def _unrecorded() -> list[Any]:
    """The groups whose collectives the flight recorder cannot list."""
    with contextlib.suppress(ValueError):  # The main thread is destroying one.
        return [group for group in _torch_private.process_groups().values() if not _torch_private.is_recorded(group)]
    return []


def _users_threads() -> set[int | None]:
    """Without autograd's, which Python knows only as dummies, and which work for the main one."""
    threads = [each for each in threading.enumerate() if each is not threading.main_thread()]
    return {each.ident for each in threads if type(each).__name__ != "_DummyThread" and each.name[:6] != "nbddp-"}


def _calls_wait(frame: FrameType | None) -> bool:
    """Whether the innermost Python line calls `.wait(`, which is then C code, as a Work's is."""
    return ".wait(" in frames.text(frame)
