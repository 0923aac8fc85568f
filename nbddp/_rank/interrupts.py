"""Get the main thread out of a request, without ruining what it is in the middle of."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import NoReturn, TypeVar

import psutil

from .._compat import torch_distributed, torch_loader, torch_training
from .._fail_soft import fail_soft
from .._process.fork_hooks import in_each_fork
from .._protocol.stop_messages import Phase
from . import background, main_thread

_T = TypeVar("_T")

# Not SIGINT, which frameworks ignore or take over. Nothing else uses this one, and forks ignore it.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGINT)
_RETRY_SECONDS = 0.02
_HOLD_SECONDS = 0.005
_COMMAND_SECONDS = 0.25
_RAISE_AGAIN_SECONDS = 3.0
_WORKER_SECONDS = 0.5

# For how many seconds a frame of this module and function puts an interrupt off.
_SHIELDS: dict[tuple[str, str], float] = {
    **dict.fromkeys(torch_training.SAVING_FRAMES, math.inf),
    **dict.fromkeys(torch_training.STEPPING_FRAMES, 3.0),
    **dict.fromkeys(torch_training.RECEIVING_BATCH_FRAMES, 3.0),
    # If all ranks have begun to create a group, it is best that all finish. Inside NCCL they could not be released.
    **dict.fromkeys(torch_distributed.CREATING_FRAMES, 1.0),
    ("multiprocessing.connection", "_recv_bytes"): 0.5,
    ("importlib._bootstrap", "_find_and_load"): 8.0,
    ("nbddp._rank.gpu", "save"): math.inf,
    ("nbddp._protocol.channel", "send"): math.inf,
    ("nbddp._rank.output", "drain"): math.inf,
    ("nbddp._rank.output", "silenced_stdout"): math.inf,
}


class Aborted(KeyboardInterrupt):
    """What an abort raises. Users' code sees an interrupt."""


Aborted.__name__ = Aborted.__qualname__ = "KeyboardInterrupt"
Aborted.__module__ = "builtins"


class MainThreadState(Enum):
    IDLE = auto()  # Between requests, also between nested ones.
    RUNNING = auto()  # Only in this state does a signal raise anything.
    HELD = auto()  # It waits for a Release or for the GPU.
    ENDING = auto()  # The job has returned or raised, and Done has yet to be sent.


_TRANSITIONS = {
    MainThreadState.IDLE: {MainThreadState.RUNNING},
    MainThreadState.RUNNING: {MainThreadState.HELD, MainThreadState.ENDING, MainThreadState.IDLE},
    MainThreadState.HELD: {MainThreadState.RUNNING, MainThreadState.ENDING},
    MainThreadState.ENDING: {MainThreadState.HELD, MainThreadState.IDLE},
}


@dataclass
class _Abort:
    """The kernel's order to leave a request, in force from the time `since`."""

    serial: int
    since: float
    raised_at: float | None = None
    # Not once the step runs on an aborted collective's garbage.
    shields_steps: bool = True


class Interrupter:
    """The main thread is first held where it is, and raises once `may_raise(serial)`. Only it changes the state.

    Users' handlers save checkpoints and call collectives, so none may run before the ranks and their GPUs have settled.
    """

    def __init__(self, may_raise: Callable[[int], bool]) -> None:
        self._may_raise = may_raise
        self._state, self._serial = MainThreadState.IDLE, 0
        # The requests that have begun and not ended, and the last that has begun.
        self._open: set[int] = set()
        self._newest = 0
        self._abort = _Abort(-1, 0)

    def install(self) -> None:
        """Take over this process's signals."""
        if hasattr(signal, "SIGCHLD") and callable(torchs := torch_loader.install_child_handler()):
            signal.signal(signal.SIGCHLD, functools.partial(self._on_child_exit, torchs))
        self._set_handlers()
        in_each_fork(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))

    def run(self, serial: int, job: Callable[[], _T]) -> _T:
        self._open.add(serial)
        self._serial = self._newest = serial
        try:
            try:
                self._move_to(MainThreadState.RUNNING)
                return job()
            finally:
                self._move_to(MainThreadState.ENDING)
        finally:
            # Again, since a signal can raise just before the call above.
            self._move_to(MainThreadState.ENDING)
            self._set_handlers()

    def finish(self) -> None:
        self._move_to(MainThreadState.IDLE)
        self._open.discard(self._serial)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For nested requests. The user's own handler of SIGINT is kept."""
        serial, handler = self._serial, signal.getsignal(signal.SIGINT)
        self._move_to(MainThreadState.IDLE)
        try:
            self._serial = 0
            yield
        finally:
            signal.signal(signal.SIGINT, handler or self._on_interrupt)
            self._serial = serial
            self._move_to(MainThreadState.RUNNING)

    def abort(self, serial: int, delay: float) -> None:
        if serial != self._abort.serial:
            abort = self._abort = _Abort(serial, time.monotonic() + delay)
            background.start("abort", lambda: self._keep_signalling(abort, delay))

    @property
    def phase(self) -> Phase:
        abort = self._abort
        if self._state is MainThreadState.HELD:
            return Phase.HELD
        if abort.serial not in self._open or self._state is MainThreadState.IDLE or time.monotonic() < abort.since:
            return Phase.RUNNING
        return Phase.INTERRUPTED if abort.raised_at else Phase.SIGNALLED

    def hold(self, until: Callable[[], bool]) -> None:
        """In the main thread."""
        before = self._state
        try:
            self._move_to(MainThreadState.HELD)
            while not until():
                time.sleep(_HOLD_SECONDS)
        finally:
            self._move_to(before)

    def interrupt_again(self) -> None:
        """What the main thread computes from here on is garbage, even in a handler or in an optimizer's step."""
        self._abort.raised_at, self._abort.shields_steps = None, False
        _signal_main_thread()

    def is_shielded(self) -> bool:
        return self._is_running and self._is_shielded(main_thread.main_frame())

    def raise_if_aborted(self) -> None:
        if (
            self._is_running
            and self.phase is not Phase.RUNNING
            and threading.current_thread() is threading.main_thread()
        ):
            self._raise()

    @property
    def _is_running(self) -> bool:
        return self._state is MainThreadState.RUNNING

    def _move_to(self, state: MainThreadState) -> None:
        assert state is self._state or state in _TRANSITIONS[self._state], (self._state, state)
        self._state = state

    def _set_handlers(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(_SIGNAL, self._on_abort)

    def _keep_signalling(self, abort: _Abort, delay: float) -> None:
        time.sleep(delay)
        responsive_at = time.monotonic()
        while abort.serial > self._newest or abort.serial in self._open:
            now = time.monotonic()
            with fail_soft("interrupt a rank"):
                # A bare `except:` in a loop swallows the first. But a handler that saves must not get a second.
                if not abort.raised_at or (now - abort.raised_at > _RAISE_AGAIN_SECONDS and not _is_cleaning_up()):
                    abort.raised_at = None
                    _signal_main_thread()
                if not self._is_running or self.phase is not Phase.SIGNALLED:
                    responsive_at = now
                elif now - responsive_at > _COMMAND_SECONDS:
                    _interrupt_os_system()
                    responsive_at = now
                if now - abort.since > _WORKER_SECONDS:
                    torch_loader.hurry_closing_loader(main_thread.main_frame())
            time.sleep(_RETRY_SECONDS)

    def _on_abort(self, _: int, frame: FrameType | None) -> None:
        if self._is_running and self.phase is Phase.SIGNALLED and not self._is_shielded(frame):
            self._raise()

    def _raise(self) -> NoReturn:
        def is_over() -> bool:
            # Noted while still held, or the next signal would get in between.
            if over := self._may_raise(self._serial):
                self._abort.raised_at = time.monotonic()
            return over

        self.hold(is_over)
        raise Aborted

    def _on_interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._is_running:
            raise KeyboardInterrupt

    def _on_child_exit(self, torchs: Callable[..., object], *arguments: object) -> None:
        """torch's handler raises once for each loader with a dead worker, which between requests would hit our loop.

        It is called even then, or it would raise in a later cell, when any child ends. The loader notices by itself.
        """
        while True:
            try:
                torchs(*arguments)
                return
            except RuntimeError:
                if self._is_running:
                    raise

    def _is_shielded(self, frame: FrameType | None) -> bool:
        waited = time.monotonic() - self._abort.since
        places = set(main_thread.places(frame)) - (
            set() if self._abort.shields_steps else torch_training.STEPPING_FRAMES
        )
        # An exception in a finalizer is printed and dropped.
        return any(waited < _SHIELDS.get(place, 8 if place[1] == "__del__" else -math.inf) for place in places)


def _is_cleaning_up() -> bool:
    # Leaving an executor's `with` block waits for all of its tasks, which is no clean-up worth waiting for.
    places = main_thread.places(main_thread.main_frame())
    joins = any(module.startswith("concurrent.futures") and function == "shutdown" for module, function in places)
    return bool(main_thread.handling()) and not joins


def _interrupt_os_system() -> None:
    """`os.system` ignores signals until its command ends, so the command is interrupted instead."""
    if "os.system(" in main_thread.text(main_thread.main_frame()):
        with contextlib.suppress(psutil.Error, ValueError):
            command = max(psutil.Process().children(), key=lambda child: (child.create_time(), child.pid))
            for process in (command, *command.children(recursive=True)):
                process.send_signal(signal.SIGINT)


def _signal_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
    else:
        # Unlike _thread.interrupt_main(), this also ends a time.sleep() on Windows.
        signal.raise_signal(_SIGNAL)
