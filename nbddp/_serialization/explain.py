"""Why a value cannot travel: the path to the part that stops it, and what to do."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from .._introspect import notebook
from ..errors import SendError
from . import classes

_MOST_SEARCHED = 500_000
_HANDLE_WORDS = ("sqlite", "h5py", "lmdb", "Environment", "_io.", "socket", "mmap", "Connection", "File")


class Unpicklable(Exception):
    """Pickling `root` failed at `culprit`. The pickler's own error is the cause."""

    def __init__(self, root: object, culprit: object) -> None:
        self.root, self.culprit = root, culprit


def send_error(problem: Unpicklable, name: str | None, *, to: str, reader: str | None = None) -> SendError:
    """Explain `problem` in the value called `name`, which goes `to` "ranks", "child" or "kernel".

    Without a name, the path starts at the nearest object that the notebook has a name for.
    """
    cause = problem.__cause__
    if isinstance(cause, RecursionError) or isinstance(getattr(cause, "__cause__", None), RecursionError):
        return SendError(
            f"`{name or 'A value'}` is nested too deeply to be copied to another process.\n"
            "Store long chains of objects in a list, or raise sys.setrecursionlimit()."
        )
    steps = find(problem.root, lambda obj: obj is problem.culprit)
    start, path = describe(problem.root, steps or [], name)
    kind = type_name(problem.culprit)
    article = "an" if kind[0].lower() in "aeiou" else "a"
    verb = "holds" if steps is None else "is"
    lines = [f"`{path}` {verb} {article} {kind}, which cannot be copied to another process."]
    if not isinstance(cause, TypeError) or "pickle" not in str(cause):
        lines.append(f"Pickling it raised {type(cause).__name__}: {cause}")
    if reader:
        lines.append(f"It is needed because `{reader}` reads the global `{start}`.")
    lines.append(_advice(problem.culprit, start, to))
    return SendError("\n".join(lines))


def type_name(obj: object) -> str:
    kind = type(obj)
    module = notebook.module_of(kind)
    package = module.partition(".")[0]
    if package not in ("builtins", "__main__") and getattr(sys.modules.get(package), kind.__name__, None) is kind:
        return f"{package}.{kind.__name__}"
    return kind.__qualname__ if module in ("", "builtins", "__main__") else f"{module}.{kind.__name__}"


def find(root: object, wanted: Callable[[Any], bool]) -> list[tuple[str, object]] | None:
    """The shortest way from `root` to a wanted object: for each step, its notation and where it leads."""
    queue: collections.deque[tuple[object, list[tuple[str, object]]]] = collections.deque([(root, [])])
    seen = {id(root): root}
    while queue:
        obj, steps = queue.popleft()
        if wanted(obj):
            return steps
        with contextlib.suppress(Exception):
            for step, part in _parts(obj):
                if id(part) not in seen and len(seen) < _MOST_SEARCHED and not isinstance(part, str | int | float):
                    seen[id(part)] = part
                    queue.append((part, [*steps, (step, part)]))
    return None


def describe(root: object, steps: list[tuple[str, object]], name: str | None) -> tuple[str, str]:
    """The name at which a path starts, and the whole path. With "" for a name, `root` is a dict by name."""
    if name == "":
        name, steps = (steps[0][0][2:-2], steps[1:]) if steps else ("the value", steps)
    if name is None:
        names = {id(value): key for key, value in list(notebook.namespace().items()) if key[:1] != "_"}
        objects = [root, *(obj for _, obj in steps)]
        named = [(at, names[id(obj)]) for at, obj in enumerate(objects) if id(obj) in names]
        named += [(at, type(obj).__name__) for at, obj in enumerate(objects) if type(obj).__module__ == "__main__"]
        # A Process or Pool that has a name is the messenger, not the data.
        named = [(at, word) for at, word in named if "multiprocessing" not in notebook.module_of(type(objects[at]))]
        at, name = named[0] if named else (0, type(root).__name__)
        steps = steps[at:]
    return name, name + "".join(step for step, _ in steps)


def _advice(culprit: object, start: str, to: str) -> str:
    kind = type_name(culprit)
    if to == "kernel":
        return "Delete that part in the ranks first, or bring back only the parts that you need."
    elsewhere = "inside the %%ddp cell" if to == "ranks" else "in the child process"
    if (isinstance(culprit, Iterator) and not hasattr(culprit, "close")) or isinstance(culprit, types.GeneratorType):
        return f"Send what it iterates over instead, or create `{start}` {elsewhere}."
    if kind.startswith("multiprocessing.") and to == "child":
        return "Hand it over when the child starts: as an argument of Process, or in a pool's `initargs`."
    if any(word in kind for word in _HANDLE_WORDS):
        return f"Open it on first use in __getitem__, or create `{start}` {elsewhere}."
    return f"Leave it out with __getstate__, or create `{start}` {elsewhere}."


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, classes.Contents):
        yield from ((f".{name}", value) for name, value in obj.attributes().items())
        return
    if isinstance(obj, type | types.ModuleType):
        return
    if isinstance(obj, dict):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(obj))
    elif isinstance(obj, set | frozenset):
        yield from (("{...}", item) for item in obj)
    elif isinstance(obj, types.FunctionType):
        yield from ((".__defaults__", obj.__defaults__), (".__kwdefaults__", obj.__kwdefaults__))
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield f".<closure>.{name}", cell.cell_contents
    elif isinstance(obj, types.MethodType):
        yield ".__self__", obj.__self__
    elif isinstance(obj, functools.partial):
        yield from ((".func", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    attributes = dict(getattr(obj, "__dict__", {}))
    if isinstance(attributes.get("_modules"), dict):
        attributes.update(attributes.pop("_modules"))
    for kind in type(obj).__mro__:
        slots = [name for name, value in vars(kind).items() if isinstance(value, types.MemberDescriptorType)]
        if "__slots__" in vars(kind):
            attributes.update({name: getattr(obj, name, None) for name in slots})
    yield from ((f".{name}", value) for name, value in attributes.items())
