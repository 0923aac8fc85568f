"""A folder of checkpoints. Users store these, so every later release must read them. See docs/checkpoints.md.

A checkpoint is written under another name and renamed when it is whole. It is deleted in the opposite order.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from ..errors import NbddpError

VERSION = 1
MANIFEST = "nbddp.json"
_WHOLE = re.compile(r"checkpoint-(\d{6,})-step-\d+")
_PARTIAL = re.compile(r"\.nbddp-partial-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|nbddp\.json")
_CHUNK_BYTES = 2**22


class Damaged(Exception):
    """The message says what is wrong with a checkpoint."""


def newest_first(folder: Path) -> list[Path]:
    """All that are named as checkpoints are."""
    found = [(int(match[1]), path) for path in _children(folder) if (match := _WHOLE.fullmatch(path.name))]
    return [path for _, path in sorted(found, reverse=True)]


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise NbddpError(
                f"{path} has version {manifest['version']} of the format, and this nbddp reads up to {VERSION}. "
                "Upgrade nbddp, or use another folder."
            )
        is_whole = manifest.pop("checksum") == _checksum(manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{MANIFEST} is missing") from None
    except (ValueError, LookupError, TypeError):
        is_whole = False
    if not is_whole:
        raise Damaged(f"{MANIFEST} is not as it was written")
    return manifest


def verify(path: Path, manifest: dict[str, Any], part: int, parts: int) -> None:
    """Check one of so many parts of its files."""
    for name, expected in sorted(manifest["files"].items())[part::parts]:
        if not (_OWN_FILE.fullmatch(name) and (path / name).is_file()):
            raise Damaged(f"{name} is missing")
        if describe_file(path / name) != expected:
            raise Damaged(f"{name} is not as it was written")


def describe_file(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        return {"bytes": file.tell(), "xxh3_64": digest.hexdigest()}


def begin(folder: Path) -> Path:
    """An empty place for a checkpoint. What a kill has left of an earlier one goes first."""
    for path in _children(folder):
        if _PARTIAL.fullmatch(path.name):
            discard(path)
    partial = _partial_in(folder)
    partial.mkdir(parents=True)
    return partial


def commit(partial: Path, manifest: dict[str, Any]) -> Path:
    serials = [int(path.name.split("-")[1]) for path in newest_first(partial.parent)]
    path = partial.with_name(f"checkpoint-{max(serials, default=0) + 1:06}-step-{manifest['step']}")
    manifest = {"version": VERSION, "name": path.name, **manifest}
    with (partial / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump(manifest | {"checksum": _checksum(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    _sync(partial)
    partial.rename(path)
    _sync(path.parent)
    return path


def prune(folder: Path, run: str, keep: int, damaged: Iterable[str]) -> None:
    """Keep that many of the run's checkpoints, one for each step. Damaged ones stay until they are older than those."""
    steps: set[int] = set()
    for path in newest_first(folder):
        with contextlib.suppress(Damaged, NbddpError, OSError):
            manifest = read_manifest(path)
            # A copy, a link or another run's is not ours to delete.
            if path.is_symlink() or (manifest["run"], manifest["name"]) != (run, path.name):
                continue
            if len(steps) < keep and path.name in damaged:
                continue
            if len(steps) < keep and manifest["step"] not in steps:
                steps.add(manifest["step"])
            elif {each.name for each in path.iterdir()} <= {MANIFEST, *manifest["files"]}:
                discard(path.rename(_partial_in(folder)))


def discard(partial: Path) -> None:
    """Only the files that a checkpoint has."""
    with contextlib.suppress(OSError):
        for path in () if partial.is_symlink() else _children(partial):
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()
        partial.rmdir()


def _partial_in(folder: Path) -> Path:
    return folder / f".nbddp-partial-{uuid.uuid4().hex}"


def _children(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _sync(folder: Path) -> None:
    """So that a power cut keeps the order of the renames. Not all systems can."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)
