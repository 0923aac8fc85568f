"""The requests that the kernel makes of a rank, and the answers.

    kernel ── Request(serial, job) ──> rank ── output, Progress, then Done ──> kernel
    kernel ── Where ──> rank ── Position ──> kernel

`_controller/replacement.py` has the order of the jobs that replace a rank.

A rank's main thread does the jobs, one at a time and in order. A second thread reads the channel, so
all but requests is heard whatever the main thread is doing. Users' values are inside payloads, as
bytes: receiving a message never runs users' code.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from .stop_messages import Boundary, Phase

if TYPE_CHECKING:
    from .._data.cell_state import CellSeeds
    from .._introspect.cell_sources import CellSource
    from .._monitor.reports import Report
    from .._serialization.environment.kernel_state import Changes
    from .._serialization.object_ids import ObjectId
    from .._serialization.payload import Payload

# The keys under which a function and its arguments, and edits in place, are delivered. No variable can have them.
CALL, EDITS = "<call>", "<edits>"

# --- Jobs ---


@dataclass(frozen=True)
class Join:
    """Form the default process group, or if it `is_late` leave that to a Recover. Answer with lines for the user."""

    store_port: int
    backend: str
    is_late: bool = False


@dataclass(frozen=True)
class Follow:
    """Follow what changed in the kernel's environment, settings, seed and modules."""

    changes: Changes
    # For a rank that must not draw the numbers of the one that it replaces: what to derive its seeds from.
    stream: int | None = None


@dataclass(frozen=True)
class Compare:
    """Which parts of these objects has the rank changed? Only for some of them is that asked of their data too."""

    object_ids: tuple[ObjectId, ...]
    with_data: frozenset[ObjectId]
    # Look no further after the first change, or after so many in data.
    any_will_do: bool = False
    most_written: int | None = None


class Split(NamedTuple):
    """Give an object id to the container at that path in its owner."""

    owner: ObjectId
    path: tuple[tuple[str, Any], ...]
    object_id: ObjectId


@dataclass(frozen=True)
class Inspect:
    """Make the splits, and answer with an Inspection."""

    splits: tuple[Split, ...] = ()
    names: tuple[str, ...] = ()
    object_ids: tuple[ObjectId, ...] = ()
    compare: dict[str, Compare] = field(default_factory=dict)
    reach: tuple[str, ...] = ()


# For each changed part a mark: None if it is gone, bytes for a number or a string, LAZILY_MADE, or else a hash.
PartChanges = dict["ObjectId", dict[tuple[tuple[str, Any], ...], object]]
# A new attribute that looks like a cache or a handle.
LAZILY_MADE = "lazily made"


@dataclass(frozen=True)
class Inspection:
    # For those of `names` that the rank has: a summary of the value, and its ids or those of the model in it.
    summaries: dict[str, str] = field(default_factory=dict)
    bound: dict[str, frozenset[ObjectId]] = field(default_factory=dict)
    # Those of `object_ids` that it no longer has.
    missing: frozenset[ObjectId] = frozenset()
    changes: dict[str, PartChanges] = field(default_factory=dict)
    # The shared objects that the values under `reach` hold.
    reached: frozenset[ObjectId] = frozenset()


@dataclass(frozen=True)
class Deliver:
    """Bind the payload's values, make its edits, and unbind `drop`, until a Settle says whether that stands."""

    payload: Payload
    drop: tuple[str, ...]
    # All the keys that the request involves, sent now or not.
    needed: tuple[str, ...]
    # The objects that take the place of earlier ones, and their ids.
    aliases: dict[ObjectId, ObjectId]
    # The names that are pushed, each with whether its value is overwritten in place.
    pushed: dict[str, bool]
    # For ranks that make one call and end. No Settle follows, and nothing is compared with these values later.
    is_final: bool = False


@dataclass(frozen=True)
class Settle:
    """Keep the last delivery, or undo it because it did not reach every rank."""

    keep: bool


@dataclass(frozen=True)
class Execute:
    """Run a cell. For the names in `contested`, even assigning the same object must be reported."""

    code: str
    source: CellSource
    contested: frozenset[str]
    show_result: bool
    cell: CellSeeds | None = None
    # The compiler flags of the `from __future__` imports in the kernel's cells.
    futures: int = 0
    # The names that it can read or assign. None if no rank of this group is ever replaced.
    touched: frozenset[str] | None = None
    # Whether its code names a way of waiting for the user.
    may_pause: bool = False


@dataclass(frozen=True)
class Call:
    """Call what was delivered as CALL, and answer with a payload of its result."""

    shared_names: frozenset[str]
    cell: CellSeeds | None = None
    touched: frozenset[str] | None = None
    may_pause: bool = False
    # Jobs to do first, after which the rank says Loaded.
    preceding: tuple[Follow | Deliver, ...] = ()


@dataclass(frozen=True)
class Loaded:
    """Rank to kernel: all ranks have done a Call's preceding jobs, with these lines from this one."""

    serial: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class LoadWeights:
    """Load what was delivered as CALL into the model of that name. Answer whether there is one."""

    name: str


@dataclass(frozen=True)
class PostMortem:
    """Open the debugger on the frames that the request `failed` has left. The user begins with rank `first`."""

    failed: int
    first: int


@dataclass(frozen=True)
class Fetch:
    """Answer with Fetched. With `carry` off, only note the objects so that they can be referred to later."""

    names: tuple[str, ...]
    carry: bool
    # Functions under these names are the same in the kernel, and go back by name.
    shared_names: frozenset[str]
    # If the kernel's copies are to be shared objects: the start of their ids, and those of all that still are.
    version: str | None = None
    live_versions: frozenset[str] = frozenset()
    compare: dict[str, Compare] = field(default_factory=dict)


@dataclass(frozen=True)
class Fetched:
    """The values that the rank has of the names asked for, and the globals that their code reads."""

    payload: Payload | None
    absent: frozenset[str]
    reads: frozenset[str]
    # The two halves of its objects' ids.
    version: str
    numbers: tuple[int, ...]
    # The keys of `compare` with changes, and the earlier ids of objects that had some.
    changed: frozenset[str]
    twins: dict[ObjectId, frozenset[ObjectId]]


class Subgroup(NamedTuple):
    """What a new rank needs in order to take its place in a process group."""

    name: str
    ranks: tuple[int, ...]
    backend: str
    options: dict[str, Any]


@dataclass(frozen=True)
class SaveCheckpoints:
    """Save what the last request has trained, if all ranks ended it between the same two steps."""


@dataclass(frozen=True)
class Recover:
    """Rebuild the process groups and resync the replicas. Answer with lines for the user."""

    generation: int
    # The request that went wrong, and whether DistributedDataParallel said that it had skipped an all-reduce.
    failed: int
    unreduced: bool
    # The ranks that have no variables yet, and the subgroups that they are to join.
    newcomers: frozenset[int] = frozenset()
    subgroups: tuple[Subgroup, ...] = ()
    # Then the frames that are kept for the debugger give theirs up first.
    lacks_memory: bool = False


# --- Replacing ranks ---

# The keys under which the random streams and the settings that cells have made are carried over.
STREAMS, SETTINGS = "<random streams>", "<settings>"


class Role(Enum):
    """Why another rank's value may do for a new rank."""

    VALUE = auto()  # Only if they are known to have been equal.
    DEFINITION = auto()  # Unless they are known to have differed.
    REPLICA = auto()  # It is part of the training state, of which each rank has all.
    SHARD = auto()  # No single rank's will.


@dataclass(frozen=True)
class Holding:
    """One of a rank's variables."""

    role: Role
    # Empty if there is none. It is COUNT and the value for an integer, and starts with GROUP for a process group.
    digest: str = ""
    # Whether it is the kernel's value and the rank has changed it.
    is_changed: bool = False
    # The ranks that share a replica or a sharded value, unless all do.
    among: frozenset[int] | None = None
    can_be_pulled: bool = True
    # Of a loader that is in the middle of an epoch.
    position: dict[str, Any] | None = None
    # Of an object in a checkpoint: whether all ranks had the same there, and whether lost shards bring that back.
    was_saved_alike: bool = False
    is_restored: bool = False


COUNT, GROUP = "#", "@"


@dataclass(frozen=True)
class Survey:
    """Answer with Holdings. `compare` has the names that came from the kernel."""

    compare: dict[str, Compare]


@dataclass(frozen=True)
class Holdings:
    names: dict[str, Holding]
    subgroups: tuple[Subgroup, ...]
    # What is registered with nbddp.checkpoint.
    checkpoints: bytes = b""


@dataclass(frozen=True)
class Export:
    """Answer with Exported. Large buffers are left out if the kernel has them already, by digest, in `held`."""

    names: tuple[str, ...]
    held: frozenset[str]
    # The number of ranks that it is for.
    size: int
    # The sharded values that all ranks gather first. Otherwise such values are exported without their data.
    gathered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exported:
    # The pickle and its buffers, or their digests, and what must be done before it loads.
    parts: tuple[Any, ...]
    payload: Payload
    # The variables and the classes that it has.
    keys: frozenset[str]
    # Why the other names could not be exported, and those of them that have weights which no exported one has.
    refused: dict[str, str]
    with_weights: frozenset[str]
    lines: tuple[str, ...]
    # The attributes in it that look like the rank's own number, as in "Net.rank".
    numbered: tuple[str, ...]


@dataclass(frozen=True)
class Import:
    """Load the entries, which other ranks have exported, and bind the `names` of each."""

    payload: Payload
    names: tuple[frozenset[str], ...]


@dataclass(frozen=True)
class Park:
    """Move the data of all tensors from the GPU to the host, until the next job."""


@dataclass(frozen=True)
class Resume:
    """The new ranks have their variables. Take these loaders to their positions, and answer with lines for the user."""

    positions: dict[str, dict[str, Any]]
    cell: CellSeeds
    # Whether some ranks have no data in their shards.
    lost_shards: bool
    checkpoints: bytes


Job = (
    Join
    | Follow
    | Inspect
    | Deliver
    | Settle
    | Execute
    | Call
    | LoadWeights
    | PostMortem
    | Fetch
    | Recover
    | SaveCheckpoints
    | Survey
    | Export
    | Import
    | Park
    | Resume
)


@dataclass(frozen=True)
class Request:
    """Kernel to rank: do `job`. With `aside`, do it on a new thread, since the main one is stuck."""

    serial: int
    job: Job
    aside: bool = False


@dataclass(frozen=True)
class Where:
    """Kernel to rank: answer with a Position."""

    poll: int


@dataclass(frozen=True)
class Stop:
    """Kernel to rank: close the user's files and exit."""


# --- Answers ---


@dataclass(frozen=True)
class Failure:
    """An exception in a rank."""

    headline: str
    traceback: str
    when: float
    # "own", "send" for a SendError, "aborted" if we caused it, "peer" if a connection broke.
    kind: str
    exception: Payload | None
    frames: dict[str, Any] | None


@dataclass(frozen=True)
class Collectives:
    """A rank's use of one process group: how many collectives it has issued, and those not yet over."""

    # A range for the default group, or what the kernel gets from all ranks would grow with the square of their number.
    members: tuple[int, ...] | range
    issued: int
    pending: tuple[str, ...] = ()
    # Whether `pending` may lack some, which then show only as a lead over the other members.
    partial: bool = False
    # How many of the last `pending` its GPU has not come to.
    queued: int = 0
    # The elements in the first of `pending`, as in "4 Float", if all ranks must have the same.
    size: str = ""
    # The group's timeout in seconds, if a collective on the GPU has taken longer.
    exceeded: float | None = None


@dataclass(frozen=True)
class Position:
    """Where a rank is."""

    poll: int
    line: str = ""
    collectives: dict[str, Collectives] = field(default_factory=dict)
    # Whether the main thread is inside a call that waits for other ranks.
    waiting: bool = False
    # "send" or "recv", and the ranks of which any one could end that wait.
    exchange: tuple[str, tuple[int, ...]] | None = None
    # The same for the sends and receives that it has started and not seen the end of.
    offers: tuple[tuple[str, tuple[int, ...]], ...] = ()
    # Counts its sends and receives, so that one long wait can be told from many short ones.
    exchanges: int = 0
    # The exception that an `except` or `finally` block is running for.
    handling: str | None = None
    # Whether it is finishing something that an interrupt would ruin, such as a checkpoint.
    shielded: bool = False
    phase: Phase = Phase.RUNNING
    # Whether its GPU has work left.
    busy: bool = False
    # The lines of the user's own code that it is in, outermost first.
    stack: tuple[str, ...] = ()

    @property
    def progress(self) -> object:
        """Changes whenever it issues or finishes anything."""
        return self.collectives, self.exchange, self.exchanges


@dataclass(frozen=True)
class Failed:
    """Rank to kernel: the request has failed. Done follows once the GPU has finished what is queued."""

    serial: int
    failure: Failure


@dataclass(frozen=True)
class Damage:
    """What a fault did to a rank's GPU and to the values on it."""

    # Whether a fatal CUDA error has put it beyond use.
    device_lost: bool = False
    # The optimizer steps that an abort released onto garbage, and that were taken back.
    undone: int = 0
    # The models for which that failed, in words.
    spoiled: tuple[str, ...] = ()
    # Whether time or memory ran out before all that was at risk had been copied.
    unprotected: bool = False


@dataclass(frozen=True)
class Done:
    """Rank to kernel: the request is over."""

    serial: int
    value: Any = None
    failure: Failure | None = None
    # The names that were bound or deleted, and whether each value could hold notebook code.
    assigned: dict[str, bool] = field(default_factory=dict)
    collectives: dict[str, Collectives] = field(default_factory=dict)
    # The user's own modules that the rank has imported: path and modification time, by name.
    modules: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    exited: bool = False
    # The epoch that each nbddp.DataLoader has reached, if the request used it.
    epochs: dict[str, int] = field(default_factory=dict)
    # The step boundary at which the interrupt ended its loop, if it did.
    boundary: Boundary | None = None
    damage: Damage = Damage()
    # Whether it has trained objects of nbddp.checkpoint, and how to go on with the loaders that it left in mid-epoch.
    unsaved: bool = False
    how_to_resume: tuple[str, ...] = ()
    # Of the variables that the request can have changed. None for one that is gone.
    digests: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class StepDigests:
    """Rank to kernel: digests of variables after so many optimizer steps of a cell, which may not live to end."""

    steps: int
    digests: dict[str, str | None]


@dataclass(frozen=True)
class Progress:
    """Rank to kernel: its loops, its logged values, and what the doctor needs to know."""

    report: Report
    serial: int


@dataclass(frozen=True)
class Log:
    """Rank to kernel: a line of the debug log, or with `is_warning` one that the user is to see once."""

    text: str
    when: float
    is_warning: bool = False
