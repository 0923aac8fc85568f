"""The one error for a request that went wrong: the earliest failure, with the rest folded in."""

from __future__ import annotations

import contextlib
import pickle
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import tblib

from .._introspect import notebook
from .._protocol.messages import Failure
from .._serialization import return_values
from .._wording import name_ranks
from ..errors import NbddpError, RankDied, RankError, RankTimeout, SendError, attributes_of, new_error, rank_error
from .outcome import Outcome, StopReason
from .rank_handle import ProcessExit
from .stop_button import interrupt

_MOST_OTHERS = 3
_FIRST_LINES = {
    StopReason.TIMEOUT: "the ranks did not finish within {:g} s.",
    StopReason.COLLECTIVE_TIMEOUT: "a collective did not finish within its process group's timeout of {:g} s.",
    StopReason.DEADLOCK: (
        "the ranks are in a deadlock. Every rank must make the same collective calls, in the same order."
    ),
    StopReason.PARTITION: "the network between the nodes is down.",
}


def error_for(
    outcome: Outcome,
    name: Callable[[Iterable[int]], str],
    unsent: Mapping[str, str] | None = None,
    why_absent: Callable[[str, Iterable[int]], str] = lambda name, ranks: "",
) -> BaseException:
    """`name` names ranks, and `unsent` has the reasons why variables were not sent."""
    failures, aftermath = outcome.failures, outcome.aftermath
    own = {rank: failure for rank, failure in failures.items() if failure.kind in ("own", "send")}
    dead = _death_lines(outcome.deaths)
    if outcome.stopped is StopReason.INTERRUPT:
        return interrupt(*dead, *aftermath)
    if outcome.stopped is StopReason.NESTED_FAULT:
        first = "The background run has ended, since a command that ran between its steps broke the process group."
        return NbddpError("\n".join([first, *dead, *aftermath]))
    if outcome.stopped in _FIRST_LINES:
        lines = [_FIRST_LINES[outcome.stopped].format(outcome.limit), *(f"  {line}" for line in outcome.places)]
        return RankTimeout("\n".join([*lines, *dead, *aftermath]), outcome.culprit)
    if outcome.silent and not own and not outcome.deaths:
        lines = [f"{name(outcome.silent)} stopped answering.", *_others(failures, own, set()), *aftermath]
        return RankTimeout("\n".join(lines), min(outcome.silent))

    # A broken connection is only the cause if nothing else is.
    causes = own or ({} if outcome.deaths else failures)
    earliest = min(causes.values(), key=lambda failure: failure.when, default=None)
    if outcome.deaths:
        rank, death = min(outcome.deaths.items(), key=lambda item: (item[1].when, item[0]))
        if earliest is None or death.when < earliest.when:
            first, *others = _death_lines({rank: death} | outcome.deaths)
            lines = [first, *death.details, *others, *_others(failures, own, set())]
            return RankDied("\n".join([*lines, *aftermath]), rank, death.exitcode)
    assert earliest
    if earliest.kind == "send":
        return SendError(earliest.headline)
    same = {rank for rank, failure in causes.items() if _looks(failure) == _looks(earliest)}
    first, _, more = earliest.headline.partition("\n")
    undefined = re.match(r"NameError: name '(\w+)' is not defined", first)
    hint = (why_absent(undefined[1], same) or _hint(undefined[1], unsent or {})) if undefined else ""
    lines = [f"{name(same)} raised {first}", earliest.traceback, more.strip("\n"), hint]
    message = "\n".join(filter(None, [*lines, *dead, *_others(failures, own, same), *aftermath]))
    return _raised_in(min(same), causes[min(same)], message)


def summary(outcome: Outcome, name: Callable[[Iterable[int]], str]) -> str:
    """The error's first line. It loads no exception, which could run the user's code."""
    done = {
        rank: replace(each, failure=each.failure and replace(each.failure, exception=None))
        for rank, each in outcome.done.items()
    }
    return str(error_for(replace(outcome, done=done), name)).partition("\n")[0].rstrip(".")


def _death_lines(deaths: Mapping[int, ProcessExit]) -> list[str]:
    """A line for each rank, but only one for all the ranks of a node that was lost."""

    def line(rank: int, death: ProcessExit) -> str:
        if not death.with_node:
            return f"{death.line(rank)}."
        together = [other for other, theirs in deaths.items() if theirs.with_node and theirs.host == death.host]
        return f"the node {death.host} was lost, and {name_ranks(together)} with it."

    return list(dict.fromkeys(line(rank, death) for rank, death in deaths.items()))


def _looks(failure: Failure) -> tuple[str, str]:
    return failure.headline, failure.traceback


def _others(failures: Mapping[int, Failure], own: Mapping[int, Failure], shown: set[int]) -> list[str]:
    different: dict[str, list[int]] = {}
    for rank in sorted(own.keys() - shown):
        different.setdefault(own[rank].headline.partition("\n")[0], []).append(rank)
    lines = [f"Later, {name_ranks(ranks)} raised {line}" for line, ranks in different.items()]
    if len(lines) > _MOST_OTHERS:
        lines[_MOST_OTHERS:] = [f"There were {len(lines) - _MOST_OTHERS} more errors."]
    if followed := failures.keys() - own.keys() - shown:
        lines.append(f"This stopped {name_ranks(followed)}.")
    return lines


def _hint(name: str, unsent: Mapping[str, str]) -> str:
    if notebook.lookup(name) is notebook.MISSING:
        return ""
    return unsent.get(name) or f"The kernel has a `{name}`. To send it, use `%%ddp -i {name}`."


def _raised_in(rank: int, failure: Failure, message: str) -> RankError:
    cause: BaseException = Exception(failure.headline)
    error = rank_error(message, rank, cause)
    if failure.exception:
        with contextlib.suppress(Exception):
            loaded = _load(*return_values.unpack_result(failure.exception)[0])
            error = rank_error(message, rank, loaded)
            # Without all of its attributes it may fail when it is shown, and so would any traceback that leads to it.
            traceback.format_exception_only(loaded)
            cause = loaded
    frames = tblib.Traceback.from_dict(failure.frames).as_traceback() if failure.frames else None
    error.__cause__ = BaseException.with_traceback(cause, frames)
    return error


def _load(kind: Any, args: tuple[Any, ...], plain: dict[str, Any], whole: bytes) -> BaseException:
    """From what `_rank/failures.py` sends: the exception itself if it loads, and else one with its plain values."""
    try:
        error: BaseException = return_values.unpack_result(pickle.loads(whole))[0]
    except Exception:
        error = new_error(kind, args)
    # Pickle leaves out slots, such as an AttributeError's `name`.
    has = attributes_of(error)
    for name, value in plain.items() if type(error) is kind else ():
        if name not in has or (has[name] is None and value is not None):
            with contextlib.suppress(Exception):  # A property.
                BaseException.__setattr__(error, name, value)
    return error
