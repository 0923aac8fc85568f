"""Keep errors in nbddp's own bookkeeping away from the user's code."""

from __future__ import annotations

import contextlib
import signal
import traceback
from collections.abc import Iterator

from . import _log


def raise_if_from_handler(error: Exception) -> None:
    """A signal's handler can raise in the middle of any code, and that error is not ours to ignore."""
    handlers = map(signal.getsignal, signal.valid_signals())
    # A handler may be a function, a method, or a partial of one.
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


@contextlib.contextmanager
def ignoring_own_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)


class fail_soft:  # Named as contextlib's `suppress` is.
    """Around bookkeeping that the user's code can do without: an error in it costs one line, and nothing else.

    `what` completes "Could not ...". One instance can be used again, and from several threads.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if not isinstance(error, Exception):
            return False
        raise_if_from_handler(error)
        _log.warn_once(f"Could not {self._what} ({cause(error)}). Your code goes on; NBDDP_DEBUG=1 shows more.")
        return True


def cause(error: BaseException) -> str:
    """A few words on an error, whose stack goes to the debug log. Its arguments' `repr` may be a collective."""
    _log.debug("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    texts = [each.partition("\n")[0][:200] for each in error.args if type(each) is str]
    return ": ".join([type(error).__name__, *texts[:1]])
