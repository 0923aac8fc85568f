"""The store of torch's default process group, which older versions have no public way to get."""

from __future__ import annotations

import sys
from typing import Any

from .registry import Feature

_C10D = "torch.distributed.distributed_c10d"
GROUP_STORE = Feature(
    "the default group's store",
    "nbddp.checkpoint cannot save from several ranks. Use torch.distributed.checkpoint.",
    needs=[f"{_C10D}:_get_default_store"],
)


@GROUP_STORE.or_else(None)
def default_store() -> Any:
    return sys.modules[_C10D]._get_default_store()
