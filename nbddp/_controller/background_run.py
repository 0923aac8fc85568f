"""A run that goes on while the kernel does other things.

    a cell's thread ── start ──> event loop ── steerable_request.py ══ ranks
    the run's own thread <── updates: output and statuses, for the view under that cell
    a later cell's thread ── wait, interrupt, or pause it for requests of its own

The run's thread only shows, and makes the result or the error. It never touches the kernel's variables.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from .._protocol import event_loop
from .._protocol import messages as m
from ..errors import NbddpError
from . import stop_button
from .outcome import Outcome
from .rank_group import RankGroup
from .request import PendingRequest, RequestOptions
from .states import GroupState
from .steerable_request import SteerableRequest
from .updates import Updates
from .view import View

_BOUNDARY_SECONDS = 3.0
_EXPECTED = (NbddpError, KeyboardInterrupt)
_GOES_ON = "The background run goes on."


class _Result(Future[Any]):
    """It stays pending while the ranks run, since only then can a future be cancelled."""

    def running(self) -> bool:
        return not self.done()


class BackgroundRun:
    """`follow_up` runs on the event loop after the request."""

    def __init__(
        self,
        group: RankGroup,
        jobs: Mapping[int, m.Job],
        options: RequestOptions,
        follow_up: Callable[[Outcome], Awaitable[Outcome]],
    ) -> None:
        self._group, self._options = group, options
        self._updates = group.background_updates = Updates()
        self._request = SteerableRequest(group, jobs, options)
        self.serial = self._request.serial
        self.result: Future[Any] = _Result()
        self.result.add_done_callback(lambda result: self.interrupt() if result.cancelled() else None)
        self.error: BaseException | None = None
        self._is_over = threading.Event()
        self._outcome = event_loop.submit(self._run(follow_up))

    @property
    def is_over(self) -> bool:
        return self._is_over.is_set()

    def show(self, shown: View, name: str | None, conclude: Callable[[Outcome], Any]) -> None:
        """Returns once it is the latest of the kept runs. `conclude` returns the result, or raises the error."""
        self._outcome.add_done_callback(self._updates.wake)
        has_begun = threading.Event()
        arguments = shown, name, conclude, has_begun
        threading.Thread(target=self._follow, args=arguments, name="nbddp-background", daemon=True).start()
        has_begun.wait()

    def interrupt(self) -> None:
        """From any thread, as the stop button would. It returns at once."""

        async def press() -> None:
            if self._group.background_updates is self._updates:
                await self._request.interrupt()

        event_loop.submit(press())

    # --- In a cell's thread ---

    def wait(self, shown: View, *, stops: bool = False, says_so: bool = False) -> None:
        """The stop button ends only the wait. But `stops` interrupts the run, and it is then a further press."""
        if stops:
            self.interrupt()
            self._group.updates.wait_until(self._is_over.is_set, shown, self.interrupt)
            return
        with self._cancellable(shown, _GOES_ON) as wait_until:
            if says_so and not self._outcome.done():
                shown.note("This waits for the end of the background run. The stop button cancels that, not the run.")
            wait_until(self._is_over.is_set)

    @contextlib.contextmanager
    def paused(self, shown: View) -> Iterator[bool]:
        """Hold all ranks at one step boundary. Yields False if the run ends first."""
        try:
            try:
                yield self._pause(shown)
            finally:
                event_loop.submit(self._request.proceed())
        finally:
            # Again, since a press can raise just before the call above, and the run would be paused for good.
            event_loop.submit(self._request.proceed())

    def _pause(self, shown: View) -> bool:
        with self._cancellable(shown, f"That is cancelled. {_GOES_ON}") as wait_until:
            has_met, late_at = event_loop.submit(self._request.pause()), time.monotonic() + _BOUNDARY_SECONDS
            has_met.add_done_callback(self._group.updates.wake)
            wait_until(lambda: has_met.done() or time.monotonic() > late_at)
            if not has_met.done():
                shown.note(
                    f"The background run has come to no step boundary in {_BOUNDARY_SECONDS:g} s, so this waits. "
                    "The stop button cancels it, and leaves the run alone."
                )
            wait_until(has_met.done)
            return has_met.result()

    @contextlib.contextmanager
    def _cancellable(self, shown: View, line: str) -> Iterator[Callable[[Callable[[], bool]], None]]:
        """Yields a way to wait, which a press of stop ends with that line."""

        def cancel() -> None:
            raise KeyboardInterrupt

        try:
            with self._group.updates.uninterrupted():
                yield lambda is_done: self._group.updates.wait_until(is_done, shown, cancel)
        except KeyboardInterrupt:
            raise stop_button.interrupt(line) from None

    # --- On the event loop ---

    async def after_nested_fault(self, outcome: Outcome) -> list[str]:
        """Let the run go on if it can, and else end it. Returns lines that say which."""
        group = self._group
        if not outcome.aborted and group.is_whole and group.state is GroupState.READY:
            # Their answers have their counts of collectives.
            jobs = dict.fromkeys(range(len(group.ranks)), m.Inspect())
            if (
                await PendingRequest(group, jobs, RequestOptions(independent=True)).run()
            ).ok and not group.counts_differ:
                return [_GOES_ON]
        await self._request.proceed(is_broken=True)
        ended = await asyncio.wrap_future(self._outcome)
        return ["That broke the process group, so the background run has ended.", *ended.aftermath]

    async def _run(self, follow_up: Callable[[Outcome], Awaitable[Outcome]]) -> Outcome:
        try:
            return await follow_up(await self._request.run())
        finally:
            self._group.background_updates = None

    # --- In its own thread ---

    def _follow(
        self, shown: View, name: str | None, conclude: Callable[[Outcome], Any], has_begun: threading.Event
    ) -> None:
        settle: Callable[[Any], None] = self.result.set_result
        try:
            with contextlib.closing(shown), shown.following(self._options.run, name):
                has_begun.set()
                self._updates.show_until(self._outcome.done, shown)
                value = conclude(self._outcome.result())
        except BaseException as error:
            # Without this thread's frames, which would keep a Group from ending when it is dropped.
            self.error = value = error.with_traceback(None) if isinstance(error, _EXPECTED) else error
            settle = self.result.set_exception
        has_begun.set()
        # First, since a callback of the future's may use the group.
        self._is_over.set()
        if self.result.set_running_or_notify_cancel():
            settle(value)
        self._group.updates.wake()
