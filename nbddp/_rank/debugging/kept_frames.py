"""The frames of the last cell that failed or was stopped, kept for %debug until the next one."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from ... import distributed
from ..._introspect import cell_sources, notebook, objects

# Their variables would keep old process groups, reducers and a loader's workers alive.
_LEFT_OUT = ("nbddp.", "IPython.", "torch.distributed.", "torch.nn.parallel.", "torch.utils.data.dataloader")
_MOST_COPIED_BYTES = 2**28
_MOST_ITEMS, _MOST_DEPTH = 1000, 3


@dataclass(frozen=True)
class _CopiedFrame:
    """It holds none of a GPU's memory. `variables` is None at the top level of a cell."""

    code: CodeType
    line: int
    namespace: dict[str, Any]
    variables: dict[str, Any] | None


class _Weak(weakref.ref[Any]):
    """Not one of the user's."""


class KeptFrames:
    def __init__(self) -> None:
        self._serial = 0
        self._frames: list[tuple[FrameType, int, int]] = []
        self._copies: list[_CopiedFrame] = []

    def keep(self, serial: int, entry: TracebackType | None, was_stopped: bool) -> None:
        """A rank that `was_stopped` is shown at its own code, and not in the library that it waited in."""
        self.release()
        self._serial = serial
        while entry:
            frame = entry.tb_frame
            if not str(frame.f_globals.get("__name__")).startswith(_LEFT_OUT):
                self._frames.append((frame, entry.tb_lasti, entry.tb_lineno or 0))
            else:
                _clear(frame)
            entry = entry.tb_next
        while (
            was_stopped and len(self._frames) > 1 and not cell_sources.is_users(self._frames[-1][0].f_code.co_filename)
        ):
            _clear(self._frames.pop()[0])

    def release(self) -> None:
        frames, self._frames, self._copies = self._frames, [], []
        for frame, *_ in frames:
            _clear(frame)

    def move_to_host(self) -> None:
        """Copy their tensors, innermost first, and let go of all else, such as a forward pass's activations."""
        copier, copies = _Copier(), self._copies
        try:
            for frame, _, line in reversed(self._frames):
                own = None if frame.f_locals is frame.f_globals else copier.of(dict(frame.f_locals), _MOST_DEPTH + 1)
                copies.insert(0, _CopiedFrame(frame.f_code, line, frame.f_globals, own))
        finally:
            self.release()
            self._copies = copies

    def as_traceback(self, serial: int) -> tuple[TracebackType, str]:
        """For that request. Also returns what the user must know of it."""
        entry, frames, line = None, self._frames if serial == self._serial else [], ""
        if self._copies and serial == self._serial:
            frames = list(map(_revive, self._copies))
            line = "To free memory, these frames have copies of their tensors on the CPU, or their shapes only."
        elif not frames:
            code = compile("", f"<rank {distributed.rank()}>", "exec")
            frames = [_revive(_CopiedFrame(code, 1, notebook.namespace(), None))]
            line = "This rank had finished the cell, or has run another since. Its global variables are here."
        for frame, instruction, number in reversed(frames):
            entry = TracebackType(entry, frame, instruction, number)
        assert entry
        return entry, line


class _Copier:
    def __init__(self) -> None:
        self._room = _MOST_COPIED_BYTES

    def of(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if objects.is_atom(value):
            return value
        if kind is torch.Tensor:
            return self._of_tensor(value)
        if kind in (list, tuple, dict):
            if not depth or len(value) > _MOST_ITEMS:
                return ...
            if kind is dict:
                return {key: self.of(each, depth - 1) for key, each in value.items()}
            return kind(self.of(each, depth - 1) for each in value)
        with contextlib.suppress(TypeError):
            return _Weak(value)
        return value if kind.__module__ == "torch" else ...

    def _of_tensor(self, tensor: torch.Tensor) -> object:
        with contextlib.suppress(RuntimeError):  # A sparse one, or the GPU is lost.
            if tensor.nbytes <= self._room:
                self._room -= tensor.nbytes
                return tensor.detach().to("cpu", copy=True)
        with contextlib.suppress(RuntimeError):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return ...


def _revive(copy: _CopiedFrame) -> tuple[FrameType, int, int]:
    """A frame can be made only by running code in it."""
    stub = compile("__import__('sys')._getframe()", copy.code.co_filename, "eval")
    stub = stub.replace(co_name=copy.code.co_name, co_firstlineno=copy.line)
    frame = eval(stub, copy.namespace, copy.namespace if copy.variables is None else _strong(copy.variables))
    return frame, frame.f_lasti, copy.line


def _strong(value: Any) -> Any:
    """What has gone shows as `...`."""
    if type(value) is _Weak:
        return ... if (alive := value()) is None else alive
    if type(value) is dict:
        return {key: _strong(each) for key, each in value.items()}
    return type(value)(map(_strong, value)) if type(value) in (list, tuple) else value


def _clear(frame: FrameType) -> None:
    traceback.clear_frames(TracebackType(None, frame, 0, 0))
    # Before Python 3.13, a frame whose f_locals was read keeps a copy, until it is read again.
    frame.f_locals  # noqa: B018
