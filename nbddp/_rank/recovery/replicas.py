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

from ..._compat import torch_training
from ..._introspect import notebook
from ..._monitor.collect import wrapped_models
from ..._protocol.messages import Recover
from ..._serialization import tensors
from ..._wording import name_ranks
from . import spoiled
from .resync import Replica, choose_source, have_parted
from .training_state import TrainingState, digest, find_helpers, updates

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
        self.weights = torch_training.ddp_parameters(ddp)
        self.buffer_names = torch_training.ddp_buffer_names(ddp)
        self._optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._usual: Callable[[], Any] = lambda: None
        self.restart()

    def restart(self) -> None:
        self.steps = self.undone = 0
        self.mid_step = False
        self.stepped_by: set[int] = set()
        self.samples: collections.deque[tuple[int, _Sample]] = collections.deque(maxlen=_STEPS_REMEMBERED)
        # Not subclasses, on which even a slice can be a collective.
        self._plain = [weight for weight in self.weights if type(weight) is torch.nn.Parameter]
        trained = [weight for weight in self._plain if weight.requires_grad]
        self._peeks = [_Peek(weight) for weight in trained[:1] + trained[-1:]]
        self.sample()
        self._at_start = self.samples[0][1]

    def sample(self) -> None:
        self.samples.append((self.steps, [peek.read() for peek in self._peeks]))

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
        sound = self.steps - self.undone
        return Replica(
            rank=dist.get_rank(),
            steps=self.steps,
            sound_steps=sound,
            mid_step=self.mid_step,
            samples={step: _digest_sample(values) for step, values in self.samples if step <= sound},
            followers=followers,
            followers_digest=followers_digest,
            optimizers=len(self.stepped_by),
            at_start=_digest_sample(self._at_start),
            now=digest(wrapped_models.checksums(self._plain, None)),
            raised=raised,
            spoiled=spoiled.is_in(self.weights),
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

    def begin(self, request: int) -> None:
        """What happened in earlier cells was not a fault's doing."""
        self._request = request
        for model, history in list(self._histories.items()):
            if history.wrapper() is None:
                del self._histories[model]
            else:
                history.restart()

    def note_undone(self, undone: dict[int, int]) -> None:
        """These many steps were taken back, by the optimizer's id."""
        for history in list(self._histories.values()):
            history.undone = sum(undone.get(optimizer, 0) for optimizer in history.stepped_by)

    def drop_gradients(self) -> None:
        # Half-made ones would be added to the next step's, on some ranks only.
        for model in self._histories:
            model.zero_grad(set_to_none=True)

    def drop_reducers(self, new_groups: dict[int, Any]) -> None:
        for ddp in self._wrappers:
            torch_training.drop_reducer(ddp, new_groups)

    def mend(self, job: Recover, new_groups: dict[int, Any], raised: bool) -> list[str]:
        """On all ranks at once, after `drop_reducers`. Returns lines for the user."""
        if self._request != job.failed:
            self.begin(job.failed)
        self._generation, self._made = job.generation, itertools.count()
        helpers = find_helpers()
        for helper in helpers:
            if isinstance(helper, torch.amp.GradScaler):
                torch_training.reset_scaler(helper)
            elif hasattr(helper, "accumulate"):
                helper.step = 0  # An Accelerator's count of the batches whose gradients have just been dropped.
        groups = {tuple(dist.get_process_group_ranks(group)): group for group in new_groups.values()}
        models = {}
        accounts = {}
        for model, history in self._histories.items():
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
                lines.append(_levelled(_name_of(model), source, replicas))
            elif have_parted(replicas) and not any(each.spoiled for each in replicas):
                lines.append(
                    f"The replicas of {_name_of(model)} now differ, though not by a step, and were left as they are. "
                    "If that is not meant, wrap the inner model again, which copies rank 0's weights to the others."
                )
        for ddp in list(self._wrappers):
            torch_training.build_reducer(ddp)
        return lines

    def on_step(self, optimizer: Any, finished: bool) -> None:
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


def _levelled(what: str, source: Replica, replicas: list[Replica]) -> str:
    others = name_ranks({each.rank for each in replicas} - {source.rank})
    line = (
        f"The fault left the replicas of {what} a step apart, so it and its optimizer were copied "
        f"from rank {source.rank} to {others}. Counters of your own were not."
    )
    if all(each.mid_step for each in replicas):
        line = (
            f"The fault came in the middle of a step, so {what} and its optimizer were copied from rank {source.rank}."
        )
    return f"{line} No rank's last step was whole, so one step may be off." if source.mid_step else line
