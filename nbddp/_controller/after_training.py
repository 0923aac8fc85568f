"""What follows a request that has trained: its last checkpoint, and after a stop, how to go on.

The ranks cannot save by themselves, since one that waited for the others at its end would hide a deadlock.
"""

from __future__ import annotations

from .._protocol import messages as m
from . import recovery_request
from .outcome import Outcome, StopReason
from .rank_group import RankGroup
from .request import PendingRequest, RequestOptions
from .states import GroupState


async def finish(group: RankGroup, outcome: Outcome, recovers: bool) -> Outcome:
    """After the recovery, if there was one. Returns the outcome to report."""
    is_sound = group.is_whole and group.state is GroupState.READY and (recovers or outcome.ok or outcome.at_boundary)
    if is_sound and outcome.stopped is StopReason.INTERRUPT:
        advice = {done.how_to_resume for done in outcome.done.values()}
        outcome.aftermath += advice.pop() if len(advice) == 1 else ()
    if not is_sound or not any(done.unsaved for done in outcome.done.values()):
        return outcome
    jobs = dict.fromkeys(range(len(group.ranks)), m.SaveCheckpoints())
    saved = await PendingRequest(group, jobs, RequestOptions(doing="Writing the checkpoint")).run()
    if saved.stopped:
        saved.aftermath = await recovery_request.after_fault(group, saved) if recovers else []
        saved.aftermath.insert(0, "That was while the checkpoint was written, so it may be missing.")
    return saved if saved.stopped and (outcome.ok or saved.deaths) else outcome
