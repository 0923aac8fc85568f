"""The fork server: a clean interpreter with torch imported, which forks the ranks.

    kernel ── Fork ──> fork server ── RankSpec ──> a spare, which is a fork that is no rank yet

It must stay fit to fork. So it has one thread, runs no tensor code, and never asks CUDA anything:
even `torch.cuda.is_available()` would spoil CUDA for every later child.

Forking takes longer than all else in a rank's start, so the fork server forks spares while it has nothing to do.
All that can differ between two starts comes with the RankSpec, so a spare is as good as a new fork at any age.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import NoReturn

from .._protocol.channel import Channel
from .._protocol.process_messages import Exited, Fork, Forked, ForkSpares, RankSpec
from .page_faults import UsedPages, use_huge_pages

_FEWEST_SPARES, _MOST_SPARES = 2, 8
# Ranks that have just started need the processor more than the next spares do.
_QUIET_SECONDS = 0.2


def main(descriptor: str, entry: str) -> None:
    """`entry` is the module with the `warm_up` and the `run` of a rank."""
    gc.disable()  # As for the imports of every entry point.
    startup = importlib.import_module(entry)
    startup.warm_up()
    # Or each rank would spend its last tenth of a second taking torch's operators out of their registry.
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
    # A rank refreshes every finder, and the imports have left one for each of hundreds of folders.
    sys.path_importer_cache.clear()
    gc.freeze()
    gc.enable()
    with contextlib.suppress(EOFError, OSError):
        _ForkServer(Channel(socket.socket(fileno=int(descriptor))), startup.run).serve()
    os._exit(0)


class _ForkServer:
    def __init__(self, kernel: Channel, run: Callable[[Callable[[], RankSpec]], None]) -> None:
        self._run = run
        self._kernel, self._pages = kernel, UsedPages()
        self._ranks: set[int] = set()
        # By pid. A spare exits when its channel closes, and so never outlives the fork server.
        self._spares: dict[int, Channel] = {}
        # The spares for one launch, and how many there may be in all.
        self._per_launch, self._most = _FEWEST_SPARES, _MOST_SPARES
        self._retired = self._has_huge_pages = False
        # When a rank last ended, and whether the latest started just after such an end, as in a sweep.
        self._ended_at, self._is_in_a_row = -math.inf, False
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)

    def serve(self) -> None:
        while self._ranks or not self._retired:
            # Between groups, there are enough for two launches in a row. Any later ones have spares forked for them.
            is_between = not self._ranks and self._ended_at > -math.inf
            wanted = self._spares_for(launches=2 if is_between else 1)
            patience = _QUIET_SECONDS if len(self._spares) < wanted else None
            ready = select.select([self._kernel.fileno(), self._woken], [], [], patience)[0]
            if self._woken in ready:
                os.read(self._woken, 4096)
                self._reap()
            elif not ready:
                if not (self._ranks or self._has_huge_pages):
                    self._drop_spares()
                    self._has_huge_pages = use_huge_pages(lambda: _is_readable(self._kernel))
                self._fork_spares(wanted)
            elif isinstance(request := self._kernel.receive(), Fork):
                self._start_all(request)
            elif isinstance(request, ForkSpares):
                if self._is_in_a_row:  # Otherwise it would only slow the ranks' exit.
                    self._fork_spares(self._spares_for(launches=1))
            else:
                self._retired, self._most = True, 0
                self._drop_spares()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._ranks:
                    self._ranks.remove(pid)
                    self._ended_at = time.monotonic()
                    self._kernel.send(Exited(pid, os.waitstatus_to_exitcode(status)))
                elif pid in self._spares:
                    self._spares.pop(pid).close()
                    # Whatever ended it, such as a lack of memory, would end the next one too.
                    self._most = len(self._spares)

    def _spares_for(self, launches: int) -> int:
        return min(launches * self._per_launch, self._most)

    def _fork_spares(self, count: int) -> None:
        try:
            while len(self._spares) < count and not _is_readable(self._kernel):
                self._fork()
        except OSError:
            self._most = len(self._spares)

    def _start_all(self, request: Fork) -> None:
        self._is_in_a_row = time.monotonic() - self._ended_at < _QUIET_SECONDS
        self._preload(request.preload)
        self._per_launch = max(int(request.specs[0].environment["LOCAL_WORLD_SIZE"]), _FEWEST_SPARES)
        self._most = 0 if self._retired else _MOST_SPARES
        # The answers come last, or the kernel would take the processor before the other ranks have started.
        for answer in [self._start(spec) for spec in request.specs]:
            self._kernel.send(answer)

    def _start(self, spec: RankSpec) -> Forked:
        while self._spares:
            with contextlib.suppress(OSError):  # It has died, and is yet to be reaped.
                return self._hand_spec_to(next(iter(self._spares)), spec)
        try:
            return self._hand_spec_to(self._fork(), spec)
        except OSError as error:
            return Forked(None, str(error))

    def _hand_spec_to(self, pid: int, spec: RankSpec) -> Forked:
        with contextlib.closing(self._spares.pop(pid)) as channel:
            channel.send(spec)
        self._ranks.add(pid)
        return Forked(pid)

    def _preload(self, names: tuple[str, ...]) -> None:
        for name in names:
            if name not in sys.modules:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
                    self._drop_spares()

    def _drop_spares(self) -> None:
        while self._spares:
            self._spares.popitem()[1].close()

    def _fork(self) -> int:
        # A collection in a child would touch, and so copy, every object of the fork server's.
        gc.freeze()
        ours, theirs = socket.socketpair()
        # Every fork closes the channels that it inherits, which leaves it only its own end of this one.
        channel = Channel(ours)
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                channel.close()
                raise
            if not pid:
                self._become_rank(Channel(theirs))
        self._spares[pid] = channel
        return pid

    def _become_rank(self, server: Channel) -> NoReturn:
        """In the fork."""
        try:
            # Linux shares the processor out by session, so beside ranks it needs its own already.
            if is_beside_ranks := bool(self._ranks):
                os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(self._woken)
            os.close(self._wake)
            self._pages.fault_in(lambda: _is_readable(server))
            self._run(lambda: self._await_spec(server, is_beside_ranks))
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        os._exit(1)

    def _await_spec(self, server: Channel, has_session: bool) -> RankSpec:
        try:
            spec = server.receive()
        except EOFError:
            os._exit(0)
        assert isinstance(spec, RankSpec)
        server.close()
        if not has_session:
            os.setsid()
        if spec.environment["LOCAL_RANK"] == "0":
            atexit.register(self._pages.note)
        return spec


def _is_readable(channel: Channel) -> bool:
    return bool(select.select([channel.fileno()], [], [], 0)[0])
