"""Step boundaries: the places in a loop at which all ranks can hold with whole and equal training state.

A boundary is the main thread's request for a batch, if no gradients are half accumulated: the first after an optimizer
step, and each one in a loop that does not train. A request that ends an epoch is none, since the epoch's own scheduler
step is still to come. Where nothing hands out batches, it is the next forward of the stepped model.

Until the kernel asks for a pause, this only counts.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _model_registry
from .._compat import torch_training
from .._protocol.messages import Boundary, NextBoundary, Pause, Paused
from .._step_hooks import step_hooks

# A loop that has done nothing for this long is not waited for.
_ADVANCING_SECONDS = 5.0
# With more steps than this since the last batch, the batches are those of an outer loop, such as one over epochs.
_MOST_STEPS_FOR_A_BATCH = 8
# In code that puts an interrupt off, the signal does not end a hold.
_SIGNAL_SECONDS = 1.0
_ANY = Boundary(0, 0)


class StepBoundaries:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._catch_up, self._send = step_hooks().catch_up, send
        self._main = threading.main_thread().ident
        self._forward_hook = contextlib.ExitStack()
        # The last request that the kernel has sent a Pause for, and the last that it has aborted.
        self._pause = Pause(0)
        self._aborted = (0, 0.0)
        self._pause_changed = threading.Event()
        # Counts on across cells, so that an outer loop can tell whether an inner one has made a request.
        self.requests = 0
        self.begin(0)
        step_hooks().on_end.append(self._end_step)
        torch_training.AUTOGRAD.patch("torch.autograd:backward", self._watch_backward)

    def _watch_backward(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def backward(*args: Any, **kwargs: Any) -> None:
            self._catch_up()
            self._has_gradients = True
            self._advance()
            stock(*args, **kwargs)

        return backward

    def begin(self, serial: int) -> None:
        self._steps = self._since_step = 0
        self._steps_for_batch = _MOST_STEPS_FOR_A_BATCH + 1
        self._has_gradients = False
        self._advanced_at = -_ADVANCING_SECONDS
        # Where an interrupt ended a hold, unless training has gone on since.
        self.stopped_at: Boundary | None = None
        self._serial = serial
        self._forward_hook.close()

    # --- In the listening thread ---

    def pause(self, message: Pause) -> None:
        self._pause = message
        self._pause_changed.set()
        if message.target is None:
            is_advancing = message.serial == self._serial and time.monotonic() - self._advanced_at < _ADVANCING_SECONDS
            following = (
                Boundary(self._steps, self._since_step + 1) if self._has_batches else Boundary(self._steps + 1, 1)
            )
            self._send(NextBoundary(message.serial, following if is_advancing else None))

    def cancel(self, serial: int) -> None:
        """No new hold begins. The one that is under way goes on, for the interrupt to land in."""
        self._aborted = (serial, time.monotonic())

    # --- In the loop's thread ---

    def request(self) -> None:
        """A loop asks for a batch, and there is one."""
        if threading.get_ident() != self._main:
            return
        self._catch_up()
        self.requests += 1
        self._since_step += 1
        self._steps_for_batch, self._advanced_at = 0, time.monotonic()
        if self._is_pausing and (self._since_step == 1 or not self._has_gradients):
            self._hold(Boundary(self._steps, self._since_step))

    def _end_step(self, optimizer: Any) -> None:
        if threading.get_ident() != self._main:
            return
        self._since_step, self._has_gradients = 0, False
        self._steps += 1
        self._steps_for_batch += 1
        self._advance()
        if self._is_pausing and not self._has_batches:
            self._await_forward(optimizer)

    @property
    def _has_batches(self) -> bool:
        return self._steps_for_batch <= _MOST_STEPS_FOR_A_BATCH

    @property
    def _is_pausing(self) -> bool:
        return self._pause.serial == self._serial != self._aborted[0]

    def _advance(self) -> None:
        self._advanced_at, self.stopped_at = time.monotonic(), None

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
                    self._send(Paused(self._serial, here))
                self._pause_changed.wait(0.05)
        except KeyboardInterrupt:
            self.stopped_at = here
            raise

    def _await_forward(self, optimizer: Any) -> None:
        """A hook on all modules slows each of them down, so it is there only until the next forward."""
        stepped = set(map(id, _model_registry.weights_of(optimizer)))

        def before_forward(module: torch.nn.Module, _: object) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != self._main:
                return
            if not stepped.isdisjoint(map(id, module.parameters())):
                self._forward_hook.close()
                if self._is_pausing and not self._since_step:
                    self._hold(Boundary(self._steps, 1))

        self._forward_hook.close()
        warnings.filterwarnings("ignore", "Using `torch.compile\\(module\\)` when there are global hooks")
        self._forward_hook.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(before_forward))
