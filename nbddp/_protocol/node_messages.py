"""What the kernel and the agents on other machines say to each other.

    agent ── its node_info(), then NodeResources ──> kernel ── a str, if it refuses the agent
    kernel ── NodeQuery ──> agent ── NodeAnswer ──> kernel
    kernel ── Start, Shutdown, Ping ──> agent ── RankStarted, RankEnded, NodeFailed, Pong ──> kernel
    shim ── its environment ──> agent ── RankSpec ──> shim ── Forked, Exited ──> agent, and again for each new rank

The node info and the refusal are plain data, since any two versions of nbddp must understand them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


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


class NodeTask(Enum):
    """What an agent can be asked to do. `Agent` names the function for each, and that has its arguments."""

    OPEN_STORE = auto()  # Open the port for torchrun's store at an address, and answer with its number.
    CONNECT = auto()
    IDENTIFY_FILE = auto()
    CHECK_FOLDER = auto()
    ADD_TO_BLOB = auto()
    DISCARD_BLOB = auto()
    UPDATE_MODULES = auto()
    MEASURE_MEMORY = auto()
    FIND_DESCENDANTS = auto()
    KILL = auto()
    RESPAWN = auto()


@dataclass(frozen=True)
class NodeQuery:
    serial: int
    task: NodeTask
    args: tuple[Any, ...] = field(repr=False)


@dataclass(frozen=True)
class NodeAnswer:
    serial: int
    value: Any = None
    error: str | None = None


@dataclass(frozen=True)
class NodeFailed:
    """Agent to kernel, last of all: why the node cannot go on."""

    reason: str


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
