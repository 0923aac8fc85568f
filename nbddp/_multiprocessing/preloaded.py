"""What multiprocessing's fork server imports, so that its forks need not each import torch."""

from __future__ import annotations

import gc

from .._process.fork_hooks import in_each_fork

gc.disable()
try:
    import numpy.random
    import torch
finally:
    gc.freeze()
    gc.enable()


def _reseed() -> None:
    """A process that imported them itself would have had seeds of its own."""
    numpy.random.seed()
    torch.default_generator.seed()


in_each_fork(_reseed)
