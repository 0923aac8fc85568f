"""The last step of a replacement, on all ranks: loaders' positions, checkpoints, and the shards that were lost."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ..._fail_soft import fail_soft
from ..._introspect import reach
from ..._protocol.messages import Resume
from . import holdings, lost_shards

# Between an Import and its Resume. For each registered object: its folder and name, itself, and whether the sender
# had it in a variable.
_arrived: list[tuple[Any, Any, bool]] = []


def registered_checkpoints() -> bytes:
    with fail_soft("carry nbddp.checkpoint over, so call it again"):
        return bytes(_registration().describe()) if holdings.savers() else b""
    return b""


def registered_among(sent: Container[int]) -> list[tuple[Any, Any, bool]]:
    """For `note_arrival`. It adds the dicts and lists that only a checkpoint holds, as in `config={"lr": lr}`."""
    found, held = [], _held_by_variables() if holdings.savers() else set()
    for saver in holdings.savers():
        for name, obj in saver.objects().items():
            if id(obj) in sent:
                wrapper = saver.registered[name].wrapper()
                found.append(
                    ((saver.folder, name), wrapper if wrapper is not None and id(wrapper) in sent else obj, True)
                )
            elif id(obj) not in held and type(obj) in (dict, list):
                found.append(((saver.folder, name), obj, False))
    return found


def note_arrival(registered: list[tuple[Any, Any, bool]]) -> None:
    _arrived.extend(registered)


def resume(job: Resume) -> list[str]:
    """Returns lines for the user."""
    lines, held = holdings.resume(job.positions), _held_by_variables() if _arrived else set()
    # What was sent for other ranks' variables has been loaded too.
    inherited = {key: obj for key, obj, was_held in _arrived if id(obj) in held or not was_held}
    _arrived.clear()
    if job.lost_shards:
        lost_shards.mark()
    if job.checkpoints:
        lines += _registration().take_over(job.checkpoints, inherited)
        if job.lost_shards:
            lines += _registration().restore_spoiled()
    return lines + (lost_shards.still_lost() if job.lost_shards else [])


def _held_by_variables() -> set[int]:
    return set(map(id, reach.reachable(holdings.variables().values())))


def _registration() -> Any:
    from ..._checkpoint import registration

    return registration
