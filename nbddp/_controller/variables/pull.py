"""Bring the ranks' values into the kernel."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._introspect import notebook
from ..._protocol.messages import Done, Fetch, Fetched
from ..._serialization import results
from ..._wording import listing
from ...errors import NbddpError, SendError
from .. import error_report, health
from ..outcome import Outcome
from ..states import GroupState
from ..view import View
from .sync import Sync

if TYPE_CHECKING:
    from ..commands import Commands


def pull(commands: Commands, names: Sequence[str], rank: int | None, bind: bool, view: View) -> dict[str, Any]:
    """That rank's values, or lists by rank. With `bind`, they also become the kernel's variables."""
    values, reads = _fetch(commands, names, rank, view, bind=bind, required=True)
    # Classes and functions that were defined in the ranks are of no use without their globals.
    brought: list[str] = []
    while lacking := [name for name in sorted(reads - {*brought}) if _kernel_lacks(name, commands.variables)]:
        brought += lacking
        reads = set()
        for name in lacking:
            with contextlib.suppress(SendError):
                reads |= _fetch(commands, [name], rank or 0, view, bind=True, required=False)[1]
    if brought := [f"`{name}`" for name in brought if notebook.lookup(name) is not notebook.MISSING]:
        view.note(f"Also pulled {listing(brought)}, which code that was defined in the ranks needs.")
    return values


def _kernel_lacks(name: str, sync: Sync) -> bool:
    record = sync.ledger.records.get(name)
    if record is None or not (record.standing.own or record.standing.copies):
        return False
    value = notebook.lookup(name)
    # A class that an earlier pull brought is out of date once the ranks have defined it again.
    outdated = isinstance(value, type) and name in sync.reassigned_since_pull
    return (value is notebook.MISSING and not hasattr(builtins, name)) or outdated


def _fetch(
    commands: Commands, names: Sequence[str], rank: int | None, view: View, *, bind: bool, required: bool
) -> tuple[dict[str, Any], set[str]]:
    group, sync = commands.group, commands.variables
    everyone = list(range(len(group.ranks)))
    givers = everyone if rank is None else [rank]
    for each in givers:
        health.require_reachable(group, each)
    sync.ledger.notice()
    is_whole = group.is_whole and group.state is GroupState.READY
    version = sync.new_version() if bind and rank is not None and is_whole else None
    # The others walk through their values too: sharded tensors need them, and later sends refer to them.
    helpers = everyone if is_whole else givers
    shared = sync.ledger.shared_names()
    jobs = {each: Fetch(tuple(names), version, each in givers, shared) for each in helpers}
    answers = commands.ask(jobs, view, independent=True, doing=f"Pulling {listing(f'`{name}`' for name in names)}")
    fetched = {each: _checked(commands, each, answers, names if required else ()) for each in givers}
    reads = {name for each in fetched.values() for name in each.reads}
    loaded = [_load(each, names) for each in fetched.values()]
    if rank is None:
        values: dict[str, Any] = {name: [each[name] for each, _ in loaded] for name in names}
        absent, tokens = {}, {}
    else:
        values, objects = loaded[0]
        others: dict[int, Fetched] = {each: done.value for each, done in answers.items() if done.value}
        absent = {name: frozenset(each for each in others if name in others[each].absent) for name in values}
        alike = version and len(others) == len(answers) and len({each.shape for each in others.values()}) == 1
        tokens = {id(obj): (version, at) for at, obj in enumerate(objects)} if alike and version else {}
    if bind:
        with commands.uninterrupted():
            sync.pulled(values, tokens, absent)
    return values, reads


def _checked(commands: Commands, rank: int, answers: dict[int, Done], names: Sequence[str]) -> Fetched:
    done = answers[rank]
    if done.failure:
        raise error_report.error_for(Outcome(done.serial, {rank: done}), commands.group.name)
    fetched: Fetched = done.value
    for name in fetched.absent.intersection(names):
        have = [each for each in sorted(answers) if answers[each].value and name not in answers[each].value.absent]
        elsewhere = f" Rank {have[0]} has: use `--rank {have[0]}`." if have else ""
        raise NbddpError(f"rank {rank} has no variable `{name}`.{elsewhere}")
    return fetched


def _load(fetched: Fetched, names: Sequence[str]) -> tuple[dict[str, Any], list[Any]]:
    assert fetched.payload
    try:
        return results.unpack_result(fetched.payload)
    except Exception as error:
        what = listing(f"`{name}`" for name in names)
        raise SendError(
            f"{what} could not be loaded in the kernel: {type(error).__name__}: {error}\nThe ranks still have it."
        ) from error
