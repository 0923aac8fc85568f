"""Tell whether two processes have equal values under a name, where that is cheap."""

from __future__ import annotations

from typing import Any

from ..._fail_soft import ignoring_own_errors
from .. import blobs
from ..pickler import Hasher, PickleOptions, serialize
from . import array_data


def summary(value: Any) -> str:
    """Equal for equal values, most of the time, on whichever device they are. Empty if it would cost too much."""
    gpu_bytes = 0

    def to_host(storage: Any) -> Any:
        nonlocal gpu_bytes
        if (gpu_bytes := gpu_bytes + storage.nbytes()) > blobs.LARGE:
            raise OverflowError("too much to copy to the host")
        return storage.cpu()

    with ignoring_own_errors():
        if array_data.is_dense_tensor(value):
            state = array_data.state_of(value, Hasher(), on_device=True)
            return f"{type(value)} {state.layout} {state.digest and int(state.digest)}"
        return Hasher().of_serialized(serialize(value, PickleOptions(to_host=to_host)))
    return ""
