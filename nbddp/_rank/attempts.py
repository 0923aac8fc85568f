"""Run a job, or a step of the bookkeeping around it, so that whatever it raises, the rank lives on."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from .._fail_soft import fail_soft
from .._protocol import messages as m
from . import failures

_T = TypeVar("_T")


def guarded(what: str, step: Callable[..., _T], *args: Any) -> _T | None:
    """Between jobs no code of the user's could take an exception, so not even that of a signal's handler gets out."""
    try:
        return step(*args)
    except BaseException:  # Only now the two context managers, which cost more than most steps.
        with contextlib.suppress(BaseException), fail_soft(what):
            raise
    return None


def clear_frames(serial: int, error: BaseException, failure: m.Failure) -> None:
    """Their variables may be all that fills the GPU."""
    traceback.clear_frames(failures.frames_of(error))


def attempt(
    serial: int,
    job: Callable[[], object],
    on_raise: Callable[..., None] = lambda *_: None,
    once_described: Callable[[int, BaseException, m.Failure], None] = clear_frames,
) -> m.Done:
    """The job's value, or its failure, or that it ended with a successful `sys.exit`."""
    try:
        return m.Done(serial, job())
    except BaseException as error:
        when, exited = time.time(), guarded("read an exit code", _is_clean_exit, error)
        guarded("clean up after an error", on_raise, serial, None if exited else error)
        if exited:
            return m.Done(serial, exited=True)
        failure = described(failures.describe, error, when)
        guarded("keep the error's frames", once_described, serial, error, failure)
        return m.Done(serial, failure=failure)


def _is_clean_exit(error: BaseException) -> bool:
    # Scripts end with sys.exit(main()). If others still need this rank, that shows as a deadlock.
    return isinstance(error, SystemExit) and not error.code and error.__context__ is None


def described(describe: Callable[..., m.Failure], error: BaseException, *args: object) -> m.Failure:
    bare = m.Failure(type(error).__name__, "", time.time(), "own", None, None)
    return guarded("describe an error", describe, error, *args) or bare
