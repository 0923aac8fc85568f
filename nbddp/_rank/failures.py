"""Turn a rank's exception into a Failure: a short traceback in the notebook's own terms."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import os
import pickle
import re
import time
import traceback
from pathlib import Path

import tblib

from .._introspect import cell_sources
from .._protocol.messages import Failure
from .._serialization import results
from ..errors import SendError
from .interrupts import Aborted

_OURS = str(Path(__file__).parents[1])
_IPYTHON = f"{os.sep}IPython{os.sep}"
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by peer|pair closure|gloo/transport|NCCL communicator was aborted"
    r"|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes"
)
_MOST_FRAMES = 24
_MOST_CHARACTERS = 20_000


def outline(error: BaseException) -> Failure:
    """What can be said without a look at the error's values, which could wait for the GPU."""
    text = headline(error)
    return Failure(text, _stack(error), time.time(), _kind(error, text), None, None)


def describe(error: BaseException, when: float) -> Failure:
    text = _message(error)
    kind = _kind(error, text)
    exception = frames = None
    if kind in ("own", "peer"):
        with contextlib.suppress(Exception):
            frames = _frames_for_tblib(error)
            payload, _ = results.pack_result(results.serialize_result(error, "the exception"))
            # A copy, since the parcel only points into the exception's tensors.
            exception = pickle.loads(pickle.dumps(payload, protocol=5))
    shown = _chain(error)
    # A failed cell's locals may be all that fills the GPU.
    traceback.clear_frames(error.__traceback__)
    return Failure(str(error) if kind == "send" else text, shown, when, kind, exception, frames)


def headline(error: BaseException) -> str:
    """From any thread. Turning a tensor into text waits for its GPU, so other than plain arguments are left out."""
    is_plain = all(type(each) in (str, int) for each in error.args) and not inspect.isfunction(error.__class__.__str__)
    return _message(error).partition("\n")[0] if is_plain else type(error).__name__


def _kind(error: BaseException, text: str) -> str:
    if _comes_from_abort(error):
        return "aborted"
    if isinstance(error, RuntimeError) and _BROKEN_CONNECTION.search(text):
        return "peer"
    return "send" if isinstance(error, SendError) else "own"


def _comes_from_abort(error: BaseException | None) -> bool:
    # Lightning, for one, answers an interrupt with SystemExit.
    for _ in range(100):
        if error is None or isinstance(error, Aborted):
            break
        error = error.__context__
    return isinstance(error, Aborted)


def _message(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}"
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[:_MOST_CHARACTERS]} [{len(text) - _MOST_CHARACTERS:,} more characters]"
    # A worker's error holds its traceback as text.
    return cell_sources.with_labels(text)


def _chain(error: BaseException, depth: int = 3) -> str:
    shown = _stack(error)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier and depth:
        verb = "was caused by" if error.__cause__ else "came while handling"
        shown += f"\nThis {verb} {_message(earlier)}\n{_chain(earlier, depth - 1)}"
    return shown.strip("\n")


def _stack(error: BaseException) -> str:
    frames = [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 0, "<module>"))
    frames = [frame for frame in frames if not frame[0].startswith(_OURS) and _IPYTHON not in frame[0]]
    blocks: list[str] = []
    for is_users, run in itertools.groupby(frames, key=lambda frame: cell_sources.is_users(frame[0])):
        together = list(run)
        # Of a library's frames, only the one that raised says much.
        shown = together if is_users else together[-1:] if together[-1] is frames[-1] else []
        if len(shown) < len(together) and blocks:
            hidden = len(together) - len(shown)
            blocks.append(f"  ({hidden} library frame{'s' * (hidden > 1)})")
        blocks += [_frame(*frame) for frame in shown]
    if len(blocks) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        blocks[half:-half] = [f"  ({len(blocks) - _MOST_FRAMES:,} more frames)"]
    return "\n".join(blocks)


def _frame(filename: str, number: int, function: str) -> str:
    place = cell_sources.label(filename) or filename.rpartition(f"site-packages{os.sep}")[2]
    inside = "" if function == "<module>" else f", in {function}"
    text = linecache.getline(filename, number).strip()
    return f"  {place}, line {number}{inside}" + (f"\n    {text}" if text else "")


def _frames_for_tblib(error: BaseException) -> dict[str, object] | None:
    entry = error.__traceback__
    while entry and not cell_sources.is_users(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return tblib.Traceback(entry).to_dict() if entry else None
