"""From the user's options to a running group, and its end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Any

from ... import _settings
from ..._process import crashes
from ..._protocol import event_loop
from ..._protocol import messages as m
from ...distributed import DEVICE_VARIABLE, visible_gpus
from ...errors import NbddpError, RankDied
from .. import error_report
from ..outcome import Outcome
from ..rank_group import RankGroup
from ..rank_handle import RankHandle
from ..request import PendingRequest, RequestOptions
from ..states import GroupState, RankState
from ..variables.name_rules import Ranks
from ..view import View
from . import fork_client
from .host_options import HostOptions, choose_hosts
from .hosts import EXIT_LAG_SECONDS, Hosts, LocalHost
from .node import NodeUnreachable, check
from .placement import Devices, Placement, check_rank_count, place
from .remote import RemoteHosts

_EXIT_SECONDS = 10.0
_NCCL_ADVICE = (
    "If NCCL hangs here, the usual cause is peer-to-peer access that does not work, as on many consumer cards. "
    "Interrupt, run `%env NCCL_P2P_DISABLE=1`, and start again. `%env NCCL_DEBUG=INFO` makes it say what it does."
)


class _DeviceUnusable(NbddpError):
    """A rank cannot use its GPU."""


def choose_where(nprocs: int | None, devices: Devices, backend: str | None, **others: Any) -> Placement | HostOptions:
    """Refuses bad options before anything starts. `others` are those for several machines."""
    if DEVICE_VARIABLE in os.environ:
        raise NbddpError("Ranks cannot start ranks of their own. Call this in an ordinary cell.")
    _settings.debug()
    if options := choose_hosts(nprocs, devices, backend, **others):
        return options
    check_rank_count(nprocs)
    if _settings.start_method() == "template" and "torch" not in sys.modules:
        fork_client.warm()  # Its imports then run beside the kernel's.
    import torch

    if not torch.distributed.is_available():
        raise NbddpError("This torch was built without torch.distributed, which ranks need. Install one from PyPI.")
    variable, visible = visible_gpus(os.environ, bool(torch.version.hip))
    # Until CUDA is in use, torch starts NVIDIA's management library for each count.
    gpus = 0 if isinstance(devices, str) and devices == "cpu" else torch.cuda.device_count()
    has_nccl = torch.distributed.is_nccl_available()
    return place(nprocs, devices, backend, gpu_count=gpus, visible=visible, variable=variable, has_nccl=has_nccl)


def start_group(where: Placement | HostOptions, view: View) -> RankGroup:
    """Returns once all ranks have connected to the kernel. `await_join` waits until they have to each other."""
    if isinstance(where, HostOptions):
        return _start(RemoteHosts(where), view)
    forks = _settings.start_method() == "template"
    try:
        return _start(LocalHost(where, forks), view)
    except _DeviceUnusable:
        if not forks:
            raise
    # Something that the fork server imported has touched CUDA.
    return _start(LocalHost(where, forks=False), view)


def await_join(group: RankGroup, view: View) -> None:
    """If that has failed, the ranks are ended at once, since they may be where nothing else can stop them."""
    with group.updates.uninterrupted():
        outcome = group.updates.wait(group.joining, view, group.interrupt)
        if not outcome.ok:
            close_group(group, gently=False)
            raise error_report.error_for(outcome, group.name)
    for line in outcome.lines:
        view.note(line)


def respawn(group: RankGroup, ranks: Ranks, view: View) -> None:
    """End these ranks if they live, and wait until new processes have connected in their place."""
    old = [group.ranks[rank] for rank in ranks]

    def have_ended() -> bool:
        check(each.node for each in old if each.node)
        for each in old:  # Again and again, since one that is still starting has no process to end.
            event_loop.call(each.kill)
        return all(each.has_exited.is_set() for each in old)

    group.newcomers |= ranks
    group.updates.show_until(have_ended, view)
    crashes.mark()
    with contextlib.closing(group.hosts.listen(group.on_first_message)):
        with group.updates.uninterrupted():
            for each in old:
                each.disconnect()
                group.ranks[each.rank] = RankHandle(each.rank, group.hosts, group.on_rank_event)
            group.hosts.respawn(ranks)
        since = time.monotonic()
        group.updates.show_until(lambda: _have_started(group, view, time.monotonic() - since), view)
    view.status("")


def close_group(group: RankGroup, gently: bool = True) -> None:
    """`gently` lets idle ranks flush their files and run their exit handlers. If it is cut short, call it again."""
    if event_loop.is_current():  # A Group that is collected is closed in whichever thread that happens.
        threading.Thread(target=close_group, args=(group, gently), name="nbddp-close", daemon=True).start()
    elif group.owner == os.getpid():
        try:
            event_loop.call(group.enter, GroupState.CLOSED)
            event_loop.submit(group.tell_request(NbddpError("This group was closed."))).result()
            group.hosts.prepare_for_exit()
            idle = [each for each in group.ranks if each.state is RankState.IDLE and each.quiet < EXIT_LAG_SECONDS]
            deadline = time.monotonic() + _EXIT_SECONDS
            for handle in idle if gently else ():
                handle.post(m.Stop())
            for handle in idle if gently else ():
                handle.has_exited.wait(deadline - time.monotonic())
        finally:
            if group.is_closed:
                group.hosts.close([each.has_exited for each in group.ranks if each.pid])
                for handle in group.ranks:
                    handle.disconnect()


def _start(hosts: Hosts, view: View) -> RankGroup:
    group = RankGroup(hosts)
    try:
        with contextlib.closing(hosts.listen(group.on_first_message)):
            hosts.prepare(view)
            group.ranks = [RankHandle(rank, hosts, group.on_rank_event) for rank in range(hosts.placement.size)]
            hosts.start(lambda rank, news: group.ranks[rank].on_process(news))
            crashes.mark()
            since = time.monotonic()
            group.updates.show_until(lambda: _have_started(group, view, time.monotonic() - since), view)
            # In here, since closing the listener waits for the loop. So the jobs are out before this thread is busy.
            group.joining = event_loop.submit(_join(group))
        return group
    except BaseException as error:
        close_group(group, gently=False)
        if isinstance(error, NodeUnreachable):
            raise NbddpError(f"The ranks could not be started. {error}") from None
        raise


def _have_started(group: RankGroup, view: View, seconds: float) -> bool:
    ready = len(group.in_state(RankState.IDLE))  # First, so that no rank counts whose Hello was not looked at.
    for each in group.ranks:
        if end := each.exit:
            when = "as it started" if group.state is GroupState.STARTING or each.rank in group.newcomers else "too"
            raise RankDied("\n".join([f"{end.line(each.rank)} {when}.", *end.details]), each.rank, end.exitcode)
        if each.hello and each.hello.device_error:
            raise _DeviceUnusable(f"{group.name([each.rank])} cannot use its GPU: {each.hello.device_error}")
    group.hosts.while_starting(view, ready, seconds)
    return ready == len(group.ranks)


async def _join(group: RankGroup) -> Outcome:
    backend = group.hosts.placement.backend
    jobs = dict.fromkeys(range(len(group.ranks)), m.Join(group.hosts.store_port, backend))
    options = RequestOptions(doing="Connecting the ranks", advice=_NCCL_ADVICE * (backend == "nccl"))
    if (outcome := await PendingRequest(group, jobs, options).run()).ok:
        group.enter(GroupState.READY)
    return outcome
