"""Hold a rank at the step boundary that the kernel names. Until the kernel asks for a pause, this only counts."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from .._introspect import notebook
from .._monitor.boundary_counter import BoundaryCounter
from .._monitor.collect import batch_requests
from .._protocol.messages import Boundary, NextBoundary, Pause, Paused
from .._wording import counted
from .recovery import spoiled

# In code that puts an interrupt off, the signal does not end a hold.
_SIGNAL_SECONDS = 1.0
_ANY = Boundary(0, 0)


class StepBoundaries(BoundaryCounter):
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        # The last request that the kernel has sent a Pause for, and the last that it has aborted.
        self._pause = Pause(0)
        self._aborted = (0, 0.0)
        self._pause_changed = threading.Event()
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
        self._pause = message
        self._pause_changed.set()
        if message.target is None:
            is_advancing = message.serial == self.serial and self._is_advancing
            following = (
                Boundary(self._steps, self._since_step + 1) if self._has_batches else Boundary(self._steps + 1, 1)
            )
            self._send(NextBoundary(message.serial, following if is_advancing else None))

    def cancel(self, serial: int) -> None:
        """No new hold begins. The one that is under way goes on, for the interrupt to land in."""
        self._aborted = (serial, time.monotonic())

    # --- In the loop's thread ---

    @property
    def _is_pausing(self) -> bool:
        return self._pause.serial == self.serial != self._aborted[0]

    def _hold(self, here: Boundary) -> None:
        answered = None
        try:
            while self._is_pausing or time.monotonic() - self._aborted[1] < _SIGNAL_SECONDS:
                self._pause_changed.clear()
                pause = self._pause
                if here < (pause.target or _ANY):
                    return
                if pause.target and pause is not answered:
                    answered = pause
                    self._send(Paused(self.serial, here))
                self._pause_changed.wait(0.05)
        except KeyboardInterrupt:
            self.stopped_at = here
            raise
