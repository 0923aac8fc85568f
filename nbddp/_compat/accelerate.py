"""What nbddp knows about the insides of accelerate."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .registry import Feature

ACCUMULATION = Feature(
    "accelerate's gradient accumulation",
    "After a fault in the middle of `accumulate`, make a new Accelerator.",
    needs=["accelerate:Accelerator.step"],
)


def restart_accumulation(instances: Callable[[type], list[Any]]) -> None:
    """Set each Accelerator's count of batches to 0, since their gradients have been dropped."""
    if (kind := getattr(sys.modules.get("accelerate"), "Accelerator", None)) and ACCUMULATION.is_on:
        for accelerator in instances(kind):
            accelerator.step = 0
