"""What a loader and its workers say to each other.

    worker ── Listening ──> pool ── Update (the first starts it) ──> worker ── Updated ──> pool
    pool ── RunJob, CancelJob ──> worker ── one JobDone for each RunJob ──> pool

A worker has at most one ordinary job and one urgent one, which it does between two samples of the other. So `urgent`
says which job is meant. It ends when the pipe closes. Users' values are bytes in here, so receiving cannot fail.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._process.temp_folders import TempFolders
from ..._serialization.environment.kernel_state import Changes
from ..._serialization.payload import Payload
from .batch_transfer import PackedBatch


@dataclass(frozen=True)
class WorkerSpec:
    """Given to a worker as it starts."""

    number: int
    workers: int
    seed: int
    reseed: bool
    scratch: TempFolders

    def crash_file(self) -> Path:
        return self.scratch.disk / f"worker{self.number}.crash"


@dataclass(frozen=True)
class Listening:
    """The worker has finished its imports, and reads its pipe."""


@dataclass(frozen=True)
class Update:
    """Follow these changes. The payload holds patches, or at first the dataset, unless that was inherited."""

    payload: Payload | None
    settings: Changes | None = None


@dataclass(frozen=True)
class WorkerFailure:
    """An exception in a worker."""

    exception: PackedBatch | None
    headline: str
    traceback: str
    doing: str


@dataclass(frozen=True)
class Updated:
    """The answer to the oldest Update that had none. After a `failure`, this worker does nothing more."""

    failure: WorkerFailure | None = None


@dataclass(frozen=True)
class RunJob:
    """Do a job of reading.py's."""

    job: bytes | Payload
    urgent: bool


@dataclass(frozen=True)
class CancelJob:
    urgent: bool


@dataclass(frozen=True)
class JobDone:
    """No `outcome` means that the job was dropped, for a CancelJob or an Update."""

    urgent: bool
    outcome: PackedBatch | WorkerFailure | None


def send(pipe: Any, message: object) -> None:
    pipe.send_bytes(pickle.dumps(message, 5))


def receive(pipe: Any) -> Any:
    return pickle.loads(pipe.recv_bytes())
