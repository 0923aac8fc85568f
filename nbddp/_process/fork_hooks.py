"""Hooks around a fork, which do nothing on a system that has none."""

from __future__ import annotations

import os
from collections.abc import Callable


def before_fork(hook: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hook)


def in_each_fork(hook: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)
