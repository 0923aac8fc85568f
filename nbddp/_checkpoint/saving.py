"""Tell each registered folder of this process's steps and boundaries, and save them all at the end of a cell."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path
from typing import Any

from .. import distributed
from .._fail_soft import fail_soft
from .._monitor import current
from .._monitor.boundary_counter import BoundaryCounter
from .._step_hooks import step_hooks
from .folder_saver import FolderSaver
from .local_boundaries import LocalBoundaries

_SOFTLY = fail_soft("save a checkpoint")


class Savers:
    """All of this process's, as the listener to its step boundaries."""

    def __init__(self, boundaries: BoundaryCounter) -> None:
        self.boundaries = boundaries
        self.by_folder: dict[Path, FolderSaver] = {}
        boundaries.listener = self
        step_hooks().on_update.append(self._before_step)

    def begin(self) -> None:
        for each in self.by_folder.values():
            each.begin_request()

    def stepped(self, optimizer: Any, has_batches: bool, is_pausing: bool) -> bool:
        return any([each.stepped(optimizer, has_batches, is_pausing) for each in self.by_folder.values()])  # noqa: C419

    def requested(self, source: int | None, is_boundary: bool) -> None:
        with _SOFTLY:
            for each in self.by_folder.values():
                each.requested(source, is_boundary)

    def end(self, has_failed: bool) -> bool:
        for each in self.by_folder.values():
            each.end(has_failed)
            if not each.steps:
                each.end_untrained()
        return any(each.steps for each in self.by_folder.values())

    def save_at_end(self) -> None:
        is_led = not isinstance(self.boundaries, LocalBoundaries)
        own = {each.folder: (each.steps, each.is_settled) for each in self.by_folder.values()}
        # A script's ranks end by themselves, and its default group may have gone by now.
        everyone = distributed.from_all_ranks(own) if is_led and distributed.world_size() > 1 else [own]
        for _, each in sorted(self.by_folder.items()):
            reports = [theirs.get(each.folder) for theirs in everyone]
            with contextlib.ExitStack() as stack:
                stack.callback(each.begin_cell)
                if not any(report and report[0] for report in reports):
                    continue
                if why := _obstacle(reports):
                    each.wait()
                    if not is_led:
                        each.group().call_off("end")
                    each.say_unsaved(why)
                else:
                    each.save_now()

    def _before_step(self, optimizer: Any) -> None:
        if current.boundaries is self.boundaries and threading.current_thread() is threading.main_thread():
            for each in self.by_folder.values():
                each.before_step(optimizer)


def listener() -> Savers:
    boundaries = current.boundaries if isinstance(current.boundaries, BoundaryCounter) else LocalBoundaries()
    return boundaries.listener if isinstance(boundaries.listener, Savers) else Savers(boundaries)


def _obstacle(reports: list[tuple[int, bool] | None]) -> str | None:
    if not all(reports):
        return "some ranks do not know of this folder, so run nbddp.checkpoint again"
    if len({report and report[0] for report in reports}) > 1:
        return "the ranks have taken different numbers of steps"
    return None if all(report and report[1] for report in reports) else "the cell did not end at a step boundary"
