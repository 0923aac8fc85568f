"""Turn a rank's exception into a Failure: a short traceback in the notebook's own terms."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import os
import pickle
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any, cast

import tblib

from .._compat import torch_distributed
from .._introspect import cell_sources, objects
from .._protocol.messages import Failure
from .._serialization import return_values
from .._serialization.payload import Payload
from .._wording import counted
from ..errors import SendError, attributes_of
from .interrupts import Aborted

_OURS = str(Path(__file__).parents[1])
_IPYTHON = f"{os.sep}IPython{os.sep}"
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by peer|pair closure|gloo/transport|NCCL communicator was aborted"
    r"|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes"
)
_PLAIN = (str, bytes, int, float, bool, type(None))
_MOST_FRAMES = 24
_MOST_CHARACTERS = 20_000


def outline(error: BaseException) -> Failure:
    """What can be said without a look at the error's values, which could wait for the GPU."""
    text = headline(error)
    return Failure(text, _stack(error), time.time(), _kind(error, text), None, None)


def describe(error: BaseException, when: float) -> Failure:
    """Runs the error's own code, in which collectives raise: the other ranks would never join them."""
    text, shown, exception, frames = headline(error), _stack(error), None, None
    # Whatever that code raises, the error is reported with what has been gathered so far.
    with contextlib.suppress(BaseException), torch_distributed.refusing_collectives() as refused:
        text = _message(error)
        shown = f"{shown}{_earlier_errors(error)}".strip("\n")
        if refused:
            shown += "\nA message is missing here, since making it needs a collective with the other ranks."
        if (kind := _kind(error, text)) == "send":
            text = str(error)
        elif kind != "aborted":
            frames = _frames_for_tblib(error)
            exception = _pickled(error)
    return Failure(text, shown, when, _kind(error, text), exception, frames)


def headline(error: BaseException) -> str:
    """From any thread. It runs no code of the user's, and leaves out tensors, whose text waits for their GPU."""
    cls = type(error)
    if inspect.ismethoddescriptor(cls.__str__) and all(type(each) in (str, int) for each in _field(error, "args")):
        module = "" if cls.__module__ in ("__main__", "builtins") else f"{cls.__module__}."
        with contextlib.suppress(ValueError):  # An int can be too long to print.
            line = str(error).partition("\n")[0][:_MOST_CHARACTERS].rstrip()
            return f"{module}{cls.__qualname__}{line and ': '}{line}"
    return cls.__name__


def frames_of(error: BaseException) -> Any:
    return _field(error, "__traceback__")


def _field(error: BaseException, name: str, owner: type = BaseException) -> Any:
    """As the interpreter has stored it, whatever the error's class overrides."""
    return vars(owner)[name].__get__(error)


def _kind(error: BaseException, text: str) -> str:
    # Lightning, for one, answers an interrupt with SystemExit.
    earlier = error
    for _ in range(100):
        if issubclass(type(earlier), Aborted):
            return "aborted"
        if (earlier := _field(earlier, "__context__")) is None:
            break
    if issubclass(type(error), RuntimeError) and _BROKEN_CONNECTION.search(text):
        return "peer"
    return "send" if issubclass(type(error), SendError) else "own"


def _message(error: BaseException) -> str:
    if issubclass(type(error), SyntaxError):
        return f"{type(error).__name__}: {_field(error, 'msg', SyntaxError)}"
    try:
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
    except Exception:  # It reads attributes of this error and of all earlier ones.
        text = f"{type(error).__name__}: {error}"
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[:_MOST_CHARACTERS]} [{len(text) - _MOST_CHARACTERS:,} more characters]"
    # A worker's error holds its traceback as text.
    return cell_sources.with_labels(text)


def _earlier_errors(error: BaseException, depth: int = 3) -> str:
    earlier, verb = _field(error, "__cause__"), "was caused by"
    if earlier is None and not _field(error, "__suppress_context__"):
        earlier, verb = _field(error, "__context__"), "came while handling"
    if earlier is None or not depth:
        return ""
    rest = f"{_stack(earlier)}{_earlier_errors(earlier, depth - 1)}".strip("\n")
    return f"\nThis {verb} {_message(earlier)}\n{rest}"


def _stack(error: BaseException) -> str:
    entries = traceback.walk_tb(_field(error, "__traceback__"))
    frames = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in entries]
    if issubclass(type(error), SyntaxError) and type(filename := _field(error, "filename", SyntaxError)) is str:
        frames.append((filename, _field(error, "lineno", SyntaxError) or 0, "<module>"))
    frames = [frame for frame in frames if not frame[0].startswith(_OURS) and _IPYTHON not in frame[0]]
    blocks: list[str] = []
    for is_users, run in itertools.groupby(frames, key=lambda frame: cell_sources.is_users(frame[0])):
        together = list(run)
        # Of a library's frames, only the one that raised says much.
        shown = together if is_users else together[-1:] if together[-1] is frames[-1] else []
        if len(shown) < len(together) and blocks:
            blocks.append(f"  ({counted(len(together) - len(shown), 'library frame')})")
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


def _pickled(error: BaseException) -> Payload:
    """Its class and its plain values too, so that the kernel can catch one by its class that it cannot load whole."""
    whole, args = b"", _field(error, "args")
    with contextlib.suppress(BaseException):
        whole = b"" if _holds_fsdp(error) else _dumps(error)
    plain = {name: value for name, value in attributes_of(error).items() if type(value) in _PLAIN}
    args = args if all(type(each) in _PLAIN for each in args) else (headline(error),)
    return cast(Payload, pickle.loads(_dumps((type(error), args, plain, whole))))


def _holds_fsdp(error: BaseException) -> bool:
    """Pickling this wrapper gathers its weights, and it does not recover from a gather that was refused."""
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return False
    parts = objects.walk((error, _field(error, "args")))
    return any(issubclass(type(part.obj), fsdp.FullyShardedDataParallel) for part in parts)


def _dumps(value: object) -> bytes:
    payload, _ = return_values.pack_result(return_values.serialize_result(value, "the exception"))
    # A copy, since the payload only points into the exception's tensors.
    return pickle.dumps(payload, protocol=5)


def _frames_for_tblib(error: BaseException) -> dict[str, object] | None:
    entry = _field(error, "__traceback__")
    while entry and not cell_sources.is_users(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return tblib.Traceback(entry).to_dict() if entry else None
