"""Hear of every optimizer's steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class StepHooks:
    """Each of `listeners` is called with the optimizer before and after an update, and told whether it has finished."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Any, bool], None]] = []
        self._compiled: Any = None
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def catch_up(self) -> None:
        """Tell of a step that compiled code has taken since the last call."""
        if (optimizer := self._compiled) is not None:
            self._compiled = None
            for finished in (False, True):
                self._tell(optimizer, finished)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        # A closure runs the forward and backward pass inside the step, as in Lightning. The update begins after it.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._telling_after(kwargs["closure"], optimizer)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._telling_after(args[1], optimizer)), kwargs
        self._tell(optimizer, False)
        return None

    def _after(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            # The compiler repeats an assignment at each call, without breaking the graph or compiling it again.
            self._compiled = optimizer
        else:
            self._tell(optimizer, True)

    def _telling_after(self, closure: Any, optimizer: Any) -> Any:
        calls = itertools.count()

        def call(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
            loss = wrapped(*args, **kwargs)
            if not next(calls):  # LBFGS calls it many times.
                self._tell(optimizer, False)
            return loss

        return wrapt.FunctionWrapper(closure, call)

    def _tell(self, optimizer: Any, finished: bool) -> None:
        for listener in self.listeners:
            listener(optimizer, finished)
