"""Why a value cannot be serialized: the path to the part that stops it, and what to do."""

from __future__ import annotations

import io
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from .._compat.relocation import NotRelocatable
from .._introspect import notebook, objects
from ..errors import SendError
from . import classes, frameworks

_HANDLE_WORDS = ("sqlite", "h5py", "lmdb", "Environment", "_io.", "socket", "mmap", "Connection", "File")
_READ_BY_LINE = "After next() or part of a `for` loop, its position is unknown. Use readline(), or seek() first."


class Unpicklable(Exception):
    """Pickling `root` failed at `culprit`. The pickler's own error is the cause."""

    def __init__(self, root: object, culprit: object) -> None:
        self.root, self.culprit = root, culprit


def send_error(problem: Unpicklable, name: str | None, *, to: str, reader: str | None = None) -> SendError:
    """Explain `problem` in the value called `name`, which goes `to` "ranks", "child" or "kernel".

    Without a name, the path starts at the nearest object that the notebook has a name for.
    """
    cause = problem.__cause__
    assert cause is not None
    if isinstance(cause, RecursionError) or isinstance(cause.__cause__, RecursionError):
        return SendError(
            f"`{name or 'A value'}` is nested too deeply to be copied to another process.\n"
            "Store long chains of objects in a list, or raise sys.setrecursionlimit()."
        )
    found = find(problem.root, lambda obj: obj is problem.culprit)
    start, path = describe(problem.root, found, name)
    if isinstance(cause, NotRelocatable):
        return SendError(f"`{path}` {cause.reason}.\n{frameworks.advice(cause, start)}")
    kind = _type_name(problem.culprit)
    article = "an" if kind[0].lower() in "aeiou" else "a"
    verb = "holds" if found is None else "is"
    lines = [f"`{path}` {verb} {article} {kind}, which cannot be copied to another process."]
    # Not str(cause): the `repr` of its arguments may raise, or be a collective.
    reason = ": ".join([type(cause).__name__, *(each for each in cause.args if type(each) is str)])
    if not isinstance(cause, TypeError) or "pickle" not in reason:
        lines.append(f"Pickling it raised {reason}")
    if reader:
        lines.append(f"It is needed because `{reader}` reads the global `{start}`.")
    is_position_lost = type(problem.culprit) is io.TextIOWrapper and "next()" in reason
    lines.append(_READ_BY_LINE if is_position_lost else _advice(problem.culprit, start, to))
    return SendError("\n".join(lines))


def find(root: object, wanted: Callable[[Any], bool]) -> objects.Part | None:
    """The wanted object that is nearest to `root`."""
    return next((part for part in objects.walk(root, _parts) if wanted(part.obj)), None)


def describe(root: object, found: objects.Part | None, name: str | None) -> tuple[str, str]:
    """The name at which the path to a part starts, and the whole path. With "" for a name, `root` is a dict by name."""
    trail = (found or objects.Part(root)).trail()
    at = 0
    if name == "":
        at, name = (1, trail[1].step[1]) if trail[1:] else (0, "the value")
    elif name is None:
        at, name = _first_named([part.obj for part in trail])
    return name, name + objects.in_words(part.step for part in trail[at + 1 :])


def _first_named(trail: list[object]) -> tuple[int, str]:
    """The index and name of the first that is a variable, or else an instance of one of the notebook's classes."""
    variables = [(name, value) for name, value in list(notebook.namespace().items()) if type(name) is str]
    names = {id(value): name for name, value in variables if name[:1] != "_"}
    modules = [notebook.module_of(type(obj)) for obj in trail]
    named = [(at, names[id(obj)]) for at, obj in enumerate(trail) if id(obj) in names]
    named += [(at, _type_name(obj)) for at, obj in enumerate(trail) if modules[at] == "__main__"]
    # A Process or Pool that has a name only carries the data.
    named = [(at, name) for at, name in named if "multiprocessing" not in modules[at]]
    return named[0] if named else (0, _type_name(trail[0]).rpartition(".")[2])


def _type_name(obj: object) -> str:
    module, qualname = notebook.module_of(type(obj)), vars(type)["__qualname__"].__get__(type(obj))
    if module in ("", "builtins", "__main__"):
        return str(qualname)
    package, name = module.partition(".")[0], qualname.rpartition(".")[2]
    return f"{package if objects.variables(sys.modules.get(package)).get(name) is type(obj) else module}.{name}"


def _advice(culprit: object, start: str, to: str) -> str:
    kind = _type_name(culprit)
    if to == "kernel":
        return "Delete that part in the ranks first, or bring back only the parts that you need."
    elsewhere = "inside the %%ddp cell" if to == "ranks" else "in the child process"
    methods = {name for base in objects.mro(type(culprit)) for name in objects.variables(base)}
    is_iterator = "__next__" in methods and "close" not in methods and not kind.startswith("weakref.")
    if is_iterator or type(culprit) is types.GeneratorType:
        return f"Send what it iterates over instead, or create `{start}` {elsewhere}."
    if kind.startswith("multiprocessing.") and to == "child":
        return "Hand it over when the child starts: as an argument of Process, or in a pool's `initargs`."
    if any(word in kind for word in _HANDLE_WORDS):
        return f"Open it on first use in __getitem__, or create `{start}` {elsewhere}."
    return f"Leave it out with __getstate__, or create `{start}` {elsewhere}."


def _parts(obj: Any) -> Iterable[tuple[objects.Step, object]]:
    if type(obj) is classes.Contents:
        return [(("attr", name), value) for name, value in obj.attributes().items()]
    return objects.parts(obj)
