"""Keep track of wrapped models and their optimizers, so that they can train on after a fault."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _torch_private
from .._ship import notebook, tensors
from .._wire.messages import Recover
from .._words import name_ranks
from .levelling import Replica, choose_source, have_parted
from .training_state import TrainingState, digest, find_helpers, updates

# More than a GPU's queue holds.
_STEPS_REMEMBERED = 64
_SAMPLE_SIZE = 16
_Sample = list[bytes | torch.Tensor]


class _Peek:
    """The first elements in a weight's memory. They are read at every step: quickly, and without a wait for the GPU."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self._aim()

    def read(self) -> bytes | torch.Tensor:
        if self._weight.data_ptr() != self._address:
            self._aim()
        if self._memory is not None:
            return self._memory.tobytes()
        # Not reshape(-1), which would copy the whole of a weight in channels_last.
        return self._weight.detach().as_strided((min(_SAMPLE_SIZE, self._weight.numel()),), (1,)).clone()

    def _aim(self) -> None:
        weight = self._weight
        self._address, self._memory = weight.data_ptr(), None
        if weight.is_cpu and weight.is_contiguous() and self._address:
            size = min(_SAMPLE_SIZE, weight.numel()) * weight.itemsize
            self._memory = memoryview((ctypes.c_char * size).from_address(self._address))


class _History:
    """The steps of one wrapped model in the present cell. It may outlive a wrapper that was a local variable."""

    def __init__(self, serial: tuple[int, int], ddp: Any) -> None:
        self.key = (serial, tuple(dist.get_process_group_ranks(ddp.process_group)))
        self.wrapper = weakref.ref(ddp)
        self.weights = _torch_private.ddp_parameters(ddp)
        self.buffer_names = _torch_private.ddp_buffer_names(ddp)
        self._optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._usual: Callable[[], Any] = lambda: None
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.mid_step = False
        self.sound_steps: int | None = None
        self.stepped_by: set[int] = set()
        self.samples: collections.deque[tuple[int, _Sample, Any]] = collections.deque(maxlen=_STEPS_REMEMBERED)
        # Not subclasses, on which even a slice can be a collective.
        self._plain = [weight for weight in self.weights if type(weight) is torch.nn.Parameter]
        trained = [weight for weight in self._plain if weight.requires_grad]
        self._peeks = [_Peek(weight) for weight in trained[:1] + trained[-1:]]
        self.sample()
        self._at_start = self.samples[0][1]

    def sample(self) -> None:
        values, event = [], None
        for peek in self._peeks:
            values.append(value := peek.read())
            if not isinstance(value, bytes) and value.is_cuda and not torch.cuda.is_current_stream_capturing():
                event = event or torch.cuda.Event()
        if event:
            event.record()
        self.samples.append((self.steps, values, event))

    def is_stepped_by(self, optimizer: Any) -> bool:
        if self._usual() is optimizer:
            return True
        if (known := self._optimizers.get(optimizer)) is None:
            known = self._optimizers[optimizer] = updates(optimizer, self.weights)
        if known:
            self._usual = weakref.ref(optimizer)
        return known

    def account(self, training: TrainingState, raised: bool) -> Replica:
        followers, followers_digest = training.progress()
        sums = [weight.detach().real.sum(dtype=torch.float64).item() for weight in self._plain]
        return Replica(
            rank=dist.get_rank(),
            steps=self.steps,
            sound_steps=self.steps if self.sound_steps is None else min(self.sound_steps, self.steps),
            mid_step=self.mid_step,
            samples={step: _digest_sample(values) for step, values, _ in self.samples},
            followers=followers,
            followers_digest=followers_digest,
            optimizers=len(self.stepped_by),
            at_start=_digest_sample(self._at_start),
            now=digest(sums),
            raised=raised,
        )


class Replicas:
    """Watches every DistributedDataParallel that this rank makes."""

    def __init__(self) -> None:
        # By the model inside the wrapper.
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        # The same for use at every step, for which going through a weak dictionary is too slow.
        self._listed: list[weakref.ref[_History]] = []
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._generation = self._request = 0
        self._made = itertools.count()
        # Hears of each new wrapper, with a serial that is the same on all of its ranks.
        self.on_wrap: Callable[[object, Any], None] = lambda serial, ddp: None
        stock = DistributedDataParallel.__init__

        @functools.wraps(stock)
        def __init__(ddp: Any, *args: Any, **kwargs: Any) -> None:
            stock(ddp, *args, **kwargs)
            self._wrappers.add(ddp)
            # Wrapping is a collective, so the ranks of a group count alike.
            serial = (self._generation, next(self._made))
            self._histories[ddp.module] = _History(serial, ddp)
            self._listed = [weakref.ref(history) for history in self._histories.values()]
            self.on_wrap(serial, ddp)

        DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign, assignment]
        register_optimizer_step_pre_hook(functools.partial(self._on_step, False))
        register_optimizer_step_post_hook(functools.partial(self._on_step, True))

    def begin(self, request: int) -> None:
        """What happened in earlier cells was not a fault's doing."""
        self._request = request
        for model, history in list(self._histories.items()):
            if history.wrapper() is None:
                del self._histories[model]
            else:
                history.restart()

    def before_abort(self) -> None:
        """From any thread: note which steps the GPU has finished while their all-reduces could still be trusted."""
        for history in list(self._histories.values()):
            if history.sound_steps is None:
                done = [step for step, _, event in list(history.samples) if event is None or event.query()]
                history.sound_steps = max(done, default=0) if history.samples[-1][2] else None

    def mend(self, job: Recover, new_groups: dict[int, Any], raised: bool) -> list[str]:
        """On all ranks at once, after the groups were rebuilt. Returns lines for the user."""
        if self._request != job.failed:
            self.begin(job.failed)
        self._generation, self._made = job.generation, itertools.count()
        helpers = find_helpers()
        for helper in helpers:
            if isinstance(helper, torch.amp.GradScaler):
                _torch_private.reset_scaler(helper)
        for ddp in list(self._wrappers):
            _torch_private.rebuild_reducer(ddp, new_groups)
        groups = {tuple(dist.get_process_group_ranks(group)): group for group in new_groups.values()}
        models = {}
        accounts = {}
        for model, history in self._histories.items():
            # Half-made gradients would be added to the next step's, on some ranks only.
            model.zero_grad(set_to_none=True)
            if history.key[1] in groups:
                buffers = [buffer for name, buffer in model.named_buffers() if name in history.buffer_names]
                training = TrainingState(history.weights, buffers, helpers)
                models[history.key], accounts[history.key] = (model, training), history.account(training, raised)
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, accounts)
        lines = []
        for key in sorted(models):
            (model, training), members = models[key], key[1]
            if not all(replicas := [everyone[rank].get(key) for rank in members]):
                continue
            if source := choose_source(replicas, job.unreduced):
                training.copy_from(source.rank, groups[members])
                lines.append(_levelled(_name_of(model), source, members))
            elif have_parted(replicas):
                lines.append(
                    f"The replicas of {_name_of(model)} now differ, though not by a step, and were left as they are. "
                    "If that is not meant, wrap the inner model again, which copies rank 0's weights to the others."
                )
        return lines

    def _on_step(self, finished: bool, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        for listed in self._listed:
            if (history := listed()) and history.is_stepped_by(optimizer):
                history.mid_step = not finished
                if finished:
                    history.steps += 1
                    history.stepped_by.add(id(optimizer))
                    history.sample()


def _digest_sample(values: _Sample) -> str:
    return digest([each if isinstance(each, bytes) else each.tolist() for each in values])


def _name_of(model: Any) -> str:
    inner = tensors.unwrapped(model)
    names = [name for name, value in notebook.namespace().items() if tensors.unwrapped(value) is inner]
    return f"`{names[0]}`" if names else f"the {type(inner).__name__}"


def _levelled(what: str, source: Replica, members: tuple[int, ...]) -> str:
    line = (
        f"The fault left the replicas of {what} a step apart, so it and its optimizer were copied "
        f"from rank {source.rank} to {name_ranks(set(members) - {source.rank})}. Counters of your own were not."
    )
    return line if source.clean else f"{line} No rank's last step was whole, so one step may be off."
