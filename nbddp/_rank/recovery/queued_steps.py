"""Optimizer steps that the host has launched and the GPU has not finished, and how to undo them.

An abort makes NCCL's kernels return with garbage, and all that is queued behind them then runs on it.
"""

from __future__ import annotations

import collections
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ... import _model_registry, _optimizer_state
from ..._compat import torch_fsdp, torch_tensors, torch_training
from ..._introspect import heap
from ..._step_hooks import step_hooks
from . import sharded_steps, spoiled
from .snapshot import Snapshot

# The GPU is asked which steps are over only when more than this many are on record.
_UNCHECKED_STEPS = 8
# The tensors that exist are noted at a request's steps 1, 8, 64 and so on.
_SCAN_AT = frozenset(8**power for power in range(20))
# No average is written to more often than this in a step.
_WRITES_IN_A_STEP = 4


@dataclass(eq=False)
class _Step:
    """One call of `step`, with what the optimizer was like just before."""

    optimizer: weakref.ref[Any]
    # How many parameters had state. That of the others is made in this step or later.
    states: int
    # On a GPU: the count of steps that the host keeps for the first parameter, and where that one's tensors were.
    count: float | None = None
    addresses: tuple[int, ...] = ()
    number: int = 0
    started: Any = None
    finished: Any = None


@dataclass(frozen=True)
class BeforeAbort:
    """The state of the GPU before an abort."""

    snapshot: Snapshot
    # The last step that the GPU had begun.
    reached: _Step | None
    # Its optimizer, if that step has a collective which is the stuck one.
    half_way: list[Any]
    # Tensors like the weights that may have been made behind the stuck collective, so that their copies hold nothing.
    recent: list[torch.Tensor]


class QueuedSteps:
    def __init__(self) -> None:
        self.begin()
        step_hooks().on_update.append(self._begin_step)
        step_hooks().on_end.append(self._end_step)

    def begin(self) -> None:
        self._queue: collections.deque[_Step] = collections.deque()
        # The calls that have not returned. A subclass's `step` can call its parent's.
        self._open: list[_Step] = []
        # The optimizers that have stepped on a GPU in this request.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        # The steps on a GPU in this request, and the one at which each storage was first seen.
        self._steps = 0
        self._seen_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def _begin_step(self, optimizer: Any) -> None:
        step = _Step(weakref.ref(optimizer), len(optimizer.state))
        self._open.append(step)
        if started := _event_after(optimizer):
            step.count, step.addresses, step.started = _host_count(optimizer), _addresses(optimizer), started
            step.number = self._steps = self._steps + 1
            for tensor in _on_gpu(heap.instances(torch.Tensor)) if self._steps in _SCAN_AT else ():
                self._seen_at.setdefault(tensor.untyped_storage(), self._steps)
            self._stepped.add(optimizer)
            self._queue.append(step)
            while len(self._queue) > _UNCHECKED_STEPS and self._queue[1].started.query():
                self._queue.popleft()

    def _end_step(self, optimizer: Any) -> None:
        # Also a call that raised, if the user's code caught that and tried again.
        for step in [step for step in self._open if step.optimizer() is optimizer]:
            self._open.remove(step)
            step.finished = step.started and _event_after(optimizer)

    def drop_partial_state(self) -> None:
        """After a failure. A first step that ran out of memory has made only some of a parameter's state."""
        sharded_steps.keep_optimizers()
        while self._open:
            step = self._open.pop()
            if optimizer := step.optimizer():
                _drop_state(optimizer, step.states)

    def preserve(self) -> BeforeAbort:
        """From another thread, while the GPU waits in a collective: copy what the abort would let it overwrite."""
        while True:
            reached, is_whole = before = self._progress()
            # A step that has collectives of its own, as ZeRO's does, can be the one that is stuck.
            begun = [reached.optimizer()] if reached and not is_whole else []
            optimizers = [each for each in (*begun, *self._optimizers_after(reached)) if each is not None]
            stepped = [tensor for optimizer in optimizers for tensor in _tensors_of(optimizer)]
            trained = [*stepped, *_trained_otherwise()]
            alike = _like_weights(trained) if stepped else []
            snapshot = Snapshot([*trained, *alike])
            # Otherwise the stream was not waiting after all, and the copy may have half of a step.
            if self._progress() == before:
                break
        last_sound = reached.number if reached else 0
        most_writes = _WRITES_IN_A_STEP * (self._steps - last_sound + 1)

        def is_old(tensor: torch.Tensor) -> bool:
            was_seen = self._seen_at.get(tensor.untyped_storage(), math.inf) <= last_sound + 1
            return was_seen or torch_training.versions([tensor]) > most_writes

        # A state_dict's tensors are new, but their memory is the model's.
        sound = {each.untyped_storage() for each in (*trained, *filter(is_old, alike))}
        return BeforeAbort(snapshot, reached, begun, [each for each in alike if each.untyped_storage() not in sound])

    def restore(self, preserved: BeforeAbort) -> dict[int, int]:
        """Once the aborted work has drained. Returns how many whole steps were undone, by the optimizer's id."""
        overwritten = [tensor for tensor in preserved.recent if preserved.snapshot.differs(tensor)]
        preserved.snapshot.restore(without=preserved.recent)
        spoiled.mark(overwritten)
        undone = {}
        for optimizer, steps in self._optimizers_after(preserved.reached).items():
            # An optimizer that replaces its tensors at each step has let go of the ones that were sound.
            now = _addresses(optimizer)
            is_in_place = all(step.addresses == now[: len(step.addresses)] for step in steps)
            _rewind(optimizer, steps[0], len(steps))
            if is_in_place and preserved.snapshot.has(_tensors_of(optimizer)):
                undone[id(optimizer)] = sum(step.finished is not None for step in steps)
            else:
                spoiled.mark(_tensors_of(optimizer))
        sharded_steps.note_abort(undone, preserved.half_way)
        return undone

    def spoil_all(self) -> None:
        """For when it cannot be known which steps came before the abort."""
        for optimizer in self._stepped:
            spoiled.mark(_tensors_of(optimizer))

    def _progress(self) -> tuple[_Step | None, bool]:
        """The last step that the GPU has begun, and whether it has finished that one."""
        last = next((step for step in reversed(list(self._queue)) if step.started.query()), None)
        return last, bool(last and last.finished and last.finished.query())

    def _optimizers_after(self, reached: _Step | None) -> dict[Any, list[_Step]]:
        later = list(itertools.takewhile(lambda step: step is not reached, reversed(list(self._queue))))
        found = collections.defaultdict(list)
        for step in reversed(later):
            if (optimizer := step.optimizer()) is not None:
                found[optimizer].append(step)
        return found


def _first_weight(optimizer: Any) -> Any:
    return next((weight for group in optimizer.param_groups for weight in group["params"]), None)


def _event_after(optimizer: Any) -> Any:
    """An event behind all that has been launched, if the optimizer is on a GPU. Recording one does not wait."""
    weight = _first_weight(optimizer) if torch.cuda.is_initialized() else None
    if weight is None or not weight.is_cuda or torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.current_stream(weight.device).record_event()


def _first_state(optimizer: Any) -> dict[str, Any]:
    state = next(iter(optimizer.state.values()), None)
    return state if isinstance(state, dict) else {}


def _host_count(optimizer: Any) -> float | None:
    count = _first_state(optimizer).get("step")
    return None if count is None or getattr(count, "is_cuda", False) else float(count)


def _addresses(optimizer: Any) -> tuple[int, ...]:
    weight = None if torch_fsdp.is_flat(first := _first_weight(optimizer)) else first
    return tuple(tensor.data_ptr() for tensor in _on_gpu([weight, *_first_state(optimizer).values()]))


def _on_gpu(values: Iterable[Any]) -> list[torch.Tensor]:
    """The plain tensors among them that are on a GPU, and this rank's parts of the sharded ones."""
    tensors = (torch_tensors.local_part(each) for each in values if issubclass(type(each), torch.Tensor))
    plain = (torch.Tensor, torch.nn.Parameter)
    on_gpu = (each for each in tensors if type(each) in plain and each.is_cuda and torch_tensors.has_storage(each))
    return [each for each in on_gpu if not (each.is_nested or each.is_inference())]


def _tensors_of(optimizer: Any) -> list[torch.Tensor]:
    weights = [weight for weight in _model_registry.weights_of(optimizer) if weight.requires_grad]
    if any(map(torch_fsdp.is_flat, weights)):
        own = set(map(id, weights))
        wrappers = torch_fsdp.under_fsdp1(_model_registry.modules())
        shards = torch_fsdp.fsdp1_shards([each for each in wrappers if own & torch_fsdp.fsdp1_layouts([each]).keys()])
        weights = [*shards, *(weight for weight in weights if not torch_fsdp.is_flat(weight))]
    return _on_gpu([*weights, *_optimizer_state.tensors_in(list(optimizer.state.values()))])


def _trained_otherwise() -> Iterator[torch.Tensor]:
    """A forward pass broadcasts buffers, and a hand-written update calls no hook."""
    for ddp in heap.instances(DistributedDataParallel):
        if "_modules" in vars(ddp):  # Also one that is being made, which broadcasts the weights.
            yield from _on_gpu([*ddp.buffers(), *(weight for weight in ddp.parameters() if weight.requires_grad)])
    # A forward pass on weights that were never gathered would leave its mark in running statistics.
    modules = _model_registry.modules()
    for model in (*_model_registry.sharded(modules), *torch_fsdp.under_fsdp2(modules)):
        yield from _on_gpu(model.buffers())
    for scaler in heap.instances(torch.amp.GradScaler):
        yield from _on_gpu(torch_training.scaler_tensors(scaler))
    for optimizer in _model_registry.optimizers():
        yield from _tensors_of(optimizer) if optimizer.state else ()


def _like_weights(trained: list[torch.Tensor]) -> list[torch.Tensor]:
    """Averages and copies of the model, which are recognized by their shapes, and all buffers."""
    shapes = {tensor.shape for tensor in trained if tensor.dim()}
    modules, tensors = _model_registry.modules(), heap.instances(torch.Tensor)
    weights = (*trained, *filter(torch_tensors.is_dtensor, tensors))
    passing = [tensor.grad for tensor in weights if tensor.is_leaf]
    # FSDP frees these in place, and may do so in the middle of a copy.
    if found := torch_fsdp.under_fsdp2(modules):
        passing += torch_fsdp.fsdp2_buffers(found)
    if found := torch_fsdp.under_fsdp1(modules):
        passing += torch_fsdp.fsdp1_buffers(found)
    skipped = {each.untyped_storage() for each in _on_gpu(passing)}
    return [
        *(each for each in _on_gpu(tensors) if each.shape in shapes and each.untyped_storage() not in skipped),
        *_on_gpu(buffer for module in modules for buffer in module.buffers(recurse=False)),
    ]


def _drop_state(optimizer: Any, kept: int) -> None:
    for key in list(optimizer.state)[kept:]:
        del optimizer.state[key]


def _rewind(optimizer: Any, first: _Step, steps: int) -> None:
    """Undo what these steps did on the host."""
    _drop_state(optimizer, first.states)
    for state in optimizer.state.values():
        if isinstance(state, dict) and (count := state.get("step")) is not None and first.count is not None:
            # A parameter that lacks a gradient now and then has taken fewer of them.
            before = max(float(count) - steps, min(float(count), first.count))
            state["step"] = count.fill_(before) if isinstance(count, torch.Tensor) else type(count)(before)
