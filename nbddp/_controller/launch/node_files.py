"""Take to other machines what ranks on the kernel's machine simply open: large values, modules and the folder."""

from __future__ import annotations

import collections
import sys
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._protocol.node_messages import NodeTask
from ..._serialization import blobs, receivers
from ..._serialization.environment import module_locations, module_mirror
from ..._serialization.environment.kernel_state import Changes
from ..._serialization.payload import Payload
from ..._wording import size, some
from ...errors import SendError
from ..view import View
from .node import Node, NodeError, answers, ask_each

_PIECE = 2**20
# Enough to fill a fast link, and few enough that a Ping behind them is not late on a slow one.
_PIECES_IN_FLIGHT = 8


class BlobCache:
    """The nodes' copies of the kernel's blobs. A copy lasts for as long as its blob does."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Node, str], tuple[str, weakref.ref[blobs.Blob]]] = {}

    def send(self, payloads: Mapping[Node, Iterable[Payload]], view: View) -> None:
        """Copy each file of these payloads once to each node that lacks it."""
        lacking = collections.defaultdict(set)
        for node, each in payloads.items():
            for file in (file for payload in each for entry in payload.entries for file in entry.files):
                if (node, file.path) not in self._copies:
                    lacking[file].add(node)
        try:
            self._stream(lacking, view)
        except BaseException as error:
            for file, nodes in lacking.items():
                for node in nodes:
                    self._discard(node, file.path)
            if isinstance(error, NodeError):
                raise SendError(
                    f"The data could not be sent to {error.host}. {error.reason}.\n"
                    "If it lacks space, set TMPDIR there to a larger disk, or load the data in the ranks."
                ) from None
            raise

    def as_seen_from(self, node: Node, payload: Payload) -> Payload:
        def there(file: blobs.File) -> blobs.File:
            return replace(file, path=self._copies[node, file.path][0])

        entries = (
            replace(each, files=tuple(map(there, each.files))) if each.files else each for each in payload.entries
        )
        return replace(payload, entries=tuple(entries))

    def _stream(self, lacking: Mapping[blobs.File, set[Node]], view: View) -> None:
        total, sent = sum(file.size * len(nodes) for file, nodes in lacking.items()), 0
        due = time.monotonic() + 1
        in_flight: collections.deque[tuple[blobs.File, dict[Node, Future[Any]]]] = collections.deque()
        for file, nodes in lacking.items():
            with open(file.path, "rb") as stream:
                while data := stream.read(_PIECE):
                    piece = file.path, file.size, file.digest, data
                    in_flight.append((file, {node: node.ask(NodeTask.ADD_TO_BLOB, *piece) for node in nodes}))
                    if len(in_flight) == _PIECES_IN_FLIGHT:
                        self._await_piece(*in_flight.popleft())
                    sent += len(data) * len(nodes)
                    if time.monotonic() > due:
                        due = time.monotonic() + 0.25
                        view.status(f"Copying data to the nodes: {size(sent)} of {size(total)}")
        while in_flight:
            self._await_piece(*in_flight.popleft())

    def _await_piece(self, file: blobs.File, asked: Mapping[Node, Future[Any]]) -> None:
        for node, path in answers(asked).items():
            if path:  # That was the last piece.
                self._keep(node, file, path)

    def _keep(self, node: Node, file: blobs.File, path: str) -> None:
        self._copies[node, file.path] = path, weakref.ref(blobs.holding(file), lambda _: self._discard(node, file.path))

    def _discard(self, node: Node, path: str) -> None:
        self._copies.pop((node, path), None)
        node.ask(NodeTask.DISCARD_BLOB, path)


class ModuleCache:
    """The nodes' copies of the user's modules, and their stand-ins for the kernel's folder and `sys.path`."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._folders = {node: node.resources.folder for node in nodes}
        self._nodes, self.collector = nodes, module_mirror.Collector()
        self._sent: dict[str, module_mirror.ModuleFiles] = {}
        self._copied: dict[Node, set[str]] = {node: set() for node in nodes}
        # Whether copies have changed since the ranks were last told to look again.
        self.has_changed = False
        self._noted: set[str] = set()

    def send_modules(self, view: View) -> None:
        now = self.collector.collect()
        for name in sorted(self.collector.unfit.keys() & sys.modules.keys() - self._noted):
            self._noted.add(name)
            view.note(f"`{name}` is not copied to the nodes, since {self.collector.unfit[name]}. Install it there.")
        changed = {name: now.get(name) for name in {*now, *self._sent} if now.get(name) != self._sent.get(name)}
        if not changed:
            return
        had = {file for name in changed for file in self._sent.get(name, ())}
        files = {file for source in changed.values() for file in source or ()} - had
        # If this is cut short, nobody knows which of the two versions a node has.
        self._sent.update(dict.fromkeys(changed, ()))
        self.has_changed = True
        try:
            contents = {file.path: Path(file.path).read_bytes() for file in files}
            folders = module_mirror.own_folders()
            self._copied = ask_each(self._nodes, NodeTask.UPDATE_MODULES, changed, contents, folders)
        except (OSError, NodeError) as error:
            raise SendError(f"Your modules could not be copied to the nodes: {error}.") from None
        self._sent = now
        for node in self._nodes:
            node.originals.update({f"{node.resources.mirror}/{file.relative}": file.path for file in files})

    def adapt(self, changes: Changes, view: View) -> dict[Node, Changes]:
        """What each node's ranks must do to follow the kernel."""
        has_folder = ask_each(self._nodes, NodeTask.CHECK_FOLDER, changes.folder) if changes.folder else {}
        without = collections.defaultdict(list)
        for node, is_there in has_folder.items():
            if is_there and changes.folder:
                self._folders[node] = changes.folder
            else:
                without[self._folders[node]].append(node.name)
        for folder, hosts in without.items():
            view.note(f"There is no folder {changes.folder} on {some(hosts)}, so ranks there work in {folder}.")
        return {
            node: replace(
                changes,
                folder=changes.folder if has_folder.get(node) else None,
                # A change of folder moves the kernel's relative entries.
                path=None if changes.path is None and not changes.folder else _sys_path(node),
                locations=None if changes.locations is None and not self.has_changed else self._locations(node),
                mirror=node.resources.mirror if self.has_changed else None,
            )
            for node in self._nodes
        }

    def _locations(self, node: Node) -> module_locations.Locations:
        """Of the modules that the node has at the kernel's paths. Its mirror has the others."""
        shared = self._sent.keys() - self._copied[node]
        return {name: each for name, each in module_locations.capture().items() if name.partition(".")[0] in shared}


def _sys_path(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys([node.resources.mirror, *node.resources.path, *module_mirror.own_folders()]))


class NodeReceivers(receivers.Receivers):
    """Receivers that share no memory with the kernel, and a file only if all the nodes mount it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.view = View()
        self._nodes = nodes
        self._shared: dict[tuple[str, int | None], bool] = {}
        self._has_noted_memory = False

    def shares_file(self, path: str) -> bool:
        ours = receivers.identity(path)
        if (key := (path, ours and ours[0])) not in self._shared:
            theirs = ask_each(self._nodes, NodeTask.IDENTIFY_FILE, path)
            without = [node.name for node, identity in theirs.items() if identity != ours]
            self._shared[key] = not without
            if without:
                self.view.note(f"The file {path} is not shared with {some(without)}, so the ranks get a copy.")
        return self._shared[key]

    def shares_memory(self) -> bool:
        if not self._has_noted_memory:
            self._has_noted_memory = True
            self.view.note("Shared memory does not reach other machines, so the ranks get copies of shared tensors.")
        return False
