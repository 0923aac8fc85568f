"""Keep track of wrapped models and their optimizers, so that they can train on after a fault."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _torch_private
from .._ship import notebook, tensors
from .._words import name_ranks
from .levelling import Replica, choose_source
from .training_state import TrainingState, digest, find_helpers, updates

# More than a GPU's queue holds.
_STEPS_REMEMBERED = 64
_SAMPLE_SIZE = 16


class _History:
    """The recent steps of one wrapped model."""

    def __init__(self, serial: tuple[int, int], ddp: Any) -> None:
        self.serial = serial
        self.optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.restart(ddp)

    def restart(self, ddp: Any) -> None:
        self.steps = 0
        self.mid_step = False
        self.sound_steps: int | None = None
        self.samples: collections.deque[tuple[int, torch.Tensor, Any]] = collections.deque(maxlen=_STEPS_REMEMBERED)
        trained = [weight for weight in _torch_private.ddp_parameters(ddp) if weight.requires_grad]
        self._sampled = trained[:1] + trained[-1:]
        self.sample()

    def sample(self) -> None:
        # No .item(), so the GPU is never waited for.
        pieces = [weight.detach().reshape(-1)[:_SAMPLE_SIZE] for weight in self._sampled]
        values = torch.cat([piece.to(pieces[0].device) for piece in pieces]) if pieces else torch.zeros(0)
        event = None
        if values.is_cuda and not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event()
            event.record()
        self.samples.append((self.steps, values, event))

    def is_stepped_by(self, optimizer: Any, ddp: Any) -> bool:
        if optimizer not in self.optimizers:
            self.optimizers[optimizer] = updates(optimizer, ddp)
        return self.optimizers[optimizer]

    def account(self, training: TrainingState) -> Replica:
        sound = self.steps if self.sound_steps is None else min(self.sound_steps, self.steps)
        samples = {step: digest(values.tolist()) for step, values, _ in self.samples}
        return Replica(dist.get_rank(), self.steps, sound, self.mid_step, samples, *training.progress())


class Replicas:
    """Watches every DistributedDataParallel that this rank makes."""

    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._generation = 0
        self._made = itertools.count()
        stock = DistributedDataParallel.__init__

        @functools.wraps(stock)
        def __init__(ddp: Any, *args: Any, **kwargs: Any) -> None:
            stock(ddp, *args, **kwargs)
            # Wrapping is a collective, so the ranks of a group count alike.
            self._histories[ddp] = _History((self._generation, next(self._made)), ddp)

        DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign, assignment]
        register_optimizer_step_pre_hook(functools.partial(self._on_step, False))
        register_optimizer_step_post_hook(functools.partial(self._on_step, True))

    def before_abort(self) -> None:
        """From any thread: note which steps the GPU has finished while their all-reduces could still be trusted."""
        for history in list(self._histories.values()):
            if history.sound_steps is None:
                done = [step for step, _, event in list(history.samples) if event is None or event.query()]
                history.sound_steps = max(done, default=0) if history.samples[-1][2] else None

    def mend(self, generation: int, new_groups: dict[int, Any]) -> list[str]:
        """On all ranks at once, after the groups were rebuilt. Returns lines for the user."""
        self._generation, self._made = generation, itertools.count()
        helpers = find_helpers()
        for helper in helpers:
            if isinstance(helper, torch.amp.GradScaler):
                _torch_private.reset_scaler(helper)
        models = {
            (history.serial, tuple(dist.get_process_group_ranks(ddp.process_group))): (ddp, history)
            for ddp, history in self._histories.items()
        }
        training = {key: TrainingState(ddp, helpers) for key, (ddp, _) in models.items()}
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, {key: models[key][1].account(each) for key, each in training.items()})
        lines = []
        for key, (ddp, history) in sorted(models.items(), key=lambda item: item[0]):
            # Half-made gradients would be added to the next step's, on some ranks only.
            ddp.zero_grad(set_to_none=True)
            _torch_private.rebuild_reducer(ddp, new_groups)
            accounts = [everyone[rank].get(key) for rank in key[1]]
            if all(accounts) and (source := choose_source(accounts)):
                training[key].copy_from(source.rank)
                lines.append(_levelled(ddp, source, key[1]))
            history.restart(ddp)
        return lines

    def _on_step(self, finished: bool, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        for ddp, history in list(self._histories.items()):
            if history.is_stepped_by(optimizer, ddp):
                history.mid_step = not finished
                if finished:
                    history.steps += 1
                    history.sample()


def _levelled(ddp: Any, source: Replica, members: tuple[int, ...]) -> str:
    model = tensors.unwrapped(ddp)
    names = [name for name, value in notebook.namespace().items() if tensors.unwrapped(value) is model]
    what = f"`{names[0]}`" if names else f"the {type(model).__name__}"
    line = (
        f"The fault left the replicas of {what} a step apart, so it and its optimizer were copied "
        f"from rank {source.rank} to {name_ranks(set(members) - {source.rank})}."
    )
    return line if source.clean else f"{line} No rank's last step was whole, so one step may be off."
