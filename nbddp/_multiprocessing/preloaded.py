"""What multiprocessing's forkserver imports, so that its children need not each import torch.

It is Linux's default from Python 3.14 on. For a script it imports `__main__`, and with that torch. A notebook
has no file to import, so each worker would spend seconds on torch in each epoch.
"""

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
