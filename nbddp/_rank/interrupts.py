"""Get the main thread out of a request, without ruining what it is in the middle of."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, TypeVar

import psutil

from .._compat import torch_loader, torch_training
from .._process.fork_hooks import in_each_fork
from .._protocol.messages import Phase
from . import main_thread

_T = TypeVar("_T")

# Not SIGINT, which frameworks ignore or take over. Nothing else uses this one, and forks ignore it.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGINT)
_RETRY_SECONDS = 0.02
_HOLD_SECONDS = 0.005
_COMMAND_SECONDS = 0.25
_RAISE_AGAIN_SECONDS = 3.0
_WORKER_SECONDS = 0.5

# For how long each of these may put an interrupt off.
_SHIELDS: dict[tuple[str, str], float] = {
    **dict.fromkeys(torch_training.SAVING_FRAMES, float("inf")),
    **dict.fromkeys(torch_training.STEPPING_FRAMES, 3.0),
    **dict.fromkeys(torch_training.RECEIVING_BATCH_FRAMES, 3.0),
    ("multiprocessing.connection", "_recv_bytes"): 0.5,
    ("importlib._bootstrap", "_find_and_load"): 8.0,
    ("nbddp._rank.gpu", "save"): float("inf"),
    ("nbddp._protocol.channel", "send"): float("inf"),
    ("nbddp._rank.output", "drain"): float("inf"),
}


class Aborted(KeyboardInterrupt):
    """What an abort raises. Users' code sees an interrupt."""


Aborted.__name__ = Aborted.__qualname__ = "KeyboardInterrupt"
Aborted.__module__ = "builtins"


class Interrupter:
    """The main thread is first held where it is, and raises once `may_raise(serial)`.

    Users' handlers save checkpoints and call collectives, so none may run before the ranks and their GPUs have settled.
    """

    def __init__(self, may_raise: Callable[[int], bool]) -> None:
        self._may_raise = may_raise
        self._armed = self._is_held = self._steps_are_void = False
        self._running = self._finished = 0
        self._aborting = 0
        self._since = 0.0
        self._raised_at: float | None = None
        if hasattr(signal, "SIGCHLD"):
            self._torchs_child_handler = torch_loader.install_child_handler()
            signal.signal(signal.SIGCHLD, self._on_child)
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(_SIGNAL, self._on_abort)
        in_each_fork(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))

    def run(self, serial: int, job: Callable[[], _T]) -> _T:
        """Call `job`. Only in here does a signal raise anything."""
        self._running, self._steps_are_void = serial, False
        try:
            try:
                self._armed = True
                return job()
            finally:
                self._armed = False
        finally:
            # Again, since a signal can raise just before the line above.
            self._armed = False
            signal.signal(signal.SIGINT, self._on_interrupt)
            signal.signal(_SIGNAL, self._on_abort)

    def finish(self, serial: int) -> None:
        self._finished = serial

    def abort(self, serial: int, delay: float) -> None:
        threading.Thread(target=self._pursue, args=(serial, delay), name="nbddp-abort", daemon=True).start()

    @property
    def phase(self) -> Phase:
        if self._is_held:
            return Phase.HELD
        if self._aborting != self._running or self._finished >= self._running:
            return Phase.RUNNING
        return Phase.INTERRUPTED if self._raised_at else Phase.SIGNALLED

    def hold(self, until: Callable[[], bool]) -> None:
        """In the main thread."""
        self._is_held = True
        try:
            while not until():
                time.sleep(_HOLD_SECONDS)
        finally:
            self._is_held = False

    def interrupt_again(self) -> None:
        """What the main thread computes from here on is garbage, be it in a handler or in an optimizer's step."""
        self._raised_at, self._steps_are_void = None, True
        _signal_main_thread()

    def is_shielded(self) -> bool:
        return self._armed and self._shielded(main_thread.main_frame())

    def raise_if_aborted(self) -> None:
        if self._aborting == self._running:
            self._raise()

    def _pursue(self, serial: int, delay: float) -> None:
        time.sleep(delay)
        if self._finished >= serial or self._aborting == serial:
            return
        self._since = free_at = time.monotonic()
        self._raised_at = None
        self._aborting = serial
        while self._finished < serial:
            now = time.monotonic()
            # A bare `except:` in a loop swallows the first. But a handler that saves must not get a second.
            swallowed = self._raised_at and now - self._raised_at > _RAISE_AGAIN_SECONDS and not _is_cleaning_up()
            if self._raised_at is None or swallowed:
                self._raised_at = None
                _signal_main_thread()
            if not self._armed or self.phase is not Phase.SIGNALLED:
                free_at = now
            elif now - free_at > _COMMAND_SECONDS:
                _interrupt_os_system()
                free_at = now
            if now - self._since > _WORKER_SECONDS:
                torch_loader.hurry_closing_loader(main_thread.main_frame())
            time.sleep(_RETRY_SECONDS)

    def _on_abort(self, _: int, frame: FrameType | None) -> None:
        if self._armed and self.phase is Phase.SIGNALLED and not self._shielded(frame):
            self._raise()

    def _raise(self) -> NoReturn:
        def is_over() -> bool:
            # While still held, or the next signal would get in between.
            if over := self._may_raise(self._running):
                self._raised_at = time.monotonic()
            return over

        self.hold(is_over)
        raise Aborted

    def _on_interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._armed:
            raise KeyboardInterrupt

    def _shielded(self, frame: FrameType | None) -> bool:
        waited = time.monotonic() - self._since
        places = set(main_thread.places(frame)) - (torch_training.STEPPING_FRAMES if self._steps_are_void else set())
        # An exception in a finalizer is printed and dropped.
        return any(waited < _SHIELDS.get(place, 0) or (place[1] == "__del__" and waited < 8) for place in places)

    def _on_child(self, number: int, frame: FrameType | None) -> None:
        # torch's handler raises when a worker has died, which between requests would hit our own loop.
        if self._armed:
            self._torchs_child_handler(number, frame)


def _is_cleaning_up() -> bool:
    # Leaving an executor's `with` block waits for all of its tasks, which is no clean-up worth waiting for.
    places = main_thread.places(main_thread.main_frame())
    joins = any(module.startswith("concurrent.futures") and function == "shutdown" for module, function in places)
    return bool(main_thread.handling()) and not joins


def _interrupt_os_system() -> None:
    """`os.system` is deaf to signals until its command ends, so the command has to hear the interrupt."""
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
