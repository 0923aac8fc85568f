"""Find the user's names for loaders, optimizers and models, without running any code of their variables."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..._introspect import cell_sources, notebook, objects

_MOST_ITEMS = 16
# As in `for x in enumerate(loader):` and `next(iter(loader))`. Which argument of a `zip` it is cannot be told.
_LOOPED_OVER = re.compile(r"(?:\bfor\b.*?\bin\s+|\b(?:iter|list)\()(?:(?!zip)[\w.]+\()*(\w+)\s*[,):\]]")


def users_frame() -> FrameType | None:
    """The innermost frame of the user's own code in this thread."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not cell_sources.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def public_variables() -> dict[str, Any]:
    return {name: value for name, value in list(notebook.namespace().items()) if type(name) is str and name[:1] != "_"}


def variables(wanted: Callable[[Any], object]) -> list[str]:
    """The names of the notebook's variables whose values are wanted."""
    return [name for name, value in public_variables().items() if wanted(value)]


def inner_loader(value: Any) -> Any:
    """accelerate iterates over a loader of its own making."""
    is_accelerates = notebook.module_of(type(value)) == "accelerate.data_loader"
    return objects.variables(value).get("base_dataloader", value) if is_accelerates else value


def of_loader(loader: Any) -> str:
    """The variable that holds it, or else the class of its dataset."""
    names = variables(lambda value: inner_loader(value) is loader)
    for name, value in [] if names else public_variables().items():
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            names += [name + objects.in_words([step]) for step, item in objects.parts(value) if item is loader]
    if frame := users_frame():
        # Reading f_locals would make the frame keep a copy of every local until it returns.
        code, line = frame.f_code, linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        names.sort(key=lambda name: name not in re.findall(r"\w+", line))
        found = _LOOPED_OVER.search(line) if "Loader(" not in line else None
        names += [found[1]] if found and found[1] in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) else []
    return names[0] if names else type(loader.dataset).__name__
