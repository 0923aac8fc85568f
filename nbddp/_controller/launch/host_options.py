"""The options for several machines, and what follows from the nodes' answers. Pure."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ..._wording import listing
from ...errors import NbddpError, OptionError
from .placement import Devices, Placement, check_rank_count, parse_devices, place

if TYPE_CHECKING:
    from ..._protocol.node_messages import NodeResources

DEFAULT_LAUNCHER = "ssh {host}"
HOST = "{host}"
# Nothing that ssh could take for an option, or that a shell further on could take for anything.
_HOST_NAME = re.compile(r"\w[\w.@:%+/-]*", re.ASCII)
_ADDRESS = re.compile(r"(?:\[(?P<six>[\w:.%]+)\]|(?P<four>[\w.-]*))(?::(?P<port>\d+))?|(?P<bare>[\w:.%]+)", re.ASCII)

HostNames = str | Iterable[str] | None


@dataclass(frozen=True)
class HostOptions:
    """A group's options. Without `hosts`, the user joins the nodes by hand."""

    count: int
    hosts: tuple[str, ...]
    launcher: tuple[str, ...]
    # No address stands for every interface, and port 0 for any.
    listen: tuple[str, int]
    nprocs: int | None
    devices: Devices
    backend: str | None

    def prefix(self, host: str) -> list[str]:
        """What a command must start with in order to run on that host."""
        return [word.replace(HOST, host) for word in self.launcher]


def choose_hosts(
    nprocs: int | None,
    devices: Devices,
    backend: str | None,
    hosts: HostNames = None,
    launcher: str | None = None,
    nnodes: int | None = None,
    listen: str | None = None,
) -> HostOptions | None:
    """None for ranks on this machine. Refuses what no machine could do, and the rest has to wait for the nodes."""
    if hosts is not None and nnodes is not None:
        raise OptionError("Give either the hosts to start ranks on, or the number of nodes that you join by hand.")
    if launcher is not None and hosts is None:
        raise OptionError("A launcher needs hosts to run on, as in `--hosts gpu1,gpu2`.")
    if hosts is None and nnodes is None:
        if listen is not None:
            raise OptionError("Only a group with `--hosts` or `--nnodes` listens for other machines.")
        return None
    if nnodes is not None and (type(nnodes) is not int or nnodes < 1):
        raise OptionError(f"The number of nodes must be 1 or more, but is {nnodes!r}.")
    names, prefix = ((), ()) if nnodes else (parse_hosts(hosts), parse_launcher(launcher))
    address, gpus = parse_listen(listen), parse_devices(devices)
    check_rank_count(nprocs)
    devices = None if gpus is None else gpus or "cpu"
    place(nprocs, devices, backend, gpu_count=max((*(gpus or ()), nprocs or 1)) + 1, visible=None)
    return HostOptions(nnodes or len(names), names, prefix, address, nprocs, devices, backend)


def parse_hosts(hosts: HostNames) -> tuple[str, ...]:
    items = hosts.split(",") if isinstance(hosts, str) else list(hosts) if isinstance(hosts, Iterable) else []
    if not items or not all(isinstance(item, str) for item in items):
        raise OptionError(f"Hosts must be names such as `gpu1,gpu2`, but are {hosts!r}.")
    for name in (names := tuple(item.strip() for item in items)):
        if not _HOST_NAME.fullmatch(name):
            hint = " `scontrol show hostnames` spells out a list of Slurm's." if "[" in name else ""
            raise OptionError(f"{name!r} is not the name of a host.{hint}")
    return names


def parse_launcher(launcher: str | None) -> tuple[str, ...]:
    try:
        words = shlex.split(DEFAULT_LAUNCHER if launcher is None else launcher if isinstance(launcher, str) else "")
    except ValueError as error:
        raise OptionError(f"The launcher {launcher!r} is not a command: {str(error).lower()}.") from None
    if not any(HOST in word for word in words):
        raise OptionError(f"The launcher must be a command with {HOST} in it, such as 'ssh {HOST}', not {launcher!r}.")
    return tuple(words)


def parse_listen(listen: str | None) -> tuple[str, int]:
    if listen is None:
        return "", 0
    found = _ADDRESS.fullmatch(listen) if isinstance(listen, str) and listen else None
    if not found or int(found["port"] or 0) > 65535 or (found["four"] or "").isdigit():
        raise OptionError(f"To listen, give an address of this machine, `ADDRESS:PORT` or `:PORT`, not {listen!r}.")
    address = found["six"] or found["four"] or found["bare"] or ""
    if address == "::":
        raise OptionError("To listen with IPv6, give one address of this machine, for the nodes to dial.")
    return "" if address == "0.0.0.0" else address, int(found["port"] or 0)


def distinct(names: Iterable[str]) -> list[str]:
    """As in "gpu1", "gpu1#2"."""
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for name in names:
        seen[name] += 1
        named.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return named


def version_mismatch(host: str, theirs: Mapping[str, object], ours: Mapping[str, object]) -> str | None:
    """Why a node with this node info cannot work with the kernel, if it cannot."""
    for what in ("Python", "nbddp", "source", "torch"):
        if what not in theirs or what not in ours:
            continue
        # A kernel without a GPU may well have torch's +cpu build.
        if str(theirs[what]).partition("+")[0] != str(ours[what]).partition("+")[0]:
            label = {"Python": "", "source": f"nbddp {ours['nbddp']} from source "}.get(what, f"{what} ")
            return (
                f"{host} has {label}{theirs[what]}, but the kernel has {label}{ours[what]}.\n"
                f"Install the same on both. The node's Python is {theirs.get('executable')}."
            )
    return None


def place_on_nodes(
    options: HostOptions, nodes: Mapping[str, NodeResources], hostnames: Sequence[str]
) -> list[Placement]:
    """The placement of each node's ranks, given what each has and calls itself."""
    placements = []
    for host, resources in nodes.items():
        has = resources.hardware
        here = partial(place, gpu_count=has.gpus, visible=has.visible, has_nccl=has.has_nccl, variable=has.variable)
        placements.append(here(options.nprocs, options.devices, options.backend, who=host))
    if len({(each.size, each.gpus) for each in placements}) > 1:
        have = listing(f"{host} has {resources.hardware.gpus}" for host, resources in nodes.items())
        raise NbddpError(f"The nodes differ in their number of GPUs: {have}. Choose with `-n` or `--devices`.")
    # NCCL cannot have two ranks on one GPU, as when a host is named twice.
    used = [(name, gpu) for name, each in zip(hostnames, placements, strict=True) for gpu in each.visible.split(",")]
    shared = len(set(used)) < len(used) and options.backend is None
    if shared or len({each.backend for each in placements}) > 1:
        return [replace(each, backend="gloo") for each in placements]
    return placements
