"""Notice a change to a dataset that its stock workers' copies lack, and that reading a sample would show."""

from __future__ import annotations

import dis
import inspect
import itertools
import time
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from ..._data.live import changes, graph
from ..._data.live.graph import How
from ..._fail_soft import ignoring_own_errors, raise_if_from_handler
from ..._introspect.notebook import MISSING, module_of

_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_ALWAYS_LOOKED_AT = 16
# After those batches, looking takes one part in this many of the time.
_REST = 400
_SMALL_BYTES, _MOST_ARRAYS = 2**16, 16


class Staleness:
    def __init__(self, dataset: object, collate_fn: object) -> None:
        self._looks, self._due = 0, 0.0
        self._outline: changes.Outline | None = None
        self._arrays: list[tuple[Any, object]] = []
        with ignoring_own_errors():
            self._outline = changes.Outline({"dataset": dataset, "collate_fn": collate_fn})
            small = [array for array, live in self._outline.graph.arrays if live and array.nbytes <= _SMALL_BYTES]
            self._arrays = [(array, changes.print_of(array)) for array in small[:_MOST_ARRAYS]]

    def look(self, thoroughly: bool = False) -> str | None:
        """What has changed, in words. `thoroughly` includes the globals that its code reads."""
        started = time.monotonic()
        self._looks += 1
        if self._outline is None or not (thoroughly or self._looks <= _ALWAYS_LOOKED_AT or started > self._due):
            return None
        try:
            return self._find(self._outline, thoroughly)
        except Exception as error:  # Such as another thread changing a dict meanwhile.
            raise_if_from_handler(error)
            return None
        finally:
            self._due = started + _REST * (time.monotonic() - started)

    def _find(self, outline: changes.Outline, thoroughly: bool) -> str | None:
        places = outline.graph.places
        suspects = [places[id(array)][0] for array, before in self._arrays if changes.print_of(array) != before]
        differences = outline.differences() if thoroughly or not outline.looks_same() else []
        if not suspects and not differences:
            return None
        reading = _Reading.of(outline.graph)
        for holder, old, new in differences:
            path = places[id(holder.obj)][0]
            if holder.how in (How.ITEMS, How.MAPPING):
                suspects += [path] if _is_edit(old, new, reading) else []
                continue
            for name in (name for name in old if not changes.is_same(old[name], new.get(name, MISSING))):
                # A loop's variables take the place of globals all the time, but settings are plain values.
                if holder.how is not How.GLOBALS or type(old[name]) in graph.ATOMS:
                    suspects.append((*path, ("var", name)))
        return next((f"`{graph.in_words(path)}`" for path in suspects if reading.depends_on(path)), None)


def _is_edit(old: Any, new: Any, reading: _Reading) -> bool:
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


@dataclass
class _Reading:
    """The names that the code which makes a batch loads and stores."""

    loads: set[str] = field(default_factory=lambda: {"dataset", "collate_fn"})
    stores: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, parts: graph.Graph) -> _Reading:
        found = cls()
        objects = [obj for _, obj in parts.places.values()]
        kinds = {base for obj in objects for base in type(obj).__mro__}
        # Transforms and helpers. Methods count only if reading calls them.
        waiting = [obj for path, obj in parts.places.values() if type(obj) is FunctionType and not _is_method(path)]
        names, done = set(_ENTRIES), set[str]()
        while waiting or names - done:
            for kind, name in itertools.product(kinds, names - done):
                member = vars(kind).get(name)
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                # nn.Module's own machinery reads and writes nothing that matters here.
                if inspect.isfunction(member) and not module_of(kind).startswith("torch.nn.modules.module"):
                    waiting.append(inspect.unwrap(member))
            done |= names
            while waiting:
                found._add(waiting.pop().__code__)
            names |= found.loads - {"__init__"}
        return found

    def depends_on(self, path: graph.Path) -> bool:
        """What reading stores itself is a cache, a handle or a counter."""
        names = [key for how, key in path if how == "var"]
        return bool(names) and (names[-1] in self.loads or names[-1] == "training") and names[-1] not in self.stores

    def _add(self, code: CodeType) -> None:
        before = None
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_SUPER_ATTR"):
                self.loads.add(before := step.argval)
            elif step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                self.stores.add(step.argval)
            elif step.opname == "STORE_SUBSCR" and before:
                self.stores.add(before)
            if step.opname.startswith(("STORE", "POP", "CALL")):
                before = None
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add(constant)
            elif isinstance(constant, str):
                self.strings.add(constant)


def _is_method(path: graph.Path) -> bool:
    return any(step in (("attr", "__class__"), ("attr", "__bases__")) for step in path) or (
        len(path) > 2 and path[0][0] == "module"
    )
