"""Notice a change to a dataset that its stock workers' copies lack, and that reading a sample would show."""

from __future__ import annotations

import dis
import itertools
import time
from types import CodeType, FunctionType
from typing import Any

from ..._data.live import changes, graph
from ..._data.live.graph import HolderKind
from ..._introspect import bytecode, objects
from ..._introspect.notebook import MISSING, module_of

_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
# After this many batches, checking gets only this share of the time.
_ALWAYS_CHECKED, _TIME_SHARE = 16, 1 / 400
_SMALL_BYTES, _MOST_ARRAYS = 2**16, 16


class Staleness:
    def __init__(self, dataset: object, collate_fn: object) -> None:
        self._checks, self._due = 0, 0.0
        self._snapshot = changes.DatasetSnapshot({"dataset": dataset, "collate_fn": collate_fn})
        small = [array for array, live in self._snapshot.graph.arrays if live and array.nbytes <= _SMALL_BYTES]
        self._arrays = [(array, changes.fingerprint(array)) for array in small[:_MOST_ARRAYS]]

    def find(self, thoroughly: bool) -> str | None:
        """What has changed, in words. `thoroughly` includes the globals that its code reads."""
        started = time.monotonic()
        self._checks += 1
        if not (thoroughly or self._checks <= _ALWAYS_CHECKED or started > self._due):
            return None
        found = self._compare(self._snapshot, thoroughly)
        self._due = started + (time.monotonic() - started) / _TIME_SHARE
        return found

    def _compare(self, snapshot: changes.DatasetSnapshot, thoroughly: bool) -> str | None:
        places = snapshot.graph.places
        suspects = [places[id(array)][0] for array, before in self._arrays if changes.fingerprint(array) != before]
        differences = snapshot.differences() if thoroughly or not snapshot.looks_same() else []
        if not suspects and not differences:
            return None
        reading = _BatchCode(snapshot.graph)
        for holder, old, new in differences:
            path = places[id(holder.obj)][0]
            if holder.how in (HolderKind.ITEMS, HolderKind.MAPPING):
                suspects += [path] if _is_edit(old, new, reading) else []
                continue
            for name in (name for name in old if not changes.is_same(old[name], new.get(name, MISSING))):
                # A loop's variables take the place of globals all the time, but settings are plain values.
                if holder.how is not HolderKind.GLOBALS or objects.is_atom(old[name]):
                    suspects.append((*path, ("var", name)))
        return next((f"`{graph.in_words(path)}`" for path in suspects if reading.depends_on(path)), None)


def _is_edit(old: Any, new: Any, reading: _BatchCode) -> bool:
    """As opposed to a cache or a log that a sample, read in this process, has added to."""
    if isinstance(old, dict):
        # Of a dict of settings, which is read by name, the rest may be anyone's.
        named = old.keys() & (reading.strings | reading.loads)
        pairs = [(old[key], new.get(key, MISSING)) for key in named or old]
    elif len(old) != len(new):
        return reading.loads.isdisjoint(("append", "add", "extend", "pop", "popleft"))
    else:
        pairs = list(zip(old, new, strict=True))
    return any(before is not None and not changes.is_same(before, after) for before, after in pairs)


class _BatchCode:
    """The names that the code which makes a batch loads and stores, and its strings."""

    def __init__(self, parts: graph.Graph) -> None:
        self.loads, self.stores, self.strings = {"dataset", "collate_fn"}, set[str](), set[str]()
        kinds = {type(obj) for _, obj in parts.places.values()}
        # Transforms and helpers. Methods count only if reading calls them.
        functions = [obj for path, obj in parts.places.values() if type(obj) is FunctionType and not _is_method(path)]
        names, done = set(_ENTRIES), {"__init__"}
        while names:
            methods = {
                each for kind, name in itertools.product(kinds, names) for each in bytecode.definitions(kind, name)
            }
            # nn.Module's own methods read and write nothing that matters here.
            functions += [bytecode.unwrapped(each) for each in methods if module_of(each) != "torch.nn.modules.module"]
            while functions:
                self._add(functions.pop().__code__)
            done |= names
            names = self.loads - done

    def depends_on(self, path: graph.Path) -> bool:
        """What the code stores itself is a cache, a handle or a counter."""
        names = [key for how, key in path if how == "var"]
        return bool(names) and (names[-1] in self.loads or names[-1] == "training") and names[-1] not in self.stores

    def _add(self, code: CodeType) -> None:
        self.strings |= bytecode.uses(code).strings
        before = None
        for step in itertools.chain.from_iterable(map(dis.get_instructions, bytecode.nested(code))):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_SUPER_ATTR"):
                self.loads.add(before := step.argval)
            elif step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                self.stores.add(step.argval)
            elif step.opname == "STORE_SUBSCR" and before:
                self.stores.add(before)
            if step.opname.startswith(("STORE", "POP", "CALL", "RETURN")):
                before = None


def _is_method(path: graph.Path) -> bool:
    return any(step in (("attr", "__class__"), ("attr", "__bases__")) for step in path) or (
        len(path) > 2 and path[0][0] == "module"
    )
