"""The one pair of hooks on every optimizer's `step`, and the listeners that it calls."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ._fail_soft import fail_soft

_Listeners = list[Callable[[Any], None]]
_IN_LISTENER = fail_soft("keep track of an optimizer's step")


class StepHooks:
    """Listeners get the optimizer: when `step` is called, before it updates the weights, and when it has ended."""

    def __init__(self) -> None:
        self.on_call: _Listeners = []
        self.on_update: _Listeners = []
        self.on_end: _Listeners = []
        self._compiled: Any = None
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def catch_up(self) -> None:
        """Report a step that compiled code has taken since the last call."""
        if (optimizer := self._compiled) is not None:
            self._compiled = None
            _notify(self.on_update + self.on_end, optimizer)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        _notify(self.on_call, optimizer)
        # A closure runs the forward and backward pass inside the step, as in Lightning. The update begins after it.
        if self.on_update and callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._notifying_after(kwargs["closure"], optimizer)}
        if self.on_update and len(args) == 2 and callable(args[1]):
            return (args[0], self._notifying_after(args[1], optimizer)), kwargs
        _notify(self.on_update, optimizer)
        return None

    def _after(self, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            _notify(self.on_end, optimizer)
        elif self.on_end:
            # The compiler repeats an assignment at each call, without breaking the graph or compiling it again.
            self._compiled = optimizer

    def _notifying_after(self, closure: Any, optimizer: Any) -> Any:
        calls = itertools.count()

        def call(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
            loss = wrapped(*args, **kwargs)
            if not next(calls):  # LBFGS calls it many times.
                _notify(self.on_update, optimizer)
            return loss

        return wrapt.FunctionWrapper(closure, call)


# The hooks are registered at the first call.
step_hooks = functools.cache(StepHooks)


def _notify(listeners: _Listeners, optimizer: Any) -> None:
    for listener in listeners:
        try:
            listener(optimizer)
        except Exception:
            with _IN_LISTENER:  # Not around the call, where it would cost as much as most listeners.
                raise
