"""Decide when each registered folder gets a checkpoint.

Steps are counted from the start of the cell, since a fault can leave the ranks' totals apart. With `every`, that count
says when. With `minutes`, rank 0 posts a step that lies a moment ahead, and the others look for it in the store as the
time draws near. So no step waits for another rank. One that has passed the step calls it off, and rank 0 aims further.
"""

from __future__ import annotations

import collections
import math
import sys
import threading
import time
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from .. import _log, _model_registry, distributed
from .._fail_soft import raise_if_from_handler
from .._monitor.boundary_counter import BoundaryCounter
from .._monitor.collect import batch_requests
from .._wording import some
from . import object_states, staging, write_group, writing
from .host_memory import HostMemory
from .local_boundaries import LocalBoundaries
from .object_states import Registered
from .staging import StagedState
from .write_group import NotWritten, WriteGroup

_LEAD_SECONDS = 1.0
# How long a rank waits for the others to come to the last checkpoint when the next is due, and at a script's end.
_LATE_SECONDS, _EXIT_SECONDS = 10.0, 600.0
_STALE_SECONDS = 60.0


@dataclass(frozen=True)
class SaveOptions:
    every: int | None
    minutes: float
    keep: int


class _Attempt:
    """One checkpoint, from signing in for it until it is on the disk."""

    def __init__(self, group: WriteGroup, name: str) -> None:
        self.group, self.name = group, name
        self.is_off, self.is_over = threading.Event(), threading.Event()
        self.has_met = False
        self.give_up_at = math.inf

    @property
    def is_done(self) -> bool:
        return self.is_over.is_set() or time.monotonic() > self.give_up_at

    def call_off(self) -> None:
        if not self.is_over.is_set() and self.group.call_off(self.name):
            self.is_off.set()

    def wait(self, patience: float) -> None:
        """For the write, unless the other ranks stay away for so many seconds."""
        if not self.is_over.wait(patience):
            self.call_off()
        while not self.is_done:
            self.is_over.wait(0.1)


class FolderSaver:
    def __init__(self, folder: Path, options: SaveOptions, boundaries: BoundaryCounter) -> None:
        self.folder, self.options, self._boundaries = folder, options, boundaries
        self.registered: dict[str, Registered] = {}
        # Checkpoints of another run are never deleted, and damaged ones do not count among those that are kept.
        self.run, self.damaged = uuid.uuid4().hex, set[str]()
        # Of the whole run, before this cell.
        self.earlier_steps = 0
        self.saved_step: int | None = None
        # Of the newest checkpoint.
        self.saved: writing.Differences = {}
        # The objects that a new rank went without. A checkpoint without them would push out the whole ones.
        self.lacking: set[str] = set()
        # The objects that were trained on from garbage, which no longer shows in them.
        self.spoiled: set[str] = set()
        # After a restore: a loader, and the random state for its next request.
        self.random_for: tuple[str, dict[str, Any]] | None = None
        self._attempt: _Attempt | None = None
        self._group: WriteGroup | None = None
        self._target: int | None = None
        self.steps = 0
        self.begin_cell()

    def begin_request(self) -> None:
        """All ranks have ended the last one, so none will come to a checkpoint that still waits."""
        if self._attempt:
            self._attempt.call_off()
        self._group = None

    def begin_if_ended(self) -> None:
        """A cell's counts last until its checkpoint, which is never asked for if a rank has died."""
        if self._has_ended:
            self.begin_cell()

    def begin_cell(self) -> None:
        if self._attempt:
            # If it has outlasted its cell, it may wait for a machine that has gone.
            self._attempt.give_up_at = min(self._attempt.give_up_at, time.monotonic() + _STALE_SECONDS)
        self.earlier_steps += self.steps
        self._has_ended, self._said = False, ""
        # Those of this cell. A GAN's two optimizers, or one inside another, take one step between them.
        self.steps = self._steps_at_boundary = self._steps_at_attempt = 0
        self._calls: collections.Counter[int] = collections.Counter()
        self._trains: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._in_step = self.is_settled = False
        self._group = None
        self._memory = HostMemory()
        self._held: list[Any] = []
        self._schedulers: list[tuple[Any, int]] = []
        self._random: dict[str, Any] | None = None
        # For `minutes`. The clock has a time and the steps by then.
        self._round, self._target, self._lead, self._look_at = 0, None, 1.0, 0.0
        self._clock: tuple[float, int] | None = None
        self._had_met = True

    def objects(self) -> dict[str, Any]:
        return {name: obj for name, each in self.registered.items() if (obj := each.get()) is not None}

    def was_saved_alike(self, name: str) -> bool:
        """On all ranks. A model's buffers do not count, as they do not under DistributedDataParallel."""
        if (differing := self.saved.get(name)) is None:
            return False
        weights = object_states.weight_keys(name, self.registered[name].get())
        return not (differing & weights if weights else differing)

    def hold_objects(self) -> None:
        """Until the cell's last checkpoint, which follows the return of a function that has made them."""
        self._held = list(self.objects().values())
        self._schedulers = [
            (each, each.last_epoch)
            for each in self._held
            if isinstance(each, LRScheduler) and hasattr(each, "last_epoch")
        ]
        self._trains.clear()
        self._count_on()

    def group(self) -> WriteGroup:
        self._group = self._group or WriteGroup(f"{self.folder}/{self._boundaries.serial}")
        return self._group

    def wait(self, patience: float = 0) -> None:
        if self._attempt:
            self._attempt.wait(patience)

    # --- In the loop ---

    def before_step(self, optimizer: Any) -> None:
        self.begin_if_ended()
        if not self._is_trained_by(optimizer):
            return
        self._in_step = True
        if self._clock is None:
            self._clock = time.monotonic(), 0
            self.spoiled |= self.spoiled_now()
            if isinstance(self._boundaries, LocalBoundaries):
                self._boundaries.put_off_interrupts()

    def stepped(self, optimizer: Any, has_batches: bool, is_pausing: bool) -> bool:
        self.begin_if_ended()
        if not self._is_trained_by(optimizer):
            return False
        if self._clock is None:  # A compiled step is reported only when it has ended.
            self.before_step(optimizer)
        self._in_step, self.random_for = False, None
        self._calls[id(optimizer)] += 1
        self.steps = max(self.steps, self._steps_at_boundary + self._calls[id(optimizer)])
        self._schedulers = [(each, each.last_epoch) for each, _ in self._schedulers]
        if self.options.every is None:
            self._find_target()
        if self._memory.is_new and self._is_half_way:
            self._memory.prepare(staging.likely_tensors(self.registered))
        # By the next forward, the loop will have drawn its batch, and a resumed one draws that again.
        self._random = object_states.random_state() if (self._is_due or is_pausing) and not has_batches else None
        return self._is_due

    def requested(self, source: int | None, is_boundary: bool) -> None:
        if self.random_for and self.random_for[0] == self._loader_of(source):
            # The code between the restore and the loop ran before the checkpoint too, and must not count twice.
            object_states.set_random_state(self.random_for[1])
            self.random_for = None
        if is_boundary and not self._has_ended:
            self._count_on()
            if self._is_due:
                self._save_in_background(source)

    def _count_on(self) -> None:
        self._steps_at_boundary = self.steps
        self._calls.clear()

    @property
    def _is_due(self) -> bool:
        if every := self.options.every:
            return self.steps // every > self._steps_at_attempt // every
        return self._target is not None and self.steps >= self._target

    @property
    def _is_half_way(self) -> bool:
        """To the cell's first checkpoint."""
        if every := self.options.every:
            return 2 * self.steps >= every
        return self._clock is not None and time.monotonic() - self._clock[0] >= self.options.minutes * 30

    def _find_target(self) -> None:
        assert self._clock
        now, (since, steps), seconds = time.monotonic(), self._clock, self.options.minutes * 60
        if self._target is not None or now - since < seconds / 2 or now < self._look_at:
            return
        group, lead = self.group(), min(_LEAD_SECONDS, seconds / 4)
        if group.rank:
            self._look_at, self._target = now + lead / 4, group.look(f"target {self._round}")
            if self._target is not None and self._target < self.steps:
                group.call_off(f"round {self._round}")
                self._round, self._target = self._round + 1, None
        elif now - since >= seconds and (not self._attempt or self._attempt.is_done):
            rate = (self.steps - steps) / (now - since)
            self._target = self.steps + (math.ceil(self._lead * max(1, rate * lead)) if group.size > 1 else 0)
            group.post(f"target {self._round}", self._target)

    def _save_in_background(self, source: int | None) -> None:
        name = f"step {self.steps}" if self.options.every else f"round {self._round}"
        self._steps_at_attempt, self._round, self._target = self.steps, self._round + 1, None
        started = time.monotonic()
        self.wait(_LATE_SECONDS if self._had_met else 0)
        if self._had_met and time.monotonic() - started > _LEAD_SECONDS and not distributed.rank():
            _log.warn_once(f"Training waits for the checkpoints in {self.folder}. To avoid that, raise `every`.")
        staged = self._stage(self._random_state(source))
        attempt = _Attempt(self.group(), name)
        threading.Thread(
            target=self._write, args=(attempt, self._order(), staged), name="nbddp-save", daemon=True
        ).start()
        self._attempt = attempt
        attempt.group.sign_in(name)

    # --- At the end of a cell ---

    def end(self, has_failed: bool) -> None:
        self.begin_if_ended()
        boundaries, self._has_ended = self._boundaries, True
        # After the loop, a scheduler's step may still be to come.
        is_behind = any(each.last_epoch == at for each, at in self._schedulers)
        is_past_loop = boundaries.is_loop_over and not is_behind
        # A cell that has caught an error ends well, wherever that was raised.
        has_ended_well = not has_failed and not boundaries.is_in_step
        self.is_settled = not self._in_step and (has_ended_well or bool(boundaries.stopped_at) or is_past_loop)
        if not (self.steps and self.is_settled):
            return
        if not boundaries.stopped_at:
            self._random = object_states.random_state() | {"loader": None}
            return
        self._random = self._random_state(boundaries.latest_source)
        if boundaries.is_loop_over and is_behind:
            say(
                "The stop came between an epoch's last batch and its scheduler's step. If that steps once an epoch, "
                "call its step() before you go on, also after a restore."
            )

    def end_untrained(self) -> None:
        if self._group and isinstance(self._boundaries, LocalBoundaries):
            self._group.call_off("end")  # A script's other ranks may wait for this one.
        self.begin_cell()

    def save_now(self) -> None:
        """Without a thread, which Python does not start once a script is ending."""
        self.wait(_LATE_SECONDS)
        attempt = _Attempt(self.group(), "end")
        staged = self._stage(self._random or {})
        self._attempt = attempt
        attempt.group.sign_in(attempt.name)
        self._write(attempt, self._order(), staged, _EXIT_SECONDS)
        if not attempt.has_met:
            self.say_unsaved("not all ranks have come to it")

    def say_unsaved(self, why: str, step: int | None = None) -> None:
        newest = "It has no checkpoint yet" if self.saved_step is None else f"Its newest is of step {self.saved_step:,}"
        step = self.earlier_steps + self.steps if step is None else step
        if why != self._said:
            say(f"Step {step:,} was not saved in {self.folder}: {why}. {newest}.")
        self._said = why

    # --- Both ---

    def spoiled_now(self) -> set[str]:
        objects = self.objects().items()
        return {name for name, obj in objects if object_states.weights_in(obj) and self._boundaries.spoiled_reason(obj)}

    def _is_trained_by(self, optimizer: Any) -> bool:
        if (known := self._trains.get(optimizer)) is None:
            if not self._held:
                self.hold_objects()
            weights = [weight for each in self._held for weight in object_states.weights_in(each)]
            is_any = bool(self._held) and len(self._held) == len(self.registered) and not weights
            known = self._trains[optimizer] = is_any or _model_registry.updates(optimizer, weights)
            if known and (gone := [f"`{name}`" for name in self.registered.keys() - self.objects().keys()]):
                self.registered = {name: each for name, each in self.registered.items() if each.get() is not None}
                say(f"Checkpoints in {self.folder} no longer have {some(sorted(gone))}. {_REGISTER}")
            elif known and self._is_replacement(optimizer):
                say(f"An optimizer that is not saved in {self.folder} trains the weights of one that is. {_REGISTER}")
        return known

    def _is_replacement(self, optimizer: Any) -> bool:
        own = [each for each in self._held if isinstance(each, torch.optim.Optimizer)]
        is_known = any(each is optimizer or any(part is optimizer for part in vars(each).values()) for each in own)
        return not is_known and any(_model_registry.updates(optimizer, object_states.weights_in(each)) for each in own)

    def _loader_of(self, source: int | None) -> str | None:
        loaders = {name: obj for name, obj in self.objects().items() if isinstance(obj, torch.utils.data.DataLoader)}
        return next((name for name, obj in loaders.items() if batch_requests.source_of(obj) == source), None)

    def _random_state(self, source: int | None) -> dict[str, Any]:
        """At a boundary, with the name of the loader whose batch is asked for."""
        return (self._random or object_states.random_state()) | {"loader": self._loader_of(source)}

    def _order(self) -> writing.WriteOrder:
        step = self.earlier_steps + self.steps
        return writing.WriteOrder(self.folder, self.run, step, self.steps, self.options.keep, frozenset(self.damaged))

    def _stage(self, random: dict[str, Any]) -> StagedState | NotWritten:
        try:
            if self.lacking:
                raise NotWritten(f"a new rank lacks `{min(self.lacking)}`, so call nbddp.checkpoint again")
            if spoiled := sorted(self.spoiled | self.spoiled_now()):
                raise NotWritten(
                    f"a fault has spoiled `{spoiled[0]}`, which nbddp.checkpoint restores if it is run again"
                )
            with self._memory.in_use():
                return staging.stage(self.registered, random, self._memory)
        except Exception as error:
            raise_if_from_handler(error)
            return NotWritten(write_group.reason(error))

    def _write(
        self, attempt: _Attempt, order: writing.WriteOrder, staged: StagedState | NotWritten, patience: float = math.inf
    ) -> None:
        try:
            attempt.has_met = self._had_met = attempt.group.await_all(attempt.name, attempt.is_off, patience)
            if attempt.has_met:
                self.saved = writing.write(order, staged, attempt.group)
                self.saved_step, self._said = order.step, ""
                for each in self.registered.values():
                    each.saved_settings = each.settings
                _log.debug("saved step %d in %s", order.step, order.folder)
        except Exception as error:
            raise_if_from_handler(error)
            self.say_unsaved(write_group.reason(error), order.step)
        finally:
            if attempt.group is self._group:
                self._clock = (time.monotonic(), self.steps) if attempt.has_met else self._clock
                self._lead *= 1 if attempt.has_met else 2
            attempt.is_over.set()


_REGISTER = "To save an object that was made anew, pass it to nbddp.checkpoint."


def say(line: str) -> None:
    if not distributed.rank():
        print(f"nbddp: {line}", file=sys.stderr, flush=True)
