"""The patches by which nbddp notices that NumPy's or `random`'s global generator was seeded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from .registry import Feature

_FEATURES = {
    module: Feature(
        f"noticing {module}.seed",
        f"`{module}.seed` in the kernel does not restart the ranks' streams. `torch.manual_seed` does.",
        patches=[f"{module}:seed"],
    )
    for module in ("random", "numpy.random")
}

_callback: Callable[[str, tuple[Any, ...]], None] | None = None
_patched: set[str] = set()


def on_each_seeding(callback: Callable[[str, tuple[Any, ...]], None]) -> None:
    """`callback` gets "numpy" or "random", and the arguments. This does not import NumPy."""
    global _callback
    if _callback is None:
        import wrapt

        _callback = callback
        for name in _FEATURES:
            wrapt.register_post_import_hook(functools.partial(_patch, name), name)


def stop() -> None:
    global _callback
    _callback = None
    _patched.clear()
    for feature in _FEATURES.values():
        feature.unpatch()


def _patch(name: str, _: object) -> None:
    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def seed(*args: object, **kwargs: object) -> None:
            stock(*args, **kwargs)
            if _callback:
                _callback(name.partition(".")[0], (*args, *kwargs.values()))

        # Where pickle finds it, as a `worker_init_fn` for example.
        seed.__module__, seed.__qualname__ = name, "seed"
        return seed

    # numba knows these functions by identity, from its first compilation on.
    if _callback and name not in _patched and "numba.cpython.randomimpl" not in sys.modules:
        _patched.add(name)
        _FEATURES[name].patch(f"{name}:seed", wrap)
