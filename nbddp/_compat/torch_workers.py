"""Private names of torch's, for what a loader's worker knows of itself."""

from __future__ import annotations

import sys
from typing import Any


def worker_info(number: int, workers: int, seed: int, dataset: Any) -> Any:
    kind = sys.modules["torch.utils.data._utils.worker"].WorkerInfo
    return kind(id=number, num_workers=workers, seed=seed, dataset=dataset)


def swap_worker_info(info: Any) -> Any:
    """Set what get_worker_info() returns, and return what it did."""
    module: Any = sys.modules["torch.utils.data._utils.worker"]
    old, module._worker_info = module._worker_info, info
    return old


def pin_memory(batch: Any) -> Any:
    return sys.modules["torch.utils.data._utils.pin_memory"].pin_memory(batch)


def is_profiling() -> bool:
    return bool(sys.modules["torch"].autograd._profiler_enabled())
