"""What a process tells the doctor. None of it grows with the length of a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Key(NamedTuple):
    """Tells a process's loops apart. A loader that is made anew for each epoch keeps its key."""

    label: str
    size: int = 0
    batch_size: int = 0
    sampler: str = ""


@dataclass(frozen=True)
class Data:
    """A loader's dataset. Its root is what lies under any Subsets, and indices are given as the root's."""

    # id(), which means something within one process only.
    identity: int = 0
    iterable: bool = False
    root_size: int = 0
    # Equal on ranks whose roots look alike.
    digest: int | None = None
    # The same for the larger arrays that its arrays are slices of, if they are.
    whole: int | None = None
    # Whether its code asks which rank, or which worker, it runs in.
    asks_rank: bool = False
    asks_worker: bool = False
    generators: tuple[str, ...] = ()


@dataclass(frozen=True)
class Order:
    """A loader's sampler."""

    words: str = ""
    # Who splits it: "DistributedSampler", "nbddp", "accelerate" or "other". Several mean that it is split twice.
    splitters: tuple[str, ...] = ()
    # This rank's part, and of how many.
    part: int = 0
    parts: int = 1
    shuffles: bool = False
    # Whether the parts together hold each sample once. False if it draws at will, and None if that is not known.
    covers: bool | None = None
    # How many samples drop_last may cost this rank.
    slack: int = 0
    epoch: int | None = None
    # Whether the loader is nbddp's.
    own: bool = False


@dataclass(frozen=True)
class Marks:
    """Compressed bit sets over every `stride`th index of the root. No `pool` means all of it."""

    stride: int
    pool: bytes | None
    once: bytes
    twice: bytes


@dataclass(frozen=True)
class Draw:
    """A generator that was used for the first batch of a worker, or of the process itself (worker -1)."""

    worker: int
    name: str
    # Whether the dataset's code or attributes hold it, as opposed to a library's global one.
    held: bool
    # Digests of its state. It `went_on` from the one to the other if it was not seeded in between.
    before: int | None
    after: int
    went_on: bool


@dataclass(frozen=True, eq=False)
class Audit:
    """One pass over a loader, so far. A later audit with the same `serial` replaces it."""

    key: Key
    serial: int
    # How many passes over this loader were complete before it.
    lap: int
    complete: bool
    data: Data
    order: Order
    total: int | None
    batches: int
    samples: int
    # The first indices. For each of the first batches: its worker, and a digest of each of its parts.
    head: tuple[int, ...] = ()
    contents: tuple[tuple[int, tuple[int, ...]], ...] = ()
    # Of all that an iterable dataset yielded, whatever the order.
    checksum: int | None = None
    marks: Marks | None = None
    padding: int = 0
    draws: tuple[Draw, ...] = ()
    # The serial of what it trained, if anything.
    trainee: int | None = None
    # For the first batches, up to the first step: whether the loop computed anything with gradients.
    with_gradients: tuple[bool, ...] = ()
    evaluating: bool = False


@dataclass(frozen=True)
class Totals:
    """All passes over one loader. Those that ended at their first batch were only a look, and are not `begun`."""

    key: Key
    begun: int = 0
    laps: int = 0
    batches: int = 0
    # Batches of the pass that is under way, or was left.
    current: int = 0
    workers: int = 0
    own: bool = False
    # For batches, once the workers were running.
    waited: float = 0.0
    # How often workers were started, and the time that this took in all and at worst.
    starts: int = 0
    starting: float = 0.0
    slowest_start: float = 0.0
    # What changed while the workers held an older copy.
    stale: str | None = None
    persistent: bool = False


@dataclass(frozen=True)
class TrackedOptimizer:
    """An optimizer and its parameters."""

    serial: int
    name: str
    steps: int
    # Its latest steps without a gradient, if there is no innocent reason for them.
    starved: int = 0
    # The ranks with which DistributedDataParallel or FSDP keeps them in step.
    team: tuple[int, ...] | None = None
    # Whether it runs under Join, which allows for uneven batches.
    joins: bool = False
    # As opposed to inputs, which an attack or a search optimises.
    is_model: bool = True
    # Of the weights, once the run is over.
    digest: int | None = None


@dataclass(frozen=True)
class Replica:
    """A wrapped model as a run ends: checksums of a sample of each parameter and, after training, of all of it."""

    key: str
    name: str
    team: tuple[int, ...]
    parameters: tuple[str, ...]
    coarse: tuple[int, ...]
    fine: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Evidence:
    """`audits` has the new ones only. All else replaces what was said before."""

    seconds: float = 0.0
    totals: tuple[Totals, ...] = ()
    audits: tuple[Audit, ...] = ()
    trainees: tuple[TrackedOptimizer, ...] = ()
    # False if it is certain that no collective since the first step was large enough to carry weights or gradients.
    may_have_synced: bool = True
    replicas: tuple[Replica, ...] = ()
    # The rank's own GPU, and those that its models are on.
    own_gpu: int | None = None
    model_gpus: frozenset[int] = frozenset()
    # What could not be observed, and why.
    blind: tuple[str, ...] = ()
