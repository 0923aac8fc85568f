"""`Group` and `launch`: the Python API for a set of ranks."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ._controller.controller import Controller, check_timeout
from ._controller.launch.host_options import HostNames
from ._controller.launch.placement import Devices
from ._controller.launch.start import choose_where
from ._controller.single_call import SingleCall
from ._controller.stop_button import debounced

_T = TypeVar("_T")


class Group:
    """Ranks that last, with their variables and their process group, until `close()`.

    `nprocs` defaults to one rank for each visible GPU, or 2 without any. `devices` is "cpu" or GPU
    numbers, one for each rank and counted within CUDA_VISIBLE_DEVICES. `backend` is "nccl" or "gloo".

    For several machines, give `hosts`, on which `launcher` (by default "ssh {host}") starts torchrun, or
    `nnodes`, to join them by hand. `nprocs` and `devices` then hold for each machine. The nodes dial the
    kernel at `listen`, "ADDRESS" or "ADDRESS:PORT", which defaults to any of its addresses.
    """

    __module__ = "nbddp"

    def __init__(
        self,
        nprocs: int | None = None,
        *,
        devices: Devices = None,
        backend: str | None = None,
        hosts: HostNames = None,
        launcher: str | None = None,
        nnodes: int | None = None,
        listen: str | None = None,
    ) -> None:
        where = choose_where(nprocs, devices, backend, hosts=hosts, launcher=launcher, nnodes=nnodes, listen=listen)
        self._controller = Controller(where)

    @property
    def pids(self) -> list[int]:
        """The ranks' process ids, by rank. Each is that on the rank's own machine."""
        return [each.pid for each in self._controller.group.ranks if each.pid]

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
        results: list[_T] = self._controller.call(_checked_call(fn, args, kwargs), ranks=ranks, timeout=timeout)
        return results

    def submit(
        self,
        fn: Callable[..., _T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> Future[list[_T]]:
        """As `run`, but return a future once the ranks have begun. Its `cancel()` stops them as the stop button would.

        Until it is done, `pull` and `push` act at a step boundary, and `run`, `execute` and `submit` wait.
        """
        call = _checked_call(fn, args, kwargs)
        future: Future[list[_T]] = self._controller.call(call, ranks=ranks, timeout=timeout, background=True)
        return future

    def execute(self, source: str, *, ranks: Iterable[int] | None = None, timeout: float | None = None) -> None:
        """Run `source` as a cell on every rank, or on `ranks`. The names that it reads are sent first."""
        if not isinstance(source, str):
            raise TypeError(f"execute() takes source code as a str, not a {type(source).__name__}. See run().")
        # A rank's IPython drops blank lines at the start, and an error would then quote the line before its own.
        self._controller.execute(re.sub(r"\A\s*\n", "", source), "<source>", ranks=ranks, timeout=timeout)

    def push(self, /, **values: Any) -> None:
        """Give every rank a copy of each value under its keyword, in place of what the rank has."""
        self._controller.push(values)

    def pull(self, name: str, rank: int | None = 0) -> Any:
        """A copy of that rank's variable, or a list by rank if `rank` is None. Models come unwrapped, on the CPU."""
        return self._controller.pull([name], rank, bind=False)[name]

    def close(self) -> None:
        """End the ranks and all that they started. Closing again does nothing."""
        self._controller.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle a Group")

    def __repr__(self) -> str:
        return f"<nbddp.Group: {self._controller.placement}{', closed' if self._controller.group.is_closed else ''}>"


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
    call = _checked_call(fn, args, kwargs)
    check_timeout(timeout)
    with debounced(), contextlib.closing(SingleCall(choose_where(nprocs, devices, backend))) as controller:
        results: list[_T] = controller.call(call, ranks=None, timeout=timeout)
        return results


def _checked_call(fn: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not callable(fn):
        raise TypeError(f"fn must be callable, but is a {type(fn).__name__}. Pass the function, not its result.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, but is a {type(args).__name__}. For one, write (x,).")
    return {"fn": fn, "args": tuple(args), "kwargs": dict(kwargs or {})}
