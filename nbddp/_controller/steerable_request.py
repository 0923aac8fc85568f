"""A request that can be paused at a step boundary, for other requests to be nested in it.

RUNNING ── pause(), and all ranks have arrived ──> PAUSED ── proceed() ──> RUNNING

Until they have arrived it is watched like any other. While it is PAUSED it does nothing, and what it hears waits.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

from .._protocol import event_loop
from .._protocol import messages as m
from .._protocol.keyboard_messages import Prompt, Typed
from .._protocol.output_messages import Output
from .._protocol.stop_messages import NextBoundary, Pause, Paused, Proceed
from . import prompts
from .outcome import StopReason
from .rank_group import RankGroup
from .rank_handle import ProcessExit
from .request import QUICK_POLL_SECONDS, PendingRequest, RequestOptions
from .states import RequestState
from .stop.pause import BoundaryPause
from .stop.release import ReleaseControl


class SteerableRequest(PendingRequest):
    def __init__(self, group: RankGroup, jobs: Mapping[int, m.Job], options: RequestOptions) -> None:
        super().__init__(group, jobs, options)
        self._lock = group.request_lock
        # Until the ranks have arrived: what brings them there, and who waits for that.
        self._meeting: tuple[BoundaryPause, asyncio.Future[bool]] | None = None
        self._put_off: list[tuple[int | None, object]] = []

    @property
    def is_paused(self) -> bool:
        return self._state is RequestState.PAUSED

    async def pause(self) -> bool:
        """Returns whether it is paused, and else it is ending, or `proceed` has called the pause off."""
        if self._state is not RequestState.RUNNING:
            return False
        has_met = event_loop.get().create_future()
        self._meeting = BoundaryPause(Pause(self.serial, steers=True), self._awaited, self._post), has_met
        return bool(await has_met)

    async def proceed(self, *, is_broken: bool = False) -> None:
        """If the process group `is_broken`, the ranks stop where they are instead. Calling it again does nothing."""
        if self._end_meeting(has_met=False):
            self._tell_to_proceed()
        if not self.is_paused:
            return
        # A nested request is still under way if an error, as from a signal's handler, ended the wait for it.
        async with self._group.request_lock:
            if self.is_paused:
                self._unpause()
                self._step(lambda: self._go_on(is_broken))

    async def interrupt(self) -> None:
        """As the stop button does. It never reaches a nested request."""
        if self.is_paused:
            self._put_off.append((None, KeyboardInterrupt()))
        else:
            await self._group.tell_request(KeyboardInterrupt())

    def _go_on(self, is_broken: bool) -> None:
        put_off, self._put_off = self._put_off, []
        for rank, event in put_off:
            if rank is not None:
                self._on_event(rank, event)
        if is_broken:
            self._outcome.aborted = True  # So that a recovery follows.
            self._stop(StopReason.NESTED_FAULT)
        elif any(rank is None for rank, _ in put_off):
            self._stop(StopReason.INTERRUPT)
        elif self._state is RequestState.RUNNING:
            self._tell_to_proceed()

    def _tell_to_proceed(self) -> None:
        for rank in self._awaited:
            self._post(rank, Proceed(self.serial))

    def _end_meeting(self, has_met: bool) -> bool:
        """Returns whether there was one."""
        meeting, self._meeting = self._meeting, None
        if meeting:
            meeting[1].set_result(has_met)
        return bool(meeting)

    def _unpause(self) -> None:
        group = self._group
        group.request_lock, group.on_event, group.on_paused_event = self._lock, self._hear, None
        for handle in group.ranks:
            handle.unpause()
        self._enter(RequestState.RUNNING, None)

    def _hear_while_paused(self, rank: int | None, event: object) -> None:
        if rank is None:  # The group is closed.
            self._unpause()
            self._hear(rank, event)
        elif isinstance(event, m.Progress | Output):
            self._on_event(rank, event)
        elif isinstance(event, ProcessExit | m.Done | m.Failed):
            self._put_off.append((rank, event))

    # --- PendingRequest's own ---

    def _step(self, handle: Callable[[], None]) -> None:
        if not self.is_paused:
            super()._step(handle)

    def _enter(self, state: RequestState, stage: BoundaryPause | ReleaseControl | None) -> None:
        self._end_meeting(has_met=state is RequestState.PAUSED)
        super()._enter(state, stage)

    def _on_event(self, rank: int, event: object) -> None:
        if self._meeting and isinstance(event, NextBoundary | Paused):
            self._meeting[0].hear(rank, event)
        else:
            super()._on_event(rank, event)

    def _on_prompt(self, rank: int, prompt: Prompt) -> None:
        self._post(rank, Typed(prompt.number, refusal=prompts.IN_BACKGROUND))

    def _drop(self, rank: int) -> None:
        super()._drop(rank)
        if self._meeting:
            self._meeting[0].drop(rank)

    def _on_unmoved(self) -> None:
        super()._on_unmoved()
        if self._meeting:
            self._meeting[0].on_positions(self._polls.positions, self._polls.finished)

    def _poll_interval(self, now: float) -> float:
        may_wait_for_held = self._meeting and self._meeting[0].holds_some and not self._polls.asked
        return QUICK_POLL_SECONDS if may_wait_for_held else super()._poll_interval(now)

    def _advance(self, now: float) -> None:
        if not (self._meeting and self._meeting[0].has_met and self._awaited):
            super()._advance(now)
            return
        group = self._group
        self._enter(RequestState.PAUSED, None)
        group.request_lock, group.on_event, group.on_paused_event = asyncio.Lock(), None, self._hear_while_paused
        for rank in self._awaited:
            group.ranks[rank].pause()
        self._polls.asked.clear()
