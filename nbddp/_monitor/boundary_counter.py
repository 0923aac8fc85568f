"""Step boundaries: the places in a loop at which training state is whole, and equal on all ranks.

A boundary is the main thread's request for a batch, if no gradients are half accumulated: the first after an optimizer
step, and each one in a loop that does not train. A request that ends an epoch is none, since the epoch's own scheduler
step is still to come. Where nothing hands out batches, it is the next forward of a stepped model,
once the last of the loop's optimizers has stepped.

A stop takes any boundary. Checkpoints and steering take only those of the loop that trains, since the epoch's scheduler
step is also still to come in the validation loop that follows it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from .. import _model_registry
from .._compat import torch_training
from .._protocol.stop_messages import Boundary
from .._step_hooks import step_hooks

# A loop that has done nothing for this long is not waited for.
_ADVANCING_SECONDS = 5.0
# With more steps than this since the last batch, the batches are those of an outer loop, such as one over epochs.
_MOST_STEPS_FOR_A_BATCH = 8
# After so many batches without a boundary of the loop that trains, it seems to have a new dataset for each.
_MOST_MISSED = 2
# An optimizer that has sat out so many steps of the others is no longer one of the loop's.
_MOST_STEPS_SAT_OUT = 16


class BoundaryListener(Protocol):
    def begin(self) -> None:
        """The next cell or request begins."""

    def stepped(self, optimizer: Any, has_batches: bool, is_pausing: bool) -> bool:
        """Returns whether it has use for the next boundary."""

    def requested(self, source: int | None, is_boundary: bool) -> None:
        """`is_boundary` is true once after a step, in the loop that trains."""

    def end(self, has_failed: bool) -> bool:
        """The cell's code has ended. Returns whether there is work for `save_at_end`."""

    def save_at_end(self) -> None:
        """On all ranks, once all have ended."""


class BoundaryCounter:
    def __init__(self) -> None:
        self._catch_up, self._main = step_hooks().catch_up, threading.main_thread().ident
        self._forward_hook = contextlib.ExitStack()
        self.listener: BoundaryListener | None = None
        # Counts on across cells, so that an outer loop can tell whether an inner one has made a request.
        self.requests = 0
        # During a nested request: the loops that the paused one is in the middle of.
        self.paused_sources: set[int | None] = set()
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
        self._reset(serial)
        if self.listener:
            self.listener.begin()

    @contextlib.contextmanager
    def nested(self, serial: int) -> Iterator[None]:
        """Count for a request that runs at a boundary of this one, which afterwards goes on where it was."""
        outer = dict(vars(self))
        try:
            self.paused_sources = self.training_sources | self._sources
            self._reset(serial)
            yield
        finally:
            self._forward_hook.close()
            vars(self).update(outer, listener=self.listener)

    def _reset(self, serial: int) -> None:
        self.serial = serial
        # By id, in the order of their first steps: each optimizer, and the count of steps at its last.
        self._stepped: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._steps = self._since_step = self._missed = 0
        self._steps_for_batch = _MOST_STEPS_FOR_A_BATCH + 1
        self._has_gradients = False
        self._advanced_at = -math.inf
        # Where an interrupt ended a hold, unless training has gone on since.
        self.stopped_at: Boundary | None = None
        # The loops that the last step had its batches from, and those that were asked since.
        self.training_sources: set[int | None] = set()
        self._sources: set[int | None] = set()
        self.latest_source: int | None = None
        # Whether the loop that trains has come to its end.
        self.is_loop_over = False
        self._forward_hook.close()

    def spoiled_reason(self, value: object) -> str | None:
        """Why a fault has left garbage in it, if one has."""
        return None

    def request(self, source: int | None) -> None:
        """A loop asks for a batch, and there is one."""
        if threading.get_ident() != self._main:
            return
        self._catch_up()
        self.requests += 1
        self._since_step += 1
        self._steps_for_batch, self._advanced_at = 0, time.monotonic()
        is_training = not self.training_sources or self._missed >= _MOST_MISSED
        if torch.is_grad_enabled():
            self._sources.add(source)
            is_training |= source in self.training_sources
        self._arrive(Boundary(self._steps, self._since_step), source, is_training)

    def finish(self, source: int | None) -> None:
        self._catch_up()
        self.is_loop_over |= source in self.training_sources

    @property
    def is_in_step(self) -> bool:
        """Whether the loop was left with gradients from a batch. Those of an epoch's last few batches do not count."""
        return self._has_gradients and self.has_batches and not self._missed and not self.is_loop_over

    @property
    def has_batches(self) -> bool:
        return self._steps_for_batch <= _MOST_STEPS_FOR_A_BATCH

    @property
    def _is_advancing(self) -> bool:
        return time.monotonic() - self._advanced_at < _ADVANCING_SECONDS

    @property
    def _is_pausing(self) -> bool:
        raise NotImplementedError

    def _hold(self, here: Boundary, follows_step: bool) -> None:
        """While it is pausing, at each boundary. It raises if the loop is to stop here.

        `follows_step` is true once after a step, in the loop that trains.
        """
        raise NotImplementedError

    def _arrive(self, here: Boundary, source: int | None, is_training: bool) -> None:
        is_boundary, self.latest_source = is_training and self._missed > 0, source
        if is_training:
            self._missed, self.is_loop_over = 0, False
        if self._is_pausing and (self._since_step <= 1 or not self._has_gradients):
            self._hold(here, is_boundary)
        try:
            if self.listener:
                self.listener.requested(source, is_boundary)
        except KeyboardInterrupt:
            self.stopped_at = here if is_boundary else None
            raise

    def _advance(self) -> None:
        self._advanced_at, self.stopped_at, self.is_loop_over = time.monotonic(), None, False

    def _end_step(self, optimizer: Any) -> None:
        if threading.get_ident() != self._main:
            return
        self._missed = self._missed + 1 if self._since_step else max(1, self._missed)
        if self._sources:
            self.training_sources, self._sources = self._sources, set()
        self._since_step, self._has_gradients = 0, False
        self._steps += 1
        self._steps_for_batch += 1
        self._stepped[id(optimizer)] = weakref.ref(optimizer), self._steps
        if len(self._stepped) > _MOST_STEPS_SAT_OUT:
            self.optimizers()
        self._advance()
        is_awaited = self.listener and self.listener.stepped(optimizer, self.has_batches, self._is_pausing)
        if (is_awaited or self._is_pausing) and not self.has_batches and self.optimizers()[-1] is optimizer:
            self._await_forward()

    def optimizers(self) -> list[Any]:
        """The loop's, in the order in which it first stepped them. The others are forgotten."""
        since = self._steps - _MOST_STEPS_SAT_OUT
        self._stepped = {at: (ref, last) for at, (ref, last) in self._stepped.items() if last > since}
        return [each for ref, _ in self._stepped.values() if (each := ref()) is not None]

    def _await_forward(self) -> None:
        """A hook on all modules slows each of them down, so it is there only until the next forward."""
        stepped = {id(weight) for each in self.optimizers() for weight in _model_registry.weights_of(each)}

        def before_forward(module: torch.nn.Module, _: object) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != self._main:
                return
            if not stepped.isdisjoint(map(id, module.parameters())):
                # Otherwise it validates, and only a stop may take this one.
                if is_training := module.training or torch.is_grad_enabled():
                    self._forward_hook.close()
                if not self._since_step:
                    self._arrive(Boundary(self._steps, 1), None, is_training)

        self._forward_hook.close()
        warnings.filterwarnings("ignore", "Using `torch.compile\\(module\\)` when there are global hooks")
        self._forward_hook.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(before_forward))
