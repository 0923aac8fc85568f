"""How NumPy arrays travel. Plain contiguous ones need nothing here: pickle hands out their buffers."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from . import receivers
from .blobs import LARGE
from .functions import Reduction


def reduce_array(array: np.ndarray[Any, Any]) -> Reduction | None:
    if reopened := reduce_memmap(array):
        return reopened
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
        return None
    # NumPy would copy these into the pickle itself, and each process would then hold its own.
    if type(array) is np.memmap or (array.nbytes >= LARGE and not array.flags.forc):
        plain = np.asarray(array) if array.flags.forc else np.ascontiguousarray(array)
        return tuple(plain.__reduce_ex__(5))
    return None


def reduce_memmap(array: np.ndarray[Any, Any]) -> Reduction | None:
    """Reduce a memmap, or any view of one, to its place in the file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if type(array) not in (np.ndarray, np.memmap) or not array.size:
        return None
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    # Changes to a map in mode "c" are not in the file.
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None
    if not receivers.current().shares_file(os.fspath(root.filename)):
        return None
    whole = (os.fspath(root.filename), "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    start = array.ctypes.data - root.ctypes.data
    return _reopen, (whole, start, array.shape, array.dtype, array.strides, type(array) is np.memmap)


def from_memory(memory: memoryview, start: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, memory, start, strides)


def _reopen(whole: tuple[str, Any, int, int], start: int, shape: Any, dtype: Any, strides: Any, typed: bool) -> Any:
    filename, mode, offset, size = whole
    root: Any = np.memmap(filename, np.uint8, mode, offset, (size,))
    view: Any = np.ndarray.__new__(np.memmap if typed else np.ndarray, shape, dtype, root, start, strides)
    if typed:
        vars(view).update(vars(root))
    return view
