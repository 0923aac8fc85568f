"""What a loader and its workers say to each other.

    worker ── Hello ──> pool ── Update (the first starts it) ──> worker ── Applied or Refused ──> pool
    pool ── Order, Cancel, Forget ──> worker ── one Answer for each Order ──> pool

A worker has at most one ordinary order and one urgent one, which it does between two samples of the other.
It ends when the pipe closes. Users' values are bytes inside these messages, so receiving one cannot fail.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._process.temp_folders import TempFolders
from ..._serialization.environment.kernel_state import Changes
from ..._serialization.payload import Payload
from .batch_transfer import Sealed


@dataclass(frozen=True)
class Identity:
    """Given to a worker as it starts."""

    number: int
    workers: int
    seed: int
    reseed: bool
    scratch: TempFolders

    def crash_file(self) -> Path:
        return self.scratch.disk / f"worker{self.number}.crash"


@dataclass(frozen=True)
class Hello:
    """The worker has finished its imports, and reads its pipe."""


@dataclass(frozen=True)
class Update:
    """Follow these changes. The parcel holds patches, or at first the dataset, unless that was inherited."""

    payload: Payload | None
    ambient: Changes | None = None


@dataclass(frozen=True)
class Failure:
    """An exception in a worker."""

    exception: Sealed | None
    headline: str
    traceback: str
    doing: str


@dataclass(frozen=True)
class Applied:
    """The oldest Update that had no answer is done."""


@dataclass(frozen=True)
class Refused:
    """It failed, and this worker does nothing more."""

    failure: Failure


@dataclass(frozen=True)
class Order:
    """Do a job of reading.py's."""

    serial: int
    job: bytes | Payload
    urgent: bool


@dataclass(frozen=True)
class Cancel:
    serial: int


@dataclass(frozen=True)
class Forget:
    """That pass over an iterable dataset is over."""

    cursor: int


@dataclass(frozen=True)
class Answer:
    """No `outcome` means that the job was dropped, for a Cancel or an Update."""

    serial: int
    outcome: Sealed | Failure | None


def send(pipe: Any, message: object) -> None:
    pipe.send_bytes(pickle.dumps(message, 5))


def receive(pipe: Any) -> Any:
    return pickle.loads(pipe.recv_bytes())
