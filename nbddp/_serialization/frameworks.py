"""Objects of accelerate, transformers and Lightning act as if they had been made in the process that gets them."""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .. import distributed
from .._compat import accelerate, lightning, transformers
from .._compat.relocation import NotRelocatable
from .._introspect import cell_sources, notebook
from .environment import seeds
from .functions import Reduction

Reducer = Callable[[Any], Reduction | None]

_LIBRARIES = (accelerate, lightning, transformers)
_REDUCERS: list[tuple[str, str, Callable[..., Reduction | None]]] = [
    (*name.split(":"), reduce) for library in _LIBRARIES for name, reduce in library.REDUCERS.items()
]


def install(*, in_rank: bool) -> None:
    """This imports none of them."""
    accelerate.separate_states()
    lightning.record_arguments(in_rank)
    if in_rank:
        accelerate.shuffle_alike(seeds.before_derivation)
        accelerate.wrap_after_evaluation()


def uninstall() -> None:
    for feature in (accelerate.SEPARATE_STATES, *lightning.RELOCATION.values()):
        feature.unpatch()


def reducer(returning: bool, comparing: bool) -> Callable[[Any, Reducer], Reduction | None] | None:
    """For one pickle, or None if none of these libraries is in use. It takes an object and the reducer for others."""
    found = [(vars(sys.modules[module]).get(name), each) for module, name, each in _REDUCERS if sys.modules.get(module)]
    to_ranks = not returning and distributed.DEVICE_VARIABLE not in os.environ

    def attempt(reduce_kind: Callable[..., Reduction | None], obj: Any) -> Reduction | None:
        try:
            return reduce_kind(obj, to_ranks)
        except NotRelocatable as refusal:
            # It was made in the ranks and pulled, and edits to it can still reach theirs.
            if comparing and to_ranks and refusal.is_by_construction:
                return reduce_kind(obj, False)
            raise

    def reduce(obj: Any, otherwise: Reducer) -> Reduction | None:
        for kind, reduce_kind in found:
            if kind and type.__subclasscheck__(kind, type(obj)) and (reduction := attempt(reduce_kind, obj)):
                return reduction
        is_model = "accelerate" in sys.modules and issubclass(type(obj), sys.modules["torch"].nn.Module)
        if not (added := is_model and accelerate.added_to_module(obj)):
            return otherwise(obj)
        parts = otherwise(obj) or obj.__reduce_ex__(5)
        if parts[2:] and type(parts[2]) is dict:
            return *parts[:2], {name: value for name, value in parts[2].items() if name not in added}, *parts[3:]
        return parts

    return reduce if found else None


def advice(refusal: NotRelocatable, name: str) -> str:
    """For an object that is, or is inside, the variable `name`."""
    if refusal.fix:
        return refusal.fix
    # The latest line that makes this variable, or else the latest with such a call.
    lines = sorted(_calls_in_cells(refusal.calls), key=lambda line: name in line[2])
    if not lines:
        return f"Call `{next(iter(refusal.calls))}` in the %%ddp cell instead, or in the function that you launch."
    cell, place, _ = lines[-1]
    return f"Move this line into the %%ddp cell, and run {cell} again without it:\n  {cell}, {place}"


def advice_after(error: BaseException) -> str | None:
    """For the error of an ordinary cell, if it comes from making an object that needs the ranks."""
    texts = [text for text in BaseException.args.__get__(error) if type(text) is str]  # type: ignore[attr-defined]
    if not any(words in text for text in texts for library in _LIBRARIES for words in library.NEEDS_RANKS):
        return None
    frames = [each for each in traceback.extract_tb(error.__traceback__) if cell_sources.label(each.filename)]
    line = cell_sources.line_in_words(frames[0].filename, frames[0].lineno or 0) if frames else "the one that raised"
    return f"This can be made only where the ranks are. Move this line into the %%ddp cell:\n  {line}"


def _calls_in_cells(names: Collection[str]) -> Iterator[tuple[str, str, set[str]]]:
    """For each statement with a call of one of them: its cell, its number and first line, and the names in it."""
    history = notebook.shell().history_manager.input_hist_parsed if notebook.shell() else []
    for number, source in enumerate(history):
        with contextlib.suppress(SyntaxError, ValueError):
            for statement in ast.parse(source).body:
                nodes = list(ast.walk(statement))
                called = (each.func for each in nodes if isinstance(each, ast.Call))
                if any(getattr(each, "attr", getattr(each, "id", None)) in names for each in called):
                    place = f"line {statement.lineno}: {source.splitlines()[statement.lineno - 1].strip()}"
                    yield f"Cell In[{number}]", place, {each.id for each in nodes if isinstance(each, ast.Name)}
