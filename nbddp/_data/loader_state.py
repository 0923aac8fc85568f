"""A loader's position, and the plain data that `state_dict` makes of it.

Users store that data, so every later release must read it. docs/loader.md describes it.
"""

from __future__ import annotations

import copy
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._wording import counted
from . import random_streams
from .epoch_plans import Stretch

VERSION = 1
_BEGIN_AGAIN = 'To begin that epoch again, run `loader.load_state_dict({**loader.state_dict(), "read": []})`.'


class StreamSnapshot(NamedTuple):
    """An iterable dataset's own state, after so many of the epoch's steps."""

    steps: int
    # The pickled states of the dataset, of its iterator, and of the random generators.
    states: bytes


class CopyPosition(NamedTuple):
    """How many batches have come from one stream."""

    batches: int = 0
    snapshot: StreamSnapshot | None = None


@dataclass(frozen=True)
class LoaderState:
    epoch: int
    seed: int
    is_seeded: bool
    is_stream: bool = False
    # The length of a map-style dataset.
    samples: int | None = None
    # The states of the sampler's own generators before the epoch's order was drawn, where the seed does not set them.
    generators: Sequence[Any] = ()
    # Empty at the start of an epoch, and then nothing below matters.
    read: tuple[Stretch, ...] = ()
    shift: int = 0
    fetches: int = 0
    # Whose `ahead` and `copies` these are. None if all ranks have the same.
    rank: int | None = None
    # The batches of the last stretch that have come before an earlier one.
    ahead: tuple[int, ...] = ()
    # One for each stream, and the one whose turn it is.
    copies: tuple[CopyPosition, ...] = ()
    turn: int = 0

    @property
    def batches(self) -> int:
        return sum(each.batches for each in self.read)

    def at_start(self) -> LoaderState:
        return LoaderState(self.epoch, self.seed, self.is_seeded, self.is_stream, self.samples, self.generators)

    def continued(self, layout: Stretch) -> tuple[Stretch, ...]:
        """`read`, of which the last stretch is dealt as `layout` is."""
        return self.read if self.read and self.read[-1]._replace(batches=0) == layout else (*self.read, layout)

    def cannot_resume(self, why: str) -> ValueError:
        where = f"after {counted(self.batches, 'batch', 'batches')} of epoch {self.epoch}"
        return ValueError(f"The loader cannot go on {where}: {why} {_BEGIN_AGAIN}")


class EpochProgress:
    """How far one epoch has come. It outlasts its iterator, and holds no batch."""

    def __init__(self, iterator: object, epoch: int, describe: Callable[[Any], LoaderState | None], mark: Any) -> None:
        self.iterator, self.epoch, self._describe = weakref.ref(iterator), epoch, describe
        # The iterator replaces this with each batch. `describe` makes a state of it, or None after the last batch.
        self.mark = mark
        self.requests = 0
        self.is_over = False

    def state(self) -> LoaderState | None:
        return None if self.is_over else self._describe(self.mark)


class LatestProgress:
    """Which of a loader's epochs its position is in."""

    def __init__(self) -> None:
        self._latest: EpochProgress | None = None
        self._outer: EpochProgress | None = None

    def note_request(self, progress: EpochProgress) -> None:
        progress.requests += 1
        if progress is not self._latest:
            self._latest, self._outer = progress, self.get()

    def get(self) -> EpochProgress | None:
        latest, outer = self._latest, self._outer
        was_peek = latest and latest.requests == 1 and not latest.iterator()
        return outer if was_peek and outer and outer.iterator() and not outer.is_over else latest


def with_more(read: tuple[Stretch, ...], batches: int) -> tuple[Stretch, ...]:
    *earlier, last = read
    return tuple(each for each in (*earlier, last._replace(batches=last.batches + batches)) if each.batches)


def as_dict(state: LoaderState) -> dict[str, Any]:
    state = state if state.read else state.at_start()
    return {
        "version": VERSION,
        "epoch": state.epoch,
        "seed": state.seed,
        "seeded": state.is_seeded,
        "iterable": state.is_stream,
        "samples": state.samples,
        "generators": copy.deepcopy(list(map(random_streams.as_plain, state.generators))),
        "read": [each._asdict() for each in state.read],
        "shift": state.shift,
        "fetches": state.fetches,
        "rank": state.rank,
        "ahead": list(state.ahead),
        "copies": [{"batches": each.batches, "snapshot": _snapshot_as_dict(each.snapshot)} for each in state.copies],
        "turn": state.turn,
    }


def from_dict(given: Any) -> LoaderState:
    what = "load_state_dict() takes what an nbddp.DataLoader's state_dict() has returned"
    if not isinstance(given, Mapping):
        raise TypeError(f"{what}, not a {type(given).__name__}.")
    if type(version := given.get("version")) is int and version > VERSION:
        raise ValueError(
            f"This loader state has version {version}, and this nbddp reads up to version {VERSION}. Upgrade nbddp."
        )
    try:
        _number(given["version"], 1)
        state = LoaderState(
            epoch=_number(given["epoch"]),
            seed=_number(given["seed"], None),
            is_seeded=bool(given["seeded"]),
            is_stream=bool(given["iterable"]),
            samples=_optional(given["samples"]),
            generators=copy.deepcopy(list(given["generators"])),
            read=tuple(map(_stretch, given["read"])),
            shift=_number(given["shift"]),
            fetches=_number(given["fetches"]),
            rank=_optional(given["rank"]),
            ahead=tuple(map(_number, given["ahead"])),
            copies=tuple(
                CopyPosition(_number(each["batches"]), _snapshot(each["snapshot"])) for each in given["copies"]
            ),
            turn=_number(given["turn"]),
        )
    except KeyError as error:
        raise ValueError(f"{what}, but this has no {error}.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what}, but this is damaged: {error}.") from None
    return state if state.read else state.at_start()


def _stretch(given: Mapping[str, Any]) -> Stretch:
    size = None if given["batch_size"] is None else _number(given["batch_size"], 1)
    options = bool(given["drop_last"]), bool(given["pad"])
    return Stretch(_number(given["world_size"], 1), size, *options, _number(given["batches"]))


def _snapshot_as_dict(snapshot: StreamSnapshot | None) -> dict[str, Any] | None:
    if snapshot is None:
        return None
    dataset, iterator, generators = pickle.loads(snapshot.states)
    plain = list(map(random_streams.as_plain, generators))
    return {"steps": snapshot.steps, "dataset": dataset, "iterator": iterator, "generators": plain}


def _snapshot(given: Mapping[str, Any] | None) -> StreamSnapshot | None:
    if given is None:
        return None
    return StreamSnapshot(
        _number(given["steps"]), pickle.dumps((given["dataset"], given["iterator"], given["generators"]))
    )


def _optional(value: Any) -> int | None:
    return None if value is None else _number(value)


def _number(value: Any, least: int | None = 0) -> int:
    if type(value) is not int or (least is not None and value < least):
        raise ValueError(f"{value!r:.40} is in the place of a count")
    return value
