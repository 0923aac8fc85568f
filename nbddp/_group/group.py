"""`Group` and `launch`: the Python face of a set of ranks, which the magics are a thin layer over."""

from __future__ import annotations

import contextlib
import keyword
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import xxhash

from .. import _settings
from .._errors import NbddpError, OptionError
from .._ship import returning, sources
from .._training import DEVICE_VARIABLE
from .._watch.run import Run
from .._wire import messages as m
from . import pulling, starters, view
from .machines import Hosts, Machines, choose_machines, with_ranks
from .names import Ranks
from .placement import Devices, Placement, place
from .reads import Reads, find_reads, plain_python
from .session import Session
from .sync import Sync

_T = TypeVar("_T")

# The groups that are open, for the extension to keep informed and to close.
open_groups: weakref.WeakSet[Group] = weakref.WeakSet()


class Group:
    """Ranks that last, with their variables and their process group, until `close()`.

    `nprocs` defaults to one rank for each visible GPU, or 2 without any. `devices` is "cpu" or GPU
    numbers, one for each rank and counted within CUDA_VISIBLE_DEVICES. `backend` is "nccl" or "gloo".

    For several machines, give `hosts`, on which `launcher` (by default "ssh {host}") starts torchrun, or
    `nnodes`, to join them by hand. `nprocs` and `devices` then hold for each machine. The nodes dial the
    kernel at `listen`, "ADDRESS" or "ADDRESS:PORT", which defaults to any of its addresses.
    """

    __module__ = "nbddp"
    _lasting = True

    def __init__(
        self,
        nprocs: int | None = None,
        *,
        devices: Devices = None,
        backend: str | None = None,
        hosts: Hosts = None,
        launcher: str | None = None,
        nnodes: int | None = None,
        listen: str | None = None,
    ) -> None:
        where = choose_where(nprocs, devices, backend, hosts=hosts, launcher=launcher, nnodes=nnodes, listen=listen)
        self._lock = threading.Lock()
        with contextlib.closing(view.factory()) as shown:
            self._session = Session(where, shown, lasting=self._lasting)
        self._placement = self._session.placement
        self._closer = weakref.finalize(self, self._session.crew.close)
        self._sync = Sync(self._placement.size, len(set(self._placement.gpus)), self._session)
        self._session.unsent = self._sync.unsent
        open_groups.add(self)

    @property
    def pids(self) -> list[int]:
        """The ranks' process ids, by rank. Each is that on the rank's own machine."""
        return [member.pid for member in self._session.crew.members if member.pid]

    def run(
        self,
        fn: Callable[..., _T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> list[_T]:
        """Call `fn(*args, **kwargs)` on every rank, or on `ranks`, and return the results in rank order."""
        call = _checked_call(fn, args, kwargs)
        chosen = self._chosen(ranks)
        with self._request(timeout) as shown:
            self._session.prepare(shown)
            reachable = self._sync.send(shown, pushed={m.CALL: call}, ranks=chosen)
            job = m.Call(self._sync.ledger.shared_names(), self._session.next_cell())
            answers = self._run(job, chosen, Reads(), reachable, shown)
            parcels = [answers[rank].value for rank in sorted(chosen)]
            return [parcel and returning.unpack_returned(parcel)[0] for parcel in parcels]

    def execute(self, source: str, *, ranks: Iterable[int] | None = None, timeout: float | None = None) -> None:
        """Run `source` as a cell on every rank, or on `ranks`. The names that it reads are sent first."""
        if not isinstance(source, str):
            raise TypeError(f"execute() takes source code as a str, not a {type(source).__name__}. See run().")
        # A rank's IPython drops blank lines at the start, and an error would then quote the line before its own.
        self._execute(re.sub(r"\A\s*\n", "", source), "<source>", ranks=ranks, timeout=timeout)

    def push(self, /, **values: Any) -> None:
        """Give every rank a copy of each value under its keyword, in place of what the rank has."""
        for name in values:
            check_name(name)
        with self._request() as shown:
            self._session.prepare(shown)
            self._sync.send(shown, pushed=values)

    def pull(self, name: str, rank: int | None = 0) -> Any:
        """A copy of that rank's variable, or a list by rank if `rank` is None. Models come unwrapped, on the CPU."""
        return self._pull([name], rank, bind=False)[name]

    def close(self) -> None:
        """End the ranks and all that they started. Closing again does nothing."""
        open_groups.discard(self)
        self._closer()
        self._sync.ledger.clear()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle a Group")

    def __repr__(self) -> str:
        return f"<nbddp.Group: {self._placement}{'' if self._closer.alive else ', closed'}>"

    # What follows is for the magics too.

    def _execute(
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
        source = sources.Source(filename, label, tuple(f"{line}\n" for line in code.split("\n")))
        sources.install(source)
        reads = find_reads(plain_python(code))
        with self._request(timeout) as shown:
            self._session.prepare(shown, code)
            reachable = self._sync.send(shown, reads=reads, pushed=pushed, epoch=epoch)
            contested = self._sync.ledger.contested_in_ranks(reads.binds)
            job = m.Execute(code, source, contested, is_cell, self._session.next_cell())
            self._run(job, chosen, reads, reachable, shown, output=output)

    def _pull(
        self, names: Sequence[str], rank: int | None, *, bind: bool, timeout: float | None = None
    ) -> dict[str, Any]:
        for name in names:
            check_name(name)
        if rank is not None:
            self._chosen([rank])
        with self._request(timeout) as shown:
            return pulling.pull(self._session, self._sync, names, rank, bind, shown)

    def _run(
        self, job: m.Job, ranks: Ranks, reads: Reads, reachable: frozenset[str], shown: view.View, **options: Any
    ) -> dict[int, m.Done]:
        sync = self._sync  # Not self, which must stay collectable.
        self._session.on_assigned = lambda rank, names: sync.assigned(rank, names, reads, reachable)
        sync.about_to_run(reads, reachable)
        members = self._session.crew.members
        run = Run({rank: hello.host for rank in sorted(ranks) if (hello := members[rank].hello)}, len(members))
        with shown.following(run):
            return self._session.ask(dict.fromkeys(sorted(ranks), job), shown, run=run, **options)

    @contextlib.contextmanager
    def _request(self, timeout: float | None = None) -> Iterator[view.View]:
        _check_timeout(timeout)
        if not self._closer.alive:
            raise NbddpError("This group is closed.")
        if not self._lock.acquire(blocking=False):
            raise NbddpError("This group is busy with a call from another thread.")
        try:
            self._session.timeout = timeout
            with contextlib.closing(view.factory()) as shown, self._session.reaching(shown):
                yield shown
        finally:
            self._lock.release()

    def _chosen(self, ranks: Iterable[int] | None) -> Ranks:
        everyone = self._session.everyone
        chosen = everyone if ranks is None else frozenset(ranks if isinstance(ranks, Iterable) else [ranks])
        if not chosen or not chosen <= everyone:
            raise OptionError(f"The ranks are 0 to {len(everyone) - 1}, but {list(chosen)} was asked for.")
        return chosen


class _OneOff(Group):
    _lasting = False


def launch(
    fn: Callable[..., _T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | None = None,
    devices: Devices = None,
    backend: str | None = None,
    timeout: float | None = None,
) -> list[_T]:
    """Call `fn(*args, **kwargs)` on fresh ranks, and return the results as a list by rank.

    The default process group is ready when `fn` starts. The other options are those of `Group`.
    """
    _checked_call(fn, args, kwargs)
    _check_timeout(timeout)
    with _OneOff(nprocs, devices=devices, backend=backend) as group:
        return group.run(fn, args, kwargs, timeout=timeout)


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

    return place(
        nprocs,
        devices,
        backend,
        gpu_count=torch.cuda.device_count(),
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        has_nccl=torch.distributed.is_nccl_available(),
    )


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise OptionError(f"{name!r} is not the name of a variable.")


def _checked_call(fn: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not callable(fn):
        raise TypeError(f"fn must be callable, but is a {type(fn).__name__}. Pass the function, not its result.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, but is a {type(args).__name__}. For one, write (x,).")
    return {"fn": fn, "args": tuple(args), "kwargs": dict(kwargs or {})}


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= math.inf):
        raise OptionError(f"The timeout must be a number of seconds above 0, but is {timeout!r}.")
