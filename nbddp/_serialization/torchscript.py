"""Change the devices in a saved TorchScript module.

`map_location` would put all of its tensors on one device, and leave the devices that tracing wrote into its code.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable

_DEVICE_IN_CODE = re.compile(r'torch\.device\("([\w:]+)"\)')

Rename = Callable[[str], str]


def with_devices(saved: bytes, rename: Rename) -> bytes:
    """The archive `saved`, with `rename` applied to the name of each device in it."""
    with zipfile.ZipFile(io.BytesIO(saved)) as old:
        changed = {}
        for name in old.namelist():
            if name.endswith((".py", ".pkl")):
                content = old.read(name)
                renamed = (_in_code if name.endswith(".py") else _in_pickle)(content, rename)
                if renamed != content:
                    changed[name] = renamed
        if not changed:
            return saved
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(name, changed.get(name) or old.read(name))
    return stream.getvalue()


def _in_code(code: bytes, rename: Rename) -> bytes:
    # Padded, since tracebacks find the user's source by offsets into this text.
    return _DEVICE_IN_CODE.sub(
        lambda found: f'torch.device("{rename(found[1])}")'.ljust(len(found[0])), code.decode("latin-1")
    ).encode("latin-1")


def _in_pickle(data: bytes, rename: Rename) -> bytes:
    """A device is the argument of `torch.device`, or the last but one item of a storage's persistent id."""
    # Each opcode's name, its string if it has one, and its position. Those that only fill the memo are left out.
    steps: list[tuple[str, object, int]] = []
    memo: dict[object, object] = {}
    ends: dict[int, int] = {}
    start = 0
    for opcode, argument, position in pickletools.genops(data):
        assert position is not None
        ends[start], start = position, position
        if opcode.name.endswith("PUT"):
            memo[argument] = steps[-1][1]
        else:
            steps.append((opcode.name, memo[argument] if opcode.name.endswith("GET") else argument, position))
    uses = [(at, text) for at, (_, text, _) in enumerate(steps) if isinstance(text, str)]
    renamed = {}
    for at, text in uses:
        is_location = [name for name, _, _ in steps[at + 2 : at + 4]] == ["TUPLE", "BINPERSID"]
        is_argument = steps[at - 1][1] == "torch device" and steps[at + 1][0] == "TUPLE1"
        if (is_location or is_argument) and (new := rename(text)) != text:
            renamed[at] = new
    # The memo shares a device's name with any equal string of the user's, so each use is written out.
    affected = {steps[at][1] for at in renamed}
    parts, done = [], 0
    for at, text in uses:
        if text in affected:
            encoded, start = renamed.get(at, text).encode(), steps[at][2]
            parts += [data[done:start], pickle.BINUNICODE, struct.pack("<I", len(encoded)), encoded]
            done = ends[start]
    return b"".join([*parts, data[done:]])
