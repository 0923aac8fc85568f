"""Where this rank is: at which line, and in which collective."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import threading
import weakref
from types import FrameType
from typing import Any

import torch.distributed as dist

from ..._compat import torch_distributed
from ..._compat.torch_distributed import Operation
from ..._protocol.messages import Collectives, Position
from ..._protocol.stop_messages import Phase
from .. import failures, gpu, main_thread
from .process_groups import ProcessGroups

_NEW_GROUP = "new_group"
_MONITORED = "monitored_barrier"

# "send" or "recv", and the ranks of which any one can complete it.
_MOST_LINES = 12
_Transfer = tuple[str, tuple[int, ...]]


@dataclasses.dataclass
class _Counts:
    """What torch does not count for a group."""

    # The part of gloo's sequence number that comes from sends and receives, and so differs between ranks.
    transfers: int = 0
    monitored_barriers: int = 0


class PositionTracker:
    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._counts: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()
        self._started: weakref.WeakKeyDictionary[Any, _Transfer] = weakref.WeakKeyDictionary()
        # The name of the group whose monitored_barrier the main thread is in.
        self._in_barrier: str | None = None
        self._transfers = 0
        torch_distributed.wrap_transfers(self._count)

    def at_end(self) -> dict[str, Collectives]:
        """The counts, and NCCL's operations that outlasted their group's timeout, even if they have ended since."""
        timed_out = [each for each in self._groups.on_record() if each.exceeded] if self._groups.uses_nccl else []
        return self.collectives(timed_out or None)

    def collectives(self, unfinished: list[Operation] | None = None) -> dict[str, Collectives]:
        """By group and backend. Without `unfinished`, it has only the counts."""
        pending = self._pending(unfinished or [])
        # Without a record, pending collectives show only as a lead over other ranks, which another thread may cause.
        partial = (
            unfinished is not None
            and not torch_distributed.records_gloo()
            and (self._is_waiting(unfinished) or not _users_threads())
        )
        exceeded = {each.group: each.exceeded for each in unfinished or () if each.exceeded}
        found = {}
        # The main thread may be making or destroying a group.
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            everyone = range(dist.get_world_size())
            for name, group in torch_distributed.process_groups().items():
                members = everyone if group is dist.group.WORLD else tuple(dist.get_process_group_ranks(group))
                counts = self._counts.get(group) or _Counts()
                for kind, backend in torch_distributed.backends(group).items():
                    own = pending.get((name, kind), [])
                    found[f"{name} {kind}"] = Collectives(
                        members,
                        torch_distributed.sequence_number(backend) - (counts.transfers if kind == "gloo" else 0),
                        tuple(each.name for each in own) or self._seen_on_stack(group, kind, partial),
                        partial=partial and kind == "gloo",
                        queued=sum(not each.started for each in own),
                        size=own[0].size if own else "",
                        exceeded=exceeded.get(name),
                    )
                if counts.monitored_barriers:
                    waiting = (_MONITORED,) * (self._in_barrier == name)
                    found[f"{_MONITORED} {name}"] = Collectives(members, counts.monitored_barriers, waiting)
            # Every rank must take part in creating every group, so that is counted like a collective.
            making = unfinished is not None and self._groups.creation.is_under_way
            found[_NEW_GROUP] = Collectives(everyone, torch_distributed.groups_created(), (_NEW_GROUP,) * making)
        return found

    def position(self, poll: int, phase: Phase, shielded: bool) -> Position:
        frame = main_thread.main_frame()
        error = main_thread.handling()
        lines = list(itertools.islice(main_thread.users_lines(frame), _MOST_LINES))
        position = Position(
            poll=poll,
            line=lines[0] if lines else "",
            stack=tuple(reversed(lines)),
            handling=failures.headline(error) if isinstance(error, Exception) else None,
            shielded=shielded,
            phase=phase,
        )
        # A call to CUDA from this thread would break the capture of a graph, so an ordinary poll makes none.
        is_stopping = phase is not Phase.RUNNING
        if is_stopping and gpu.is_lost():
            # What it has issued will never run. Without counts, it is behind in every group.
            return position
        unfinished = self._groups.unfinished()
        on_gpu = _transfers_on_gpu(unfinished)
        return dataclasses.replace(
            position,
            collectives=self.collectives(unfinished),
            waiting=self._is_waiting(unfinished),
            exchange=_as_one(on_gpu) or self._awaited_transfer(frame, unfinished),
            offers=self._open_transfers() + on_gpu,
            exchanges=self._transfers,
            busy=(is_stopping and gpu.is_busy()) or any(each.backend == "nccl" for each in unfinished),
        )

    def _is_waiting(self, unfinished: list[Operation]) -> bool:
        frame = main_thread.main_frame()
        module, function = next(main_thread.places(frame), ("", ""))
        if any(each.backend == "nccl" and each.started for each in unfinished):
            # Wherever the host is, all that it launches queues up behind a collective that its stream waits for.
            return gpu.is_busy() or function == "synchronize"
        in_call = module.startswith("torch.distributed.") or self._in_barrier or self._groups.creation.is_under_way
        if in_call or self._awaited_transfer(frame, unfinished):
            return True
        may_wait = module.startswith(torch_distributed.WAITING_MODULES) or _calls_wait(frame)
        return may_wait and bool(self._pending(unfinished) or not torch_distributed.records_gloo())

    def _open_transfers(self) -> tuple[_Transfer, ...]:
        with contextlib.suppress(RuntimeError):  # The main thread is adding one.
            return tuple(transfer for work, transfer in list(self._started.items()) if not work.is_completed())
        return ()

    def _awaited_transfer(self, frame: FrameType | None, unfinished: list[Operation]) -> _Transfer | None:
        """The send or receive of gloo's that the main thread waits in."""
        module, function = next(main_thread.places(frame), ("", ""))
        if module.startswith("torch.distributed.") and function in ("send", "recv"):
            return _as_one(self._open_transfers()[-1:])
        if _calls_wait(frame) and not self._pending(unfinished) and not torch_distributed.collective_in(frame):
            return _as_one(self._open_transfers())
        return None

    def _pending(self, unfinished: list[Operation]) -> dict[tuple[str, str], list[Operation]]:
        """The collectives, by group and backend."""
        # What the user's other threads do, such as an asynchronous checkpoint, may rightly outlast a cell.
        others = _users_threads() if unfinished else set()
        pending = collections.defaultdict(list)
        for each in unfinished:
            if not each.transfers and each.thread not in others:
                pending[each.group, each.backend].append(each)
        return pending

    def _seen_on_stack(self, group: Any, kind: str, partial: bool) -> tuple[str, ...]:
        """Where torch keeps no record, the collective that the main thread waits in."""
        frame = main_thread.main_frame() if partial and kind == "gloo" and not self._groups.uses_nccl else None
        call = torch_distributed.collective_in(frame) if _calls_wait(frame) else None
        return (call[1],) if call and call[0] is group else ()

    def _count(self, name: str, stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        self._transfers += 1
        counts, backends = self._counts.setdefault(group, _Counts()), torch_distributed.backends(group)
        if "gloo" not in backends or ("nccl" in backends and name != _MONITORED and args[0][0].is_cuda):
            return stock(group, *args, **kwargs)  # The flight recorder has NCCL's.
        if name == _MONITORED:
            counts.monitored_barriers += 1
            self._in_barrier = group.group_name
        before = torch_distributed.sequence_number(backends["gloo"])
        try:
            work = stock(group, *args, **kwargs)
        finally:
            self._in_barrier = None
            counts.transfers += torch_distributed.sequence_number(backends["gloo"]) - before
        # torch does not know the group, the peer was given by keyword, or there is no Work.
        with contextlib.suppress(KeyError, IndexError, TypeError):
            members = dist.get_process_group_ranks(group)
            peers = [members[args[1]]] if name in ("send", "recv") else set(members) - {dist.get_rank()}
            self._started[work] = (name.partition("_")[0], tuple(peers))
        return work


def _as_one(transfers: tuple[_Transfer, ...]) -> _Transfer | None:
    kinds, ranks = {kind for kind, _ in transfers}, {rank for _, peers in transfers for rank in peers}
    return (" or ".join(sorted(kinds)), tuple(sorted(ranks))) if transfers else None


def _transfers_on_gpu(unfinished: list[Operation]) -> tuple[_Transfer, ...]:
    """NCCL's sends and receives that the GPU has come to."""
    return tuple(
        (kind, (dist.get_global_rank(torch_distributed.process_groups()[each.group], peer),))
        for each in unfinished
        if each.started
        for kind, peer in each.transfers
    )


def _users_threads() -> set[int | None]:
    """Without autograd's, which Python knows only as dummies, and which work for the main one."""
    threads = [each for each in threading.enumerate() if each is not threading.main_thread()]
    return {each.ident for each in threads if type(each).__name__ != "_DummyThread" and each.name[:6] != "nbddp-"}


def _calls_wait(frame: FrameType | None) -> bool:
    """Whether the innermost Python line calls `.wait(`, which is then C code, as a Work's is."""
    return ".wait(" in main_thread.text(frame)
