"""The states of a group, of a rank and of a request as the kernel knows them, and which may follow which. Pure."""

from __future__ import annotations

from enum import Enum, auto
from typing import TypeVar


class GroupState(Enum):
    STARTING = auto()
    READY = auto()
    FAULTED = auto()  # Before it runs code, its process groups must be formed again, and lost ranks replaced.
    RECOVERING = auto()
    CLOSED = auto()


class RankState(Enum):
    STARTING = auto()
    IDLE = auto()
    RUNNING = auto()
    PAUSED = auto()  # At a step boundary of a background run, where it takes nested requests.
    STUCK = auto()  # In a request that the kernel has given up on. It may yet answer.
    DEAD = auto()


class RequestState(Enum):
    RUNNING = auto()
    PAUSED = auto()  # A background run, while requests are nested in it.
    PAUSING = auto()  # After an interrupt, the ranks run on to one step boundary.
    STOPPING = auto()
    FINISHED = auto()


TRANSITIONS: dict[Enum, set[Enum]] = {
    GroupState.STARTING: {GroupState.READY, GroupState.CLOSED},
    GroupState.READY: {GroupState.FAULTED, GroupState.CLOSED},
    GroupState.FAULTED: {GroupState.RECOVERING, GroupState.CLOSED},
    GroupState.RECOVERING: {GroupState.READY, GroupState.FAULTED, GroupState.CLOSED},
    GroupState.CLOSED: set(),
    RankState.STARTING: {RankState.IDLE, RankState.DEAD},
    RankState.IDLE: {RankState.RUNNING, RankState.DEAD},
    RankState.RUNNING: {RankState.IDLE, RankState.PAUSED, RankState.STUCK, RankState.DEAD},
    RankState.PAUSED: {RankState.RUNNING, RankState.IDLE, RankState.DEAD},
    RankState.STUCK: {RankState.IDLE, RankState.PAUSED, RankState.DEAD},
    RankState.DEAD: set(),
    RequestState.RUNNING: {RequestState.PAUSED, RequestState.PAUSING, RequestState.STOPPING, RequestState.FINISHED},
    RequestState.PAUSED: {RequestState.RUNNING, RequestState.FINISHED},
    RequestState.PAUSING: {RequestState.STOPPING, RequestState.FINISHED},
    RequestState.STOPPING: {RequestState.FINISHED},
    RequestState.FINISHED: set(),
}

_State = TypeVar("_State", bound=Enum)


def checked(old: _State, new: _State) -> _State:
    """`new`, which must be allowed to follow `old`."""
    assert new in TRANSITIONS[old], f"{old} cannot become {new}"
    return new
