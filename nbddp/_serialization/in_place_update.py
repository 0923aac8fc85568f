"""Load a value that was changed in place *into* the objects that the receiver already has.

After `model.eval()` in the kernel, a new model in the ranks would leave their wrapper and optimizer
with the old one. So the pickle refers to the old objects, and loading it gives them the new contents.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._introspect.notebook import MISSING
from .functions import CallOnLoad, Reduction
from .object_ids import ObjectId

CONTAINERS = (dict, list, set)

_undo: list[Callable[[], object]] = []


@dataclass(frozen=True)
class Existing:
    """Pickles as a reference to the receiver's object."""

    object_id: ObjectId


def is_possible(obj: Any) -> bool:
    """Whether it is a plain tensor, or an instance that pickles as its attributes."""
    torch = sys.modules.get("torch")
    if torch and type(obj) in (torch.Tensor, torch.nn.Parameter):
        return bool(obj.layout is torch.strided and obj.is_leaf and not obj.is_quantized and not obj.is_meta)
    kind: Any = type(obj)
    return has_default_reduce(kind) and kind.__new__ is object.__new__ and hasattr(obj, "__dict__")


def has_default_reduce(kind: Any) -> bool:
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def reduce_object(old: Existing, reduction: Reduction) -> Reduction:
    """Change an object's reduction so that it fills `old` rather than a new object."""
    make, arguments, *rest = reduction
    if make is copyreg.__newobj__:  # type: ignore[attr-defined]
        return _emptied, (old, *arguments), *rest
    return _tensor, (old, make, arguments), *rest


def container_reference(old: Existing, container: Any) -> CallOnLoad:
    """The persistent id that does the same for a list, dict or set, which pickle lets no reducer see."""
    return CallOnLoad(_refill, (old, container.copy()))


def assign(mapping: dict[str, Any], key: str, value: object) -> None:
    """Set a key, or with MISSING remove it, in a way that `settle` can undo."""

    def put(new: object) -> object:
        return mapping.pop(key, None) if new is MISSING else mapping.update({key: new})

    before = mapping.get(key, MISSING)
    _undo.append(lambda: put(before))
    put(value)


def settle(keep: bool) -> None:
    """Keep what was loaded and assigned since the last call, or put the old contents back."""
    while _undo:
        undo = _undo.pop()
        if not keep:
            undo()


def _refill(old: Any, contents: Any) -> Any:
    def fill(items: Any) -> None:
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(items)

    before = old.copy()
    _undo.append(lambda: fill(before))
    fill(contents)
    return old


def _emptied(old: Any, kind: type) -> Any:
    # What __getstate__ leaves out, such as an optimizer's hooks, is the receiver's own.
    state = old.__getstate__() if hasattr(old, "__getstate__") else vars(old)
    own = {name: value for name, value in vars(old).items() if isinstance(state, dict) and name not in state}
    _refill(vars(old), own)
    if type(old) is not kind:
        old.__class__ = kind
    return old


def _tensor(old: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    def fill(data: Any, requires_grad: bool) -> None:
        old.requires_grad_(False).data = data
        old.requires_grad_(requires_grad)

    new, before = make(*arguments), (old.data, old.requires_grad)
    if (new.device, new.shape, new.dtype) != (old.device, old.shape, old.dtype):
        old.grad = None
    _undo.append(lambda: fill(*before))
    fill(new.data, new.requires_grad)
    _refill(vars(old), vars(new))
    return old
