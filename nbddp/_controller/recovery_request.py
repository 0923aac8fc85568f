"""The kernel's part in recovery, which runs on the event loop. The ranks' part is in `_rank/recovery/`.

A recovery that is interrupted or fails leaves the group FAULTED, and the next cell runs it again.
"""

from __future__ import annotations

import re
from dataclasses import replace

from .._protocol import messages as m
from .._wording import counted, name_ranks
from . import error_report, health
from .outcome import Outcome, StopReason
from .rank_group import RankGroup
from .request import PendingRequest, RequestOptions
from .states import GroupState
from .stop import pause

# Without progress. Copying a large model may take longer.
_SECONDS = 120.0
_KEPT = "The ranks keep their variables."


async def after_fault(group: RankGroup, outcome: Outcome) -> list[str]:
    """Recover if that is needed and possible. Returns what became of the ranks, a line each."""
    if outcome.at_boundary and group.is_whole and not group.counts_differ:
        return ["All ranks stopped between the same two steps.", _KEPT]
    _note_fault(group, outcome)
    press = "second interrupt" if outcome.stopped is StopReason.INTERRUPT else "interrupt"
    lines = [f"The {press} ended {name_ranks(outcome.killed)}."] if outcome.killed else []
    if outcome.missed_boundary:
        lines.append(f"The ranks reached no common step within {pause.SECONDS:g} s, and stopped where they were.")
    if undone := {rank: done.damage.undone for rank, done in outcome.done.items() if done.damage.undone}:
        lines.append(
            f"On {name_ranks(undone)}, {counted(max(undone.values()), 'step')} had been queued behind a collective "
            "that could not finish. That was undone, but your counters there are ahead, and a running loss is garbage."
        )
    lines += (await recover(group)).aftermath
    if exposed := [rank for rank, done in outcome.done.items() if done.damage.unprotected]:
        lines.append(
            f"On {name_ranks(exposed)}, not all could be copied before the abort. "
            "Averages of the model, and whatever else follows its steps there, may hold garbage."
        )
    return lines + (
        [*health.spoiled_lines(group), _KEPT] if group.is_whole and not group.fault else health.lines(group)
    )


async def recover(group: RankGroup) -> Outcome:
    """Have the ranks form their process groups again and resync their models, if all of them can."""
    return await reconnect(group) if group.fault and group.is_whole else Outcome(0)


async def reconnect(group: RankGroup, subgroups: tuple[m.Subgroup, ...] = ()) -> Outcome:
    """The group's newcomers join these `subgroups`."""
    fault = group.fault = group.fault or Outcome(next(group.serials))
    # DistributedDataParallel notices unused parameters a step late, after a step on unreduced gradients.
    unreduced = any("Expected to have finished reduction" in each.headline for each in fault.failures.values())
    lacks_memory = bool(group.trouble) or _ran_out_of_memory(fault)
    job = m.Recover(next(group.serials), fault.serial, unreduced, group.newcomers, subgroups, lacks_memory)
    jobs = dict.fromkeys(range(len(group.ranks)), job)
    group.enter(GroupState.FAULTED)
    group.enter(GroupState.RECOVERING)
    try:
        options = RequestOptions(_SECONDS, restarts_timeout=True, doing="Reconnecting the ranks")
        outcome = await PendingRequest(group, jobs, options).run()
    except Exception:
        group.enter(GroupState.FAULTED)
        raise
    if outcome.ok and all(each.is_usable for each in group.ranks):
        group.fault, group.trouble, outcome.aftermath = None, "", outcome.lines
        group.enter(GroupState.READY)
        return outcome
    _note_fault(group, outcome)
    if outcome.stopped is StopReason.INTERRUPT:
        group.trouble = "The interrupt came while the ranks were reconnecting. The next cell finishes that."
    elif not (outcome.ok or outcome.deaths or outcome.stopped in (StopReason.SILENCE, StopReason.PARTITION)):
        reason = error_report.summary(outcome, group.name)
        group.trouble = f"The process group could not be formed again: {reason}. The next cell tries once more."
        if _ran_out_of_memory(outcome) and not lacks_memory and group.is_whole:
            return await reconnect(group, subgroups)
    return outcome


def _ran_out_of_memory(outcome: Outcome) -> bool:
    return any(
        re.search("MemoryError|out of memory|allocate memory", each.headline) for each in outcome.failures.values()
    )


def _note_fault(group: RankGroup, outcome: Outcome) -> None:
    # The ranks' record of their steps is that of the first request that went wrong.
    first = group.fault or outcome
    group.fault = replace(outcome, serial=first.serial, done=first.done, silent=first.silent | outcome.silent)
    group.enter(GroupState.FAULTED)
    if outcome.beyond_release:
        ranks = name_ranks(outcome.beyond_release)
        group.trouble = f"On macOS and Windows nothing can end a wait in gloo, so {ranks} will stay in it."
