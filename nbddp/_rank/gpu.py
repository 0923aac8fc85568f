"""This rank's GPU: whether it is busy or unusable, and waiting for it. All of it is a no-op on the CPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import distributed
from .._compat import torch_training


def is_busy() -> bool:
    """From any thread, and without a wait."""
    return _is_idle() is False


def is_lost() -> bool:
    """Whether a fatal CUDA error has occurred. Each library words those its own way, but after one every call fails."""
    return _is_idle() is None


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def free_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def wait_before_saving(prepare: Callable[[object], None]) -> None:
    """Have `torch.save` and copies of storages wait for the GPU first. `prepare` then gets what is to be saved.

    Their own wait holds the GIL, so that behind a stuck collective no thread could release them. And `torch.save`
    would by then have emptied the last good checkpoint.
    """
    if distributed.device().type != "cuda" or not torch_training.SAVING.is_on:
        return
    stock_save, stock_copy = torch.save, torch.UntypedStorage.copy_

    @functools.wraps(stock_save)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        # A thread that writes a checkpoint in the background should not wait for the training.
        if torch.cuda.is_initialized() and threading.current_thread() is threading.main_thread() and not is_lost():
            torch.cuda.current_stream().synchronize()
        prepare(obj)
        stock_save(obj, *args, **kwargs)

    @functools.wraps(stock_copy)
    def copy_(storage: Any, src: Any, non_blocking: bool | None = None) -> Any:
        if not non_blocking and storage.is_cuda != src.is_cuda:
            torch.cuda.current_stream((storage if storage.is_cuda else src).device).synchronize()
        return stock_copy(storage, src, bool(non_blocking))

    torch_training.SAVING.patch("torch:save", lambda _: save)
    torch_training.SAVING.patch("torch.serialization:save", lambda _: save)
    torch_training.SAVING.patch("torch:UntypedStorage.copy_", lambda _: copy_)


def _is_idle() -> bool | None:
    if not torch.cuda.is_initialized() or (device := distributed.device()).type != "cuda":
        return True
    try:
        return bool(torch.cuda.default_stream(device).query())
    except RuntimeError as error:
        # Another thread is capturing a CUDA graph.
        return True if "captur" in str(error) else None
