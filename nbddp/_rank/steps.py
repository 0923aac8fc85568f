"""Hear of every optimizer's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def on_each_step(*listeners: Callable[[Any, bool], None]) -> None:
    """Each is called with the optimizer before and after a step, and told whether that has finished."""

    def hook(finished: bool, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for listener in listeners:
                listener(optimizer, finished)

    register_optimizer_step_pre_hook(functools.partial(hook, False))
    register_optimizer_step_post_hook(functools.partial(hook, True))
