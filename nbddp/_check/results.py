"""What the runner tells the supervisor. Each message is a marked line among the rest of its output."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

_MARK = "nbddp-check-message:"


@dataclass(frozen=True)
class Facts:
    """What the choice of a fix depends on. Sent ahead of the first result."""

    # The CUDA version that torch was built for, if any.
    cuda: str = ""
    # NVIDIA's driver version, or why nvidia-smi cannot give it.
    driver: str = ""
    driver_error: str = ""
    backend: str = ""
    wants_gpus: bool = False


@dataclass(frozen=True)
class Result:
    passed: bool
    text: str


@dataclass(frozen=True)
class BadOptions:
    text: str


Message = Facts | Result | BadOptions
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in (Facts, Result, BadOptions)}


def encode(message: Message) -> str:
    return _MARK + json.dumps([type(message).__name__, asdict(message)])


def decode(line: str) -> Message | str:
    """The line's message, or else the line."""
    _, mark, rest = line.partition(_MARK)
    if not mark:
        return line
    # Another thread's output can follow on the same line.
    (kind, fields), _ = json.JSONDecoder().raw_decode(rest)
    return _KINDS[kind](**fields)
