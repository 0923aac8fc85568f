"""Reducers for NumPy arrays. Plain contiguous ones need nothing here: pickle hands out their buffers."""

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
    # NumPy would copy these into the pickle itself, and each process would then hold its own.
    is_large_view = type(array) is np.ndarray and array.nbytes >= LARGE and not array.flags.forc
    if (is_large_view or type(array) is np.memmap) and not array.dtype.hasobject:
        return tuple(contiguous(array).__reduce_ex__(5))
    return None


def contiguous(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.asarray(array) if array.flags.forc else np.ascontiguousarray(array)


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
    path = os.fspath(root.filename or "")
    if root.mode == "c" or not os.path.exists(path) or not receivers.current().shares_file(path):
        return None
    whole = (path, "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    start = array.ctypes.data - root.ctypes.data
    return _reopen, (whole, start, array.shape, array.dtype, array.strides, type(array) is np.memmap)


def _reopen(whole: tuple[str, Any, int, int], start: int, shape: Any, dtype: Any, strides: Any, typed: bool) -> Any:
    filename, mode, offset, size = whole
    root: Any = np.memmap(filename, np.uint8, mode, offset, (size,))
    view: Any = np.ndarray.__new__(np.memmap if typed else np.ndarray, shape, dtype, root, start, strides)
    if typed:
        vars(view).update(vars(root))
    return view
