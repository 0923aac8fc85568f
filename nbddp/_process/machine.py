"""What this machine has: processors, memory in use, and addresses."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from pathlib import Path

import psutil

# Bridges to containers and virtual machines, whose addresses are the same on many hosts.
_INTERNAL = ("br-", "cni", "docker", "podman", "virbr")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def memory_of(pid: int) -> int | None:
    """In bytes. Pages that ranks share with each other count in proportion."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # Only Linux has that figure, and macOS lets only root ask for the full set.
        return int(process.memory_full_info().pss if sys.platform == "linux" else process.memory_info().rss)
    return None


def free_memory() -> int:
    """In bytes, within the limits of the container or the cluster's job."""
    free = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # Most have no limit, or "max".
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free.append(int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return int(min(free))


def addresses() -> list[str]:
    """The IPv4 addresses of the interfaces that are up. Those that other machines are likeliest to reach come first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [(name, address) for name, address in _interfaces() if name in up and ":" not in address]
    found.sort(key=lambda each: (ipaddress.ip_address(each[1]).is_loopback, each[0].startswith(_INTERNAL)))
    return [address for _, address in found]


def interface_with(address: str) -> str | None:
    return next((name for name, other in _interfaces() if other == address), None)


def _interfaces() -> list[tuple[str, str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    return [(name, at.address) for name, each in psutil.net_if_addrs().items() for at in each if at.family in families]


def share_of_free_memory() -> float:
    """What a rank may take while the others on this machine do the same."""
    return 0.8 * free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
