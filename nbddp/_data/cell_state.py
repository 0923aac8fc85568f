"""What ranks must agree on, and get from the kernel with each cell, so that loaders need not communicate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import xxhash

_MOST_LOADERS = 256


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on all of these numbers and strings."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


@dataclass(frozen=True)
class CellSeeds:
    """Kernel to rank: the seed of loaders that have none, and the epoch that each loader goes on with."""

    number: int
    seed: int
    epochs: Mapping[str, int] = field(default_factory=dict)


class EpochRegistry:
    """The kernel's side. A loader goes on from the rank that got furthest in the last cell that used it."""

    def __init__(self) -> None:
        self._number = self._seeded_at = 0
        self._seeding: tuple[int, int] | None = None
        self._epochs: dict[str, tuple[int, int]] = {}

    def next_cell(self, seeding: tuple[int, int] | None) -> CellSeeds:
        self._number += 1
        if seeding != self._seeding:
            self._seeding, self._seeded_at = seeding, self._number
        seed = derive(seeding and seeding[0], self._number - self._seeded_at)
        return CellSeeds(self._number, seed, {token: epoch for token, (_, epoch) in self._epochs.items()})

    def hear(self, serial: int, epochs: Mapping[str, int]) -> None:
        for token, epoch in epochs.items():
            self._epochs[token] = max(self._epochs.pop(token, (0, 0)), (serial, epoch))
        for token in list(self._epochs)[:-_MOST_LOADERS]:
            del self._epochs[token]


# --- In a rank ---

current: CellSeeds | None = None
_reached: dict[str, int] = {}


def enter(cell: CellSeeds | None) -> None:
    global current
    current = cell


def report(token: str, epoch: int) -> None:
    if current:
        _reached[token] = epoch


def take_reports() -> dict[str, int]:
    """The epochs that loaders have reached since the last call, by their tokens."""
    return {token: _reached.pop(token) for token in list(_reached)}
