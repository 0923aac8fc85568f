"""The one error for a request that went wrong: the earliest failure, with the rest folded in."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import tblib

from .._introspect import notebook
from .._protocol.messages import Failure
from .._serialization import results
from .._wording import counted, name_ranks
from ..errors import RankDied, RankError, RankTimeout, SendError
from .crew import ProcessExit
from .outcome import Outcome
from .stop_button import interrupt

_MOST_OTHERS = 3


def undone_steps(outcome: Outcome) -> list[str]:
    """A line on the steps that an abort released, if any were taken back."""
    undone = {rank: done.damage.undone for rank, done in outcome.done.items() if done.damage.undone}
    if not undone:
        return []
    return [
        f"On {name_ranks(undone)}, {counted(max(undone.values()), 'step')} had been queued behind a collective that "
        "could not finish. That was undone, but your counters there are ahead, and a running loss is garbage."
    ]


def skipped_reduction(outcome: Outcome) -> bool:
    """DistributedDataParallel notices unused parameters a step late, after a step on unreduced gradients."""
    failures = [done.failure for done in outcome.done.values() if done.failure]
    return any("Expected to have finished reduction" in failure.headline for failure in failures)


def error_for(
    outcome: Outcome,
    timeout: float | None,
    afterword: Sequence[str],
    unsent: Mapping[str, str],
    name: Callable[[Iterable[int]], str] = name_ranks,
) -> BaseException:
    """`afterword` says what became of the ranks. `unsent` has the reasons why names were not sent."""
    failures = {rank: done.failure for rank, done in sorted(outcome.done.items()) if done.failure}
    own = {rank: failure for rank, failure in failures.items() if failure.kind in ("own", "send")}
    dead = _death_lines(outcome.deaths)
    if outcome.stopped == "interrupt":
        return interrupt(*dead, *afterword)
    if outcome.stopped in ("timeout", "exceeded", "deadlock"):
        first = f"the ranks did not finish within {timeout or 0:g} s."
        if outcome.stopped == "exceeded":
            first = f"a collective did not finish within its process group's timeout of {outcome.limit:g} s."
        if outcome.stopped == "deadlock":
            first = "the ranks are in a deadlock. Every rank must make the same collective calls, in the same order."
        places = [f"  {line}" for line in outcome.places]
        return RankTimeout("\n".join([first, *places, *dead, *afterword]), outcome.culprit)

    if outcome.stopped == "rift":
        return RankTimeout("\n".join(["the network between the nodes is down.", *dead, *afterword]), outcome.culprit)
    if outcome.silent and not own and not outcome.deaths:
        lines = [f"{name(outcome.silent)} stopped answering.", *_others(failures, own, set()), *afterword]
        return RankTimeout("\n".join(lines), min(outcome.silent))

    # A broken connection is only the cause if nothing else is.
    causes = own or ({} if outcome.deaths else failures)
    earliest = min(causes.values(), key=lambda failure: failure.when, default=None)
    if outcome.deaths:
        rank, death = min(outcome.deaths.items(), key=lambda item: (item[1].when, item[0]))
        if earliest is None or death.when < earliest.when:
            first, *others = _death_lines({rank: death} | outcome.deaths)
            lines = [first, *death.details, *others, *_others(failures, own, set())]
            return RankDied("\n".join([*lines, *afterword]), rank, death.exitcode)
    assert earliest
    if earliest.kind == "send":
        return SendError(earliest.headline)
    same = {rank for rank, failure in causes.items() if _looks(failure) == _looks(earliest)}
    first, _, more = earliest.headline.partition("\n")
    lines = [f"{name(same)} raised {first}", earliest.traceback, more.strip("\n"), _hint(first, unsent)]
    error = RankError("\n".join(filter(None, [*lines, *dead, *_others(failures, own, same), *afterword])), min(same))
    error.__cause__ = _exception(causes[min(same)])
    return error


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


def _hint(headline: str, unsent: Mapping[str, str]) -> str:
    found = re.match(r"NameError: name '(\w+)' is not defined", headline)
    if not found or notebook.lookup(found[1]) is notebook.MISSING:
        return ""
    return unsent.get(found[1]) or f"The kernel has a `{found[1]}`. To send it, use `%%ddp -i {found[1]}`."


def _exception(failure: Failure) -> BaseException:
    error: BaseException = Exception(failure.headline)
    if failure.exception:
        with contextlib.suppress(Exception):
            error = results.unpack_result(failure.exception)[0]
    return error.with_traceback(tblib.Traceback.from_dict(failure.frames).as_traceback() if failure.frames else None)
