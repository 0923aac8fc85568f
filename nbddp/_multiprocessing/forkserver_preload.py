"""Have multiprocessing's fork server import torch once.

It is Linux's default from Python 3.14 on. For a script it imports `__main__`, and with that torch. A notebook
has no file to import, so each worker would spend seconds on torch in each epoch.
"""

from __future__ import annotations

import multiprocessing
import os
import site
import sys

from .._introspect import notebook

_DEFAULT = ["__main__"]
_OURS = ["__main__", "nbddp._multiprocessing.preloaded"]


def preload_torch() -> None:
    """As a child is being started. A list of the user's stays, and a server that already runs is not affected."""
    if sys.platform == "linux" and _preloads() == _DEFAULT and "__file__" not in notebook.namespace() and _has_torch():
        multiprocessing.set_forkserver_preload(_OURS)


def restore() -> None:
    if _preloads() == _OURS:
        multiprocessing.set_forkserver_preload(_DEFAULT)


def _preloads() -> object:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_preload_modules", None)


def _has_torch() -> bool:
    """Whether it is in use, and from where the server would get it too. Not every Python passes on `sys.path`."""
    file = getattr(sys.modules.get("torch"), "__file__", None) or ""
    return os.path.dirname(os.path.dirname(file)) in (*site.getsitepackages(), site.getusersitepackages())
