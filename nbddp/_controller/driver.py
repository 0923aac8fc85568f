"""A request's way to the ranks: prepare them, send what it needs, run it. `Group` and the magics are built on this."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from .. import _settings
from .._introspect import cell_sources
from .._introspect.cell_reads import Reads, find_reads, plain_python
from .._monitor.aggregate.run import Run
from .._protocol import messages as m
from .._serialization import results
from ..distributed import DEVICE_VARIABLE, visible_gpus
from ..errors import NbddpError, OptionError
from . import open_groups, view
from .launch import starters
from .launch.host_options import Machines, choose_machines, with_ranks
from .launch.placement import Devices, Placement, place
from .session import Session
from .variables import pull
from .variables.name_rules import Ranks, check_name
from .variables.sync import Sync


class Driver:
    """Ranks that end when this is closed or collected. Unless they are `lasting`, a fault is not recovered from."""

    def __init__(self, where: Placement | Machines, *, lasting: bool = True) -> None:
        self._lock = threading.Lock()
        with contextlib.closing(view.factory()) as shown:
            self.session = Session(where, shown, lasting=lasting)
        self.placement = self.session.placement
        self._closer = weakref.finalize(self, self.session.crew.close)
        self._sync = Sync(self.placement.size, len(set(self.placement.gpus)), self.session)
        self.session.unsent = self._sync.unsent
        open_groups.add(self)

    @property
    def closed(self) -> bool:
        return not self._closer.alive

    def call(self, call: Mapping[str, Any], *, ranks: Iterable[int] | None, timeout: float | None) -> list[Any]:
        """`call` has the function and its arguments."""
        chosen = self._chosen(ranks)
        with self._request(timeout) as shown:
            self.session.prepare(shown)
            reachable = self._sync.send(shown, pushed={m.CALL: call}, ranks=chosen)
            job = m.Call(self._sync.ledger.shared_names(), self.session.next_cell())
            answers = self._run(job, chosen, Reads(), reachable, shown)
            payloads = [answers[rank].value for rank in sorted(chosen)]
            return [payload and results.unpack_result(payload)[0] for payload in payloads]

    def execute(
        self,
        code: str,
        label: str,
        *,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
        output: str = "grouped",
        pushed: dict[str, object] | None = None,
        epoch: object = None,
        is_cell: bool = False,
    ) -> None:
        chosen = self._chosen(ranks)
        filename = f"<ddp-{xxhash.xxh3_64_hexdigest((label + code).encode(errors='replace'))}>"
        source = cell_sources.Source(filename, label, tuple(f"{line}\n" for line in code.split("\n")))
        cell_sources.install(source)
        reads = find_reads(plain_python(code))
        with self._request(timeout) as shown:
            self.session.prepare(shown, code)
            reachable = self._sync.send(shown, reads=reads, pushed=pushed, epoch=epoch)
            contested = self._sync.ledger.contested_in_ranks(reads.binds)
            job = m.Execute(code, source, contested, is_cell, self.session.next_cell())
            self._run(job, chosen, reads, reachable, shown, output=output)

    def push(self, values: dict[str, object]) -> None:
        for name in values:
            check_name(name)
        with self._request() as shown:
            self.session.prepare(shown)
            self._sync.send(shown, pushed=values)

    def pull(
        self, names: Sequence[str], rank: int | None, *, bind: bool, timeout: float | None = None
    ) -> dict[str, Any]:
        for name in names:
            check_name(name)
        if rank is not None:
            self._chosen([rank])
        with self._request(timeout) as shown:
            return pull.pull(self.session, self._sync, names, rank, bind, shown)

    def held_by(self, rank: int, names: Iterable[str]) -> list[str]:
        """Those of the names that the rank has been sent or has assigned."""
        standings = {name: record.standing for name in names if (record := self._sync.ledger.records.get(name))}
        return [name for name, standing in standings.items() if rank in standing.own | standing.copies]

    def notice(self, assigned: Iterable[str]) -> None:
        """Catch up with the kernel's assignments."""
        self._sync.ledger.notice(assigned)

    def contested(self) -> set[str]:
        return self._sync.ledger.contested_in_kernel()

    def close(self) -> None:
        open_groups.discard(self)
        self._closer()
        self._sync.ledger.clear()

    def _run(
        self, job: m.Job, ranks: Ranks, reads: Reads, reachable: frozenset[str], shown: view.View, **options: Any
    ) -> dict[int, m.Done]:
        sync = self._sync  # Not self, which must stay collectable.
        self.session.on_assigned = lambda rank, names: sync.assigned(rank, names, reads, reachable)
        sync.about_to_run(reads, reachable)
        members = self.session.crew.members
        run = Run({rank: hello.host for rank in sorted(ranks) if (hello := members[rank].hello)}, len(members))
        with shown.following(run):
            return self.session.ask(dict.fromkeys(sorted(ranks), job), shown, run=run, **options)

    @contextlib.contextmanager
    def _request(self, timeout: float | None = None) -> Iterator[view.View]:
        check_timeout(timeout)
        if self.closed:
            raise NbddpError("This group is closed.")
        if not self._lock.acquire(blocking=False):
            raise NbddpError("This group is busy with a call from another thread.")
        try:
            self.session.timeout = timeout
            with contextlib.closing(view.factory()) as shown, self.session.reaching(shown):
                yield shown
        finally:
            self._lock.release()

    def _chosen(self, ranks: Iterable[int] | None) -> Ranks:
        everyone = self.session.everyone
        chosen = everyone if ranks is None else frozenset(ranks if isinstance(ranks, Iterable) else [ranks])
        if not chosen or not chosen <= everyone:
            raise OptionError(f"The ranks are 0 to {len(everyone) - 1}, but {list(chosen)} was asked for.")
        return chosen


def choose_where(nprocs: int | None, devices: Devices, backend: str | None, **others: Any) -> Placement | Machines:
    """`others` are the options for several machines."""
    if DEVICE_VARIABLE in os.environ:
        raise NbddpError("Ranks cannot start ranks of their own. Call this in an ordinary cell.")
    # Bad options are refused before anything starts.
    if machines := choose_machines(**others):
        return with_ranks(machines, nprocs, devices, backend)
    place(nprocs, "cpu", None, gpu_count=0, visible=None)
    if _settings.start_method() == "template":
        starters.warm()  # Its imports then run beside the kernel's.
    import torch

    if not torch.distributed.is_available():
        raise NbddpError("This torch was built without torch.distributed, which ranks need. Install one from PyPI.")
    variable, visible = visible_gpus(os.environ, bool(torch.version.hip))
    return place(
        nprocs,
        devices,
        backend,
        gpu_count=torch.cuda.device_count(),
        visible=visible,
        variable=variable,
        has_nccl=torch.distributed.is_nccl_available(),
    )


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= math.inf):
        raise OptionError(f"The timeout must be a number of seconds above 0, but is {timeout!r}.")
