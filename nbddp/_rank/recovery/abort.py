"""A rank's part in ending a request early: when its main thread may go on, and aborting collectives without harm."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from ..._fail_soft import fail_soft
from ..._protocol.messages import Damage
from ..._protocol.stop_messages import Phase, Preserve, Preserved, Release
from .. import background, gpu
from ..collectives import process_groups
from ..collectives.process_groups import ProcessGroups
from ..interrupts import Interrupter
from . import resync_replicas, spoiled
from .queued_steps import BeforeAbort, QueuedSteps

# For the main thread to finish the call that it is in, and so to launch nothing more.
_HOLD_SECONDS = 3.0


class Releaser:
    """The kernel's Preserve and Release are carried out in order, on a thread of their own."""

    def __init__(self, groups: ProcessGroups, steps: QueuedSteps, send: Callable[[object], None]) -> None:
        self._groups, self._steps, self._send = groups, steps, send
        self.interrupter = Interrupter(lambda serial: serial in self._released and self.is_settled())
        self._messages: queue.Queue[Preserve | Release] = queue.Queue()
        self._released: set[int] = set()
        self._awaits_abort = False
        self._before: BeforeAbort | None = None
        self._worker: object = None
        # Of this request.
        self.damage = Damage()

    def install(self) -> None:
        self.interrupter.install()
        gpu.wait_before_saving(self._prepare_save)

    def receive(self, message: Preserve | Release) -> None:
        self._messages.put(message)
        self._worker = self._worker or background.start("release", self._work)

    def begin(self) -> None:
        """In the main thread, before a request. Messages about the last one are carried out first."""
        self._messages.join()
        # A rank that was done by the time of the abort is not told of it.
        self._awaits_abort, self._before, self.damage = False, None, Damage()

    def is_settled(self) -> bool:
        """Whether the GPU has finished, and nothing on it waits to be put back."""
        # In this order, since an abort makes the GPU finish.
        has_finished = not gpu.is_busy() and not self._groups.in_flight()
        return has_finished and not self._awaits_abort

    def _prepare_save(self, value: object) -> None:
        """A save that an abort has released goes on once the weights are back. It may be the one in a `finally`."""
        if self._awaits_abort and threading.current_thread() is threading.main_thread():
            self.interrupter.hold(lambda: not self._awaits_abort)
        spoiled.refuse(value, "What torch.save was given")

    def _work(self) -> None:
        while True:
            message = self._messages.get()
            with fail_soft("abort this rank's collectives safely"):
                try:
                    self._preserve(message) if isinstance(message, Preserve) else self._release(message)
                except Exception:
                    if not gpu.is_lost():  # Then there is nothing to put back.
                        raise
                finally:
                    self._messages.task_done()

    def _preserve(self, message: Preserve) -> None:
        self._awaits_abort, in_flight = True, False
        try:
            if in_flight := self._groups.in_flight():
                self.interrupter.interrupt_again()
                self._before = self._steps.preserve()
        finally:
            self._send(Preserved(message.serial, in_flight, process_groups.CAN_CLOSE_GLOO))

    def _release(self, message: Release) -> None:
        try:
            if message.abort:
                self._abort(message.late)
        finally:
            self._released.add(message.serial)
            self._before = None
            self._awaits_abort &= not message.abort

    def _abort(self, is_late: bool) -> None:
        # Collectives that were launched after the Preserve, or for which it failed to make copies.
        is_unprotected = self._before is None and self._groups.in_flight()
        self._groups.release()
        if not (is_late or is_unprotected or self._before):
            return
        self.interrupter.interrupt_again()
        deadline = time.monotonic() + _HOLD_SECONDS
        while self.interrupter.phase is Phase.SIGNALLED and time.monotonic() < deadline:
            time.sleep(0.005)
        gpu.wait()
        if is_late or self._before is None:
            self._steps.spoil_all()
            return
        try:
            undone = self._steps.restore(self._before)
        except Exception:
            self._steps.spoil_all()
            raise
        resync_replicas.note_undone(undone)
        self.damage = Damage(undone=max(undone.values(), default=0), unprotected=not self._before.snapshot.is_whole)
