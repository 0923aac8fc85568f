"""The runs that this process keeps, by number and name, and which of them is "the latest"."""

from __future__ import annotations

import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from ..._fail_soft import fail_soft
from ..._introspect import cell_sources
from ..._process.fork_hooks import in_each_fork
from ..._wording import size, some
from ...errors import OptionError
from ..guard import Guard
from ..reports import RunSnapshot
from .run import Run
from .transcript import Transcript

MOST_BYTES, MOST_RUNS, MOST_OVERLAID = 256 * 2**20, 200, 3
# A cell that has printed for so long is worth keeping for that alone, in case its page was reloaded.
_LONG_SECONDS = 60.0
_MOST_CHARACTERS = 60


class KeptRun:
    """A run with its output and its ending. It holds only numbers and text, and none of the user's objects."""

    def __init__(
        self, run: Run, name: str | None = None, *, in_background: bool = False, transcript: Transcript | None = None
    ) -> None:
        self.run, self.name, self.in_background = run, name, in_background
        self.transcript = transcript or Transcript()
        # From the moment when it turns out to be worth keeping.
        self.number: int | None = None
        self.state = "running"  # Then "done", "stopped" or "failed".
        self.error = ""
        self.started_at = time.time()
        self.has_worked = self.is_trimmed = False
        # When it last became the latest, and the latest to log, by time.monotonic().
        self.latest_at = self.logged_at = self._started = time.monotonic()
        # While it runs in the background of a notebook: shows it, live, under the present cell too.
        self.show_live: Callable[[], None] | None = None
        self._final: tuple[RunSnapshot, float] | None = None
        self._guard = Guard("follow the run's progress")

    @property
    def label(self) -> str:
        return f"run {self.number}" + (f" ({self.name})" if self.name else "")

    @property
    def is_over(self) -> bool:
        return self.state != "running"

    @property
    def seconds(self) -> float:
        return self._final[1] if self._final else time.monotonic() - self._started

    @property
    def nbytes(self) -> int:
        return self.run.nbytes + self.transcript.nbytes + len(self.error)

    def snapshot(self) -> RunSnapshot:
        return self._final[0] if self._final else self._guard(self.run.snapshot) or RunSnapshot()

    def records(self) -> list[dict[str, Any]]:
        if self.is_trimmed and self.run.has_logged:
            raise OptionError(f"The records of {self.label} were dropped, {_why()}. `%ddp show` still has its curves.")
        self.run.examine()
        return self.run.records()

    def end(self, error: BaseException | None) -> None:
        self.show_live, self._final = None, (self.snapshot(), self.seconds)
        self.state = "stopped" if error is None and self.run.was_stopped else ending(error)
        with fail_soft("keep the run's error"):
            self.error = "" if error is None else error_text(error)

    def trim(self) -> None:
        """Keep only the dashboard and the error."""
        self.is_trimmed = True
        self.run.drop_records()
        self.transcript.clear()

    def is_worth_keeping(self) -> bool:
        if not self.has_worked:
            snapshot = self.snapshot()
            is_shown = self.run.has_logged or snapshot.sections or snapshot.findings
            self.has_worked = bool(is_shown or (self.run.has_doctor and self._guard(self._has_stepped)))
        is_long = self.seconds >= _LONG_SECONDS and self.transcript.nbytes > 0
        return bool(self.has_worked or self.name or self.in_background or self.state == "failed" or is_long)

    def _has_stepped(self) -> bool:
        return any(each.steps for own in self.run.evidence().evidence.values() for each in own.optimizers)


class RunStore:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._runs: dict[int, KeptRun] = {}
        self._going: list[KeptRun] = []
        self._count = 0
        # The names of runs that were dropped, for the error when one is asked for.
        self._dropped: set[str] = set()
        # The run that began or ended last, kept or not.
        self.last: KeptRun | None = None

    def after_fork(self) -> None:
        """The thread that held the lock, and the runs that were going, are the parent's."""
        self._lock, self._going = threading.RLock(), []

    def begin(self, kept: KeptRun) -> None:
        with self._lock:
            kept.latest_at, self.last = time.monotonic(), kept
            self._going.append(kept)
            self.notice(kept)

    def notice(self, kept: KeptRun) -> None:
        """Give it a number once it is worth keeping."""
        with self._lock:
            if kept.is_worth_keeping() and kept.number is None:
                kept.number = self._count = self._count + 1
                self._runs[kept.number] = kept

    def end(self, kept: KeptRun, error: BaseException | None) -> None:
        with self._lock:
            self._going = [each for each in self._going if each is not kept]
            kept.end(error)
            if kept.in_background:
                kept.latest_at = kept.logged_at = time.monotonic()
                self.last = kept
            self.notice(kept)
            if kept.number:
                self._make_room(kept)

    def all(self) -> list[KeptRun]:
        with self._lock:
            for kept in self._going:
                self.notice(kept)
            return list(self._runs.values())

    @property
    def dropped(self) -> int:
        return self._count - len(self._runs)

    def find(self, which: int | str) -> KeptRun:
        """By its number, or the latest with that name."""
        runs, word = self.all(), str(which)
        number = int(word) if word.isdecimal() and len(word) < 20 else 0
        if found := [kept for kept in runs if kept.number == number or kept.name == word]:
            return found[-1]
        if 0 < number <= self._count or word in self._dropped:
            raise OptionError(f"Run {word} was dropped, {_why()}. `%ddp runs` lists those that are left.")
        there = some((kept.label.removeprefix("run ") for kept in reversed(runs)), 12) if runs else ""
        raise OptionError(f"There is no run `{word:.80}`. " + (f"The runs are {there}." if runs else NONE_YET))

    def latest(self) -> KeptRun | None:
        """For `%ddp show`."""
        return self._in_background() or max(self.all(), key=lambda kept: kept.latest_at, default=None)

    def latest_examined(self) -> KeptRun | None:
        """For the doctor, where a cell with nothing wrong takes the place of one with findings."""
        return self._in_background() or self.last

    def latest_logged(self) -> KeptRun | None:
        """For `history`. A background run that has yet to log counts, since an earlier run's records would mislead."""
        runs = [kept for kept in self.all() if kept.run.has_logged or (kept.in_background and not kept.is_over)]
        return max(_contenders(runs), key=lambda kept: kept.logged_at, default=None)

    def earlier(self, kept: KeptRun, snapshot: RunSnapshot) -> list[tuple[str, RunSnapshot]]:
        """The few runs before this one that are worth drawing on its charts, newest first."""
        names = {curve.name for curve in snapshot.curves}
        with self._lock:
            before = [each for number, each in self._runs.items() if number < (kept.number or 0) and each.is_over]
        # A single point, as from a quick evaluation, would only push a real curve out.
        alike = (e for e in reversed(before) if any(c.name in names and not c.is_one_step for c in e.snapshot().curves))
        return [(each.label, each.snapshot()) for each in itertools.islice(alike, MOST_OVERLAID)]

    def _in_background(self) -> KeptRun | None:
        """The latest run that did some work, if that was in the background."""
        runs = _contenders(kept for kept in self.all() if kept.has_worked or kept.in_background)
        latest = max(runs, key=lambda kept: kept.latest_at, default=None)
        return latest if latest and latest.in_background else None

    def _make_room(self, newest: KeptRun) -> None:
        spared = (newest, self.latest_logged())
        old = [kept for kept in self._runs.values() if kept.is_over and kept not in spared]
        # A flood of typos or of single values must not push out what took hours.
        old.sort(key=lambda kept: (bool(kept.name), kept.has_worked, kept.seconds >= _LONG_SECONDS))
        excess = sum(kept.nbytes for kept in old) - MOST_BYTES
        # The largest first, so that as few runs as can be lose anything.
        for kept in sorted(old, key=lambda kept: -kept.nbytes):
            if excess > 0 and not kept.is_trimmed:
                excess -= kept.nbytes
                kept.trim()
                excess += kept.nbytes
        for kept in old:
            if excess > 0 or len(self._runs) > MOST_RUNS:
                excess -= kept.nbytes
                del self._runs[kept.number or 0]
                self._dropped.add(kept.name or "")


NONE_YET = "Nothing has trained, logged or failed yet."
store = RunStore()
in_each_fork(store.after_fork)


def check_name(name: str) -> None:
    """Raises OptionError unless `%ddp show` and `history` could find a run by it."""
    try:
        float(name)
    except ValueError:
        if not (0 < len(name) <= _MOST_CHARACTERS and name.isprintable() and name == name.strip() and name[0] != "-"):
            raise OptionError(
                f"{name!r:.80} cannot name a run. Use 1 to {_MOST_CHARACTERS} printable characters, as in `lr=0.1`, "
                "without a dash at the start or a space at either end."
            ) from None
    else:
        raise OptionError(f"A run's name must not read as a number, since runs have numbers too. Try `run-{name}`.")


def ending(error: BaseException | None) -> str:
    return "done" if error is None else "stopped" if isinstance(error, KeyboardInterrupt) else "failed"


def error_text(error: BaseException) -> str:
    """As a notebook shows it, with colours as escape codes."""
    if render := getattr(error, "_render_traceback_", None):
        return "\n".join(render())
    # From the user's cell on, if it has one, since what comes before is IPython's.
    frames = error.__traceback__
    while frames and not cell_sources.label(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    return cell_sources.with_labels("".join(lines)).rstrip("\n")


def _contenders(runs: Iterable[KeptRun]) -> list[KeptRun]:
    """While a run goes on in the background, none that is over can be the latest."""
    runs = list(runs)
    going = [kept for kept in runs if not kept.is_over]
    return going if any(kept.in_background for kept in going) else runs


def _why() -> str:
    return f"since at most {MOST_RUNS} runs are kept, in {size(MOST_BYTES)}"
