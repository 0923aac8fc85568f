"""Keep the timeouts that users have given their process groups from running out while a rank is paused.

That of a collective is fixed when it is issued, so they are lifted for all of a cell that may pause.
"""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

from ... import _log
from ..._compat import torch_distributed

# A slow rank is never stopped.
FOR_EVER = timedelta(days=3650)


class GroupTimeouts:
    def __init__(self) -> None:
        # The groups' own, while they are lifted.
        self._lifted: dict[Any, timedelta] | None = None

    def lift(self) -> None:
        self._lifted = {}
        self.follow()

    def follow(self) -> None:
        """After a group was made, or given a timeout."""
        if self._lifted is not None:
            self._lifted |= (limited := _limited())
            for group in limited:
                torch_distributed.set_timeout(FOR_EVER, group)

    def restore(self) -> None:
        lifted, self._lifted = self._lifted, None
        for group, timeout in (lifted or {}).items():
            with contextlib.suppress(ValueError):  # It has been destroyed.
                torch_distributed.set_timeout(timeout, group)

    def warn_of_pause(self) -> None:
        if limited := _limited():
            _log.warn_once(
                f"A process group's timeout of {min(limited.values()).total_seconds():g} s runs on during this pause. "
                "A cell that names `breakpoint` or `input` itself runs without such timeouts."
            )


def _limited() -> dict[Any, timedelta]:
    timeouts = {group: torch_distributed.timeout_of(group) for group in torch_distributed.process_groups().values()}
    return {group: timeout for group, timeout in timeouts.items() if timeout and timeout < FOR_EVER}
