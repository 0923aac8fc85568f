"""Hear of every optimizer's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class StepHooks:
    """Each of `listeners` is called with the optimizer before and after a step, and told whether that has finished."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Any, bool], None]] = []
        self._compiled: Any = None
        register_optimizer_step_pre_hook(functools.partial(self._hook, False))
        register_optimizer_step_post_hook(functools.partial(self._hook, True))

    def catch_up(self) -> None:
        """Tell of a step that compiled code has taken since the last call."""
        if (optimizer := self._compiled) is not None:
            self._compiled = None
            for finished in (False, True):
                self._hook(finished, optimizer)

    def _hook(self, finished: bool, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            # The compiler repeats an assignment at each call, without breaking the graph or compiling it again.
            self._compiled = optimizer
            return
        for listener in self.listeners:
            listener(optimizer, finished)
