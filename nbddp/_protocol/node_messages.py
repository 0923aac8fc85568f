"""What the kernel and the agents on other machines say to each other.

    agent ── its node_info(), then NodeResources ──> kernel ── a str, if it refuses the agent
    kernel ── NodeQuery(serial, question) ──> agent ── NodeAnswer ──> kernel
    kernel ── Start, Kill, Discard, Shutdown, Ping ──> agent ── RankStarted, RankEnded, NodeFailed, Pong ──> kernel
    shim ── ShimEnvironment ──> agent ── RankSpec ──> shim ── Forked, Exited ──> agent

The node info and the refusal are plain data, since any two versions of nbddp must understand them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._serialization.environment.module_mirror import Source

# --- Joining ---


@dataclass(frozen=True)
class Hardware:
    """What only a process with torch can tell."""

    torch: str
    gpus: int
    has_nccl: bool
    # The variable that selects its GPUs, which depends on torch's build, and that one's value.
    variable: str = "CUDA_VISIBLE_DEVICES"
    visible: str | None = None


@dataclass(frozen=True)
class NodeResources:
    """Agent to kernel: what the machine has."""

    hardware: Hardware
    cpus: int
    # Those at which the other nodes may reach it, the likeliest first.
    addresses: tuple[str, ...]
    folder: str
    path: tuple[str, ...]
    # The folder for its copies of the user's modules.
    mirror: str


@dataclass(frozen=True)
class Start:
    """Kernel to agent, and agent to torchrun's process: start the ranks."""

    node_rank: int
    nodes: int
    # Where the first node has torchrun's store.
    master: tuple[str, int]
    run_id: str
    # Variables that the node's own overrule, and those that overrule the node's own.
    defaults: dict[str, str] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    # For each rank of the node, those that overrule torchrun's too.
    own: tuple[dict[str, str], ...]


@dataclass(frozen=True)
class ShimEnvironment:
    """Shim to agent: the environment that torchrun gave it."""

    environment: dict[str, str] = field(repr=False)


# --- Questions ---


@dataclass(frozen=True)
class Listen:
    """Open the port for torchrun's store at this address, and answer with its number."""

    address: str


@dataclass(frozen=True)
class Connect:
    """Connect there, and answer with the name of the interface that leads to it."""

    address: tuple[str, int]


@dataclass(frozen=True)
class IdentifyFile:
    """Answer with the identity of this file, or None if the node has no such file."""

    path: str


@dataclass(frozen=True)
class CheckFolder:
    """Answer whether a process can work in this folder."""

    folder: str


@dataclass(frozen=True)
class FileChunk:
    """The next bytes of the kernel's file at `path`. The answer to the last is the path of the node's copy."""

    path: str
    size: int
    digest: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Mirror:
    """Make these the node's copies of the user's modules. None removes one. `path` is where ranks look next."""

    modules: dict[str, Source | None]
    # Of the files that the node has not had as they are now, by their path in the kernel.
    contents: dict[str, bytes] = field(repr=False)
    path: tuple[str, ...]


@dataclass(frozen=True)
class MeasureMemory:
    """Answer with the memory of each living rank, in bytes."""


@dataclass(frozen=True)
class FindDescendants:
    """The ranks are about to exit. Find what they have started, while that can still be done."""


Question = Listen | Connect | IdentifyFile | CheckFolder | FileChunk | Mirror | MeasureMemory | FindDescendants


@dataclass(frozen=True)
class NodeQuery:
    serial: int
    question: Question


@dataclass(frozen=True)
class NodeAnswer:
    serial: int
    value: Any = None
    error: str | None = None


# --- While the ranks run ---


@dataclass(frozen=True)
class NodeFailed:
    """Agent to kernel, last of all: why the node cannot go on."""

    reason: str


@dataclass(frozen=True)
class Kill:
    rank: int


@dataclass(frozen=True)
class Discard:
    """Kernel to agent: delete the copy of the kernel's file at `path`, whole or not."""

    path: str


@dataclass(frozen=True)
class Shutdown:
    """Kernel to agent: end what is left, and exit."""


@dataclass(frozen=True)
class Ping:
    """Kernel to agent: answer at once."""


@dataclass(frozen=True)
class Pong:
    """The node's clock, and for how many seconds it has failed to reach the first node."""

    time: float
    cut_off: float = 0.0
