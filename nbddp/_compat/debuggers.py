"""The functions that pause a program. In a rank, they would read from a terminal that is not there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .registry import Feature

_PDB, _IPYTHON, _TORCH = "pdb:set_trace", "IPython.core.debugger:set_trace", "torch.distributed:breakpoint"
PDB = Feature("breakpoint", "In a rank, breakpoint() opens the plain pdb.", patches=[_PDB])
IPYTHON = Feature("IPython's set_trace", "In a rank, use breakpoint() in place of set_trace().", patches=[_IPYTHON])
TORCH = Feature(
    "torch's breakpoint", "In a rank, use breakpoint() in place of torch.distributed.breakpoint().", patches=[_TORCH]
)


def replace(set_trace: Callable[[Any], Any], break_on_rank: Callable[[Any], Any]) -> None:
    """Each gets the original, and returns its replacement."""
    for feature, wrap in ((PDB, set_trace), (IPYTHON, set_trace), (TORCH, break_on_rank)):
        feature.patch_once_imported(feature.patches[0].partition(":")[0], {feature.patches[0]: wrap})
