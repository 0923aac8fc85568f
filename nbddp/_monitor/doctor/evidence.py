"""What a process tells the doctor. None of it grows with the length of a run.

The records that are not frozen are filled in as the run goes on, and sent as copies.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# A loader's epochs up to this one, counted from 0, are all audited.
ALWAYS_AUDITED = 4


class LoopKey(NamedTuple):
    """Tells a process's loops apart. A loader that is made anew for each epoch keeps its key."""

    label: str
    size: int = 0
    batch_size: int = 0
    sampler: str = ""


class Column(NamedTuple):
    """A list, array or table with an item for each sample, and a 32-bit digest of every `step`th item."""

    name: str
    step: int
    digests: bytes


class Sketch(NamedTuple):
    """64-bit digests of the samples that one worker of a stream has yielded: all that are below `limit`."""

    digests: bytes
    limit: int


class DatasetProfile(NamedTuple):
    """A loader's dataset. Its root is what lies under any Subsets, and indices are given as the root's."""

    # The root's id(), which means something within one process only.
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
    # In a loader's first two epochs, if there are other ranks.
    columns: tuple[Column, ...] = ()
    asks_world_size: bool = False


class SamplerProfile(NamedTuple):
    words: str = ""
    # Who splits it: "DistributedSampler", "nbddp", "accelerate" or a class. Several mean that it is split twice.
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
    # Whether it was told to give each rank everything, with `shard=False`.
    unsplit: bool = False
    # Whether it leaves out the batches that were trained on before a checkpoint, as accelerate's does.
    resumes: bool = False


class IndexSets(NamedTuple):
    """Compressed bit sets over every `stride`th index: those in the subset (None for all), read, and read again."""

    stride: int
    subset: bytes | None
    once: bytes
    twice: bytes


class GeneratorUse(NamedTuple):
    """A random generator that was used for the first batch of a worker, or of the process itself (worker -1)."""

    worker: int
    name: str
    # Whether the dataset's code or attributes hold it, as opposed to a library's global one.
    held: bool
    # Digests of its state. It `continued` from the one to the other if it was not seeded in between.
    before: int | None
    after: int
    continued: bool


@dataclass(eq=False)
class Audit:
    """One epoch of a loader, so far. A later audit with the same `serial` replaces it."""

    key: LoopKey
    serial: int
    # How many epochs of this loader were complete before it.
    epoch: int
    complete: bool
    data: DatasetProfile
    sampler: SamplerProfile
    total: int | None
    batches: int = 0
    samples: int = 0
    # The first indices. For each of the first batches: its worker, and a digest of each of its parts.
    head: tuple[int, ...] = ()
    contents: tuple[tuple[int, tuple[int, ...]], ...] = ()
    # Of all that an iterable dataset yielded, whatever the order.
    checksum: int | None = None
    sketches: tuple[Sketch, ...] = ()
    indices: IndexSets | None = None
    padding: int = 0
    generator_uses: tuple[GeneratorUse, ...] = ()
    # The serial of the optimizer that stepped on its batches, if any.
    optimizer: int | None = None
    # For the first batches, up to the first step: whether the loop computed anything with gradients.
    with_gradients: tuple[bool, ...] = ()
    evaluating: bool = False
    # How many epochs of this loader were left early before it.
    left_before: int = 0
    # From the code of a loop that trains: digests of what it slices its batches by, and of its settings.
    slice_digest: int | None = None
    settings_digest: int | None = None
    # For one that does not: whether its code, or the library that runs it, sees to the padding.
    handles_padding: bool = False
    # Since the epoch before: whether the sampler was made anew, and whether hyperparameters were set by hand.
    is_new_sampler: bool = False
    is_retuned: bool = False


@dataclass
class LoaderTotals:
    """All epochs of one loader. One that ended at its first batch, as `next(iter(loader))` does, is not `begun`."""

    key: LoopKey
    begun: int = 0
    completed: int = 0
    batches: int = 0
    # Batches of the latest epoch.
    current: int = 0
    workers: int = 0
    own: bool = False
    # What keeps an nbddp.DataLoader from reading whole batches, and whether those are too cheap to need workers.
    obstacle: str | None = None
    is_light: bool = False
    # For batches, once the workers were running.
    waited: float = 0.0
    # How often workers were started, and the time that this took in all and at worst.
    starts: int = 0
    starting: float = 0.0
    slowest_start: float = 0.0
    # What changed while the workers held an older copy.
    stale: str | None = None
    persistent: bool = False
    # A file of the dataset's whose position its forked workers have moved.
    shared_file: str | None = None
    # The codes that were silenced during each of its epochs.
    ignored: frozenset[str] = frozenset()


@dataclass
class OptimizerProfile:
    serial: int
    name: str
    steps: int = 0
    # Its latest steps without a gradient, unless its part of the model is frozen or trains later.
    stale_steps: int = 0
    # The ranks with which DistributedDataParallel or FSDP keeps its parameters in step.
    replica_set: tuple[int, ...] | None = None
    # Whether it runs under Join, which allows for uneven batches.
    joins: bool = False
    # As opposed to inputs, which an attack or a search optimises.
    is_model: bool = True
    # Of the weights, once the run is over.
    digest: int | None = None
    # Of its class, its hyperparameters and the shapes of its weights.
    settings_digest: int | None = None


class ReplicaChecksums(NamedTuple):
    """A wrapped model as a run ends: checksums of a sample of each parameter and, after training, of all of it."""

    key: str
    name: str
    ranks: tuple[int, ...]
    parameters: tuple[str, ...]
    coarse: tuple[int, ...]
    fine: tuple[int, ...] | None = None


@dataclass
class Evidence:
    """`audits` has the new ones only. All else replaces what was said before."""

    seconds: float = 0.0
    totals: tuple[LoaderTotals, ...] = ()
    audits: tuple[Audit, ...] = ()
    optimizers: tuple[OptimizerProfile, ...] = ()
    # False if it is certain that no collective since the first step was large enough to carry weights or gradients.
    may_have_synced: bool = True
    replicas: tuple[ReplicaChecksums, ...] = ()
    # The rank's own GPU, and those that its models are on.
    own_gpu: int | None = None
    model_gpus: frozenset[int] = frozenset()
    # A line for each thing that could not be examined.
    failures: tuple[str, ...] = ()
    # The codes that are silenced now, and those that were at any time in the run.
    ignored: frozenset[str] = frozenset()
    ever_ignored: frozenset[str] = frozenset()
