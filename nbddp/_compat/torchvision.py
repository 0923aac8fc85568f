"""Private names of torchvision's v2 transforms. They are asked for only once the user has imported those."""

from __future__ import annotations

import sys
from typing import Any

from .registry import Feature

_HELPERS = "torchvision.tv_tensors._torch_function_helpers"

V2_SETTINGS = Feature(
    "settings of v2 transforms",
    "nbddp.DataLoader reads torchvision's datasets sample by sample.",
    needs=[
        *(f"torchvision.transforms.v2:{name}._fill" for name in ("Pad", "RandomCrop")),
        f"{_HELPERS}:_must_return_subclass",
    ],
)


@V2_SETTINGS.or_else(NotImplemented)
def fill_of(step: Any) -> Any:
    """What it pads with, which a later change to its `fill` does not reach. NotImplemented if that goes by type."""
    return step._fill["others"] if list(step._fill) == ["others"] else NotImplemented


@V2_SETTINGS.or_else(True)
def keeps_subclasses() -> bool:
    """Whether `tv_tensors.set_return_type("TVTensor")` is in force."""
    return bool(sys.modules[_HELPERS]._must_return_subclass())
