"""Remember which of the kernel's models a pull has left behind, and say so when one is sent to the ranks again.

After `-o model`, the kernel's `trainer` still holds the untrained one. This outlasts the group, as that value does.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..._serialization import tensors
from ..._serialization.merging import paths
from ..._serialization.merging.shared_objects import SharedObject, closure

# By the name of the pulled value that has later weights, and by id.
_superseded: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()


def note_pull(name: str, pulled: Iterable[SharedObject]) -> None:
    """`pulled` are the objects that the value under `name` has brought, outermost first."""
    if model := next((each for each in pulled if each.is_a(torch.nn.Module)), None):
        weights = (each for each in closure([model]) if each.is_a(torch.nn.Parameter))
        if any(_data(twin) != _data(each) for each in weights for twin in each.twins):
            for old in filter(tensors.is_model, (twin.handle.get() for twin in model.twins)):
                _superseded[name, id(old)] = old


def lines(name: str, copied: Iterable[object]) -> Iterator[str]:
    """For a value that is sent with copies of these objects."""
    names = {at: pulled for pulled, at in list(_superseded)}
    if pulled := next((names[id(obj)] for obj in (copied if names else ()) if id(obj) in names), None):
        again = f"Make `{name}` again from the pulled one, and in future pull the two together: `-o {pulled},{name}`."
        yield f"`{name}` has the weights from before `{pulled}` was pulled, without its training. {again}"


def _data(shared: SharedObject) -> object:
    return getattr(shared.base and shared.base.parts.get((paths.DATA,)), "digest", None)
