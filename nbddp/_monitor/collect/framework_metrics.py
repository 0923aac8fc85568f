"""In ranks, what the transformers Trainer and Lightning log counts as if it had been given to `nbddp.log`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._compat import lightning, transformers
from .. import current


def adopt() -> None:
    """This imports neither."""
    for framework in (lightning, transformers):
        framework.follow_metrics(_record)


def _record(step: Any, metrics: Mapping[str, Any]) -> None:
    if (seen := current.observation()) and seen.metrics.adopt(step, metrics):
        seen.appear()
