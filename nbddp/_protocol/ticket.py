"""How a node finds its kernel, and how both tell that they fit each other."""

from __future__ import annotations

import base64
import importlib.metadata
import json
import platform
import socket
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash


@dataclass(frozen=True)
class Ticket:
    """All that a node needs in order to join. It has the key, so it is sent by pipe or in a private file."""

    addresses: tuple[str, ...]
    port: int
    key: bytes = field(repr=False)
    # For how many seconds the kernel may be out of reach before the node ends its ranks.
    patience: float
    # Which of the kernel's launchers this went through, if any did.
    launcher: int | None = None

    def encode(self) -> str:
        """One word, which means nothing to a shell."""
        return base64.urlsafe_b64encode(json.dumps(asdict(self) | {"key": self.key.hex()}).encode()).decode()

    @classmethod
    def decode(cls, text: str) -> Ticket:
        """Raises ValueError."""
        try:
            got = json.loads(base64.urlsafe_b64decode(text.strip()))
            key = bytes.fromhex(got["key"])
            return cls(tuple(got["addresses"]), int(got["port"]), key, got["patience"], got["launcher"])
        except (KeyError, TypeError) as error:
            raise ValueError from error


def node_info(launcher: int | None = None) -> dict[str, object]:
    """Who and what this process is."""
    return {
        "launcher": launcher,
        "hostname": socket.gethostname(),
        "executable": sys.executable,
        # Code is sent as bytecode, which changes with each minor version.
        "Python": f"{platform.python_implementation()} {sys.version_info.major}.{sys.version_info.minor}",
        "nbddp": _version_number(),
        # Two checkouts can have one version number and different messages.
        "source": _source_digest(),
    }


def _version_number() -> str:
    try:
        return importlib.metadata.version("nbddp")
    except importlib.metadata.PackageNotFoundError:
        return "of no known version"


def _source_digest() -> str:
    hasher = xxhash.xxh3_64()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if path.parent.name.isidentifier() and path.stem.isidentifier():  # Not an editor's copy.
            hasher.update(path.read_bytes())
    return hasher.hexdigest()[:8]
