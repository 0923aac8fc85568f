"""From the user's options to a running group."""

from __future__ import annotations

import os
from typing import Any

from ... import _settings
from ..._process import crashes
from ...distributed import DEVICE_VARIABLE, visible_gpus
from ...errors import NbddpError
from ..controller import Controller, DeviceUnusable
from ..view import View
from . import fork_client
from .host_options import HostOptions, choose_hosts, with_ranks
from .local import LocalHost
from .placement import Devices, Placement, place
from .remote import RemoteHosts


def choose_where(nprocs: int | None, devices: Devices, backend: str | None, **others: Any) -> Placement | HostOptions:
    """Refuses bad options before anything starts. `others` are those for several machines."""
    if DEVICE_VARIABLE in os.environ:
        raise NbddpError("Ranks cannot start ranks of their own. Call this in an ordinary cell.")
    _settings.debug()
    if options := choose_hosts(**others):
        return with_ranks(options, nprocs, devices, backend)
    place(nprocs, "cpu", None, gpu_count=0, visible=None)
    if _settings.start_method() == "template":
        fork_client.warm()  # Its imports then run beside the kernel's.
    import torch

    if not torch.distributed.is_available():
        raise NbddpError("This torch was built without torch.distributed, which ranks need. Install one from PyPI.")
    variable, visible = visible_gpus(os.environ, bool(torch.version.hip))
    gpus, has_nccl = torch.cuda.device_count(), torch.distributed.is_nccl_available()
    return place(nprocs, devices, backend, gpu_count=gpus, visible=visible, variable=variable, has_nccl=has_nccl)


def start_group(where: Placement | HostOptions, view: View, lasting: bool) -> Controller:
    crashes.mark()
    if isinstance(where, HostOptions):
        return Controller(RemoteHosts(where), view, lasting=lasting)
    forks = _settings.start_method() == "template"
    try:
        return Controller(LocalHost(where, forks), view, lasting=lasting)
    except DeviceUnusable:
        if not forks:
            raise
    # Something that the fork server imported has touched CUDA.
    return Controller(LocalHost(where, forks=False), view, lasting=lasting)
