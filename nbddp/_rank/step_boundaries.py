"""Hold a rank at the step boundary that the kernel names. Until the kernel asks for a pause, this only counts."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .._introspect import notebook
from .._monitor.boundary_counter import BoundaryCounter
from .._monitor.collect import batch_requests
from .._protocol.stop_messages import Boundary, NextBoundary, Pause, Paused
from .._wording import counted
from .recovery import spoiled

# In code that puts an interrupt off, the signal does not end a hold.
_SIGNAL_SECONDS = 1.0
_DEVICE_SECONDS = 0.002
_ANY = Boundary(0, 0)


class Steering(Protocol):
    def get_ready_to_nest(self) -> bool:
        """Returns whether the rank can take requests now, which it cannot until its GPU has finished."""

    def serve_nested(self) -> None:
        """Do the requests that have come."""


class StepBoundaries(BoundaryCounter):
    def __init__(self, send: Callable[[object], None], steering: Steering) -> None:
        self._send, self._steering = send, steering
        # By request, since one can be nested in another: the kernel's last Pause, and when its Abort came.
        self._pauses: dict[int, Pause] = {}
        self._aborted_at: dict[int, float] = {}
        self._woken = threading.Event()
        self.wake = self._woken.set
        super().__init__()

    def spoiled_reason(self, value: object) -> str | None:
        return spoiled.reason(value)

    def end(self, has_failed: bool) -> bool:
        """After a cell's code. Returns whether it has trained something that is yet to be saved."""
        return bool(self.listener and self.listener.end(has_failed))

    def save_checkpoints(self) -> None:
        """On all ranks. A rank that has no checkpoint of its own takes part too."""
        from .._checkpoint import saving  # It imports torch.distributed.checkpoint, which takes a second.

        saving.listener().save_at_end()

    def how_to_resume(self) -> tuple[str, ...]:
        """A line for each loader that the cell has trained on, and left in the middle of an epoch."""
        if not self.training_sources:
            return ()
        kind = getattr(sys.modules.get("nbddp._data.loader"), "DataLoader", ())
        variables = sorted(notebook.namespace().items(), reverse=True)
        loaders = {
            id(value): (name, value) for name, value in variables if name[0] != "_" and issubclass(type(value), kind)
        }
        lines = []
        for name, loader in loaders.values():
            if batch_requests.source_of(loader) in self.training_sources and (state := loader._position()).read:
                lines.append(
                    f"`{name}` is {counted(state.batches, 'batch', 'batches')} into epoch {state.epoch}. To go on from "
                    f"there rather than with a new epoch, run `{name}.load_state_dict({name}.state_dict())` in the "
                    f"ranks before the next loop, and count the epochs from `{name}.epoch`."
                )
        return tuple(lines)

    # --- In the listening thread ---

    def pause(self, message: Pause) -> None:
        self._pauses[message.serial] = message
        self.wake()
        if message.target is None:
            self._send(NextBoundary(message.serial, self._next_boundary(message), message.number))

    def proceed(self, serial: int) -> None:
        self._pauses.pop(serial, None)
        self.wake()

    def cancel(self, serial: int) -> None:
        """No new hold begins. The one that is under way goes on, for the interrupt to land in."""
        self._aborted_at[serial] = time.monotonic()

    def _next_boundary(self, message: Pause) -> Boundary | None:
        has_begun = message.serial == self.serial
        if message.steers:
            return Boundary(self._steps * has_begun + 1, 1)
        if not (has_begun and self._is_advancing):
            return None
        return Boundary(self._steps, self._since_step + 1) if self.has_batches else Boundary(self._steps + 1, 1)

    # --- In the loop's thread ---

    @property
    def _is_pausing(self) -> bool:
        return self.serial in self._pauses and self.serial not in self._aborted_at

    def _hold(self, here: Boundary, follows_step: bool) -> None:
        answered, is_steered = None, False
        try:
            while True:
                self._woken.clear()
                pause = self._pauses.get(self.serial)
                if is_steered:  # After the look at the pause, since the kernel's requests come before its end.
                    self._steering.serve_nested()
                if not pause or time.monotonic() - self._aborted_at.get(self.serial, math.inf) > _SIGNAL_SECONDS:
                    return
                # The ranks' validation loops, which lie between the step and this boundary, may differ in length.
                at = Boundary(here.steps, 1) if pause.steers else here
                if at < (pause.target or _ANY) or (pause.steers and not follows_step):
                    return
                is_due = pause.target and pause is not answered
                if is_due and pause.steers and not self._steering.get_ready_to_nest():
                    self._woken.wait(_DEVICE_SECONDS)
                    continue
                if is_due:
                    answered, is_steered = pause, is_steered or pause.steers
                    self._send(Paused(self.serial, at, pause.number))
                self._woken.wait(0.05)
        except KeyboardInterrupt:
            self.stopped_at = here
            raise
