"""Keep a request that runs at a step boundary from disturbing the paused loop in ways that nobody asked for."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from .. import _model_registry, distributed
from .._compat import accelerate, torch_fsdp, torch_tensors, torch_training
from .._data import random_streams
from .._fail_soft import fail_soft
from .._introspect import heap, loop_variables, notebook, objects
from .._monitor.collect import labels
from .._serialization import tensors
from .._serialization.environment import seeds
from .._wording import counted, quoted

# With the settings that their rates come from.
_ABSOLUTE_SCHEDULERS = {
    lr_scheduler.LambdaLR: "its `base_lrs`",
    lr_scheduler.CosineAnnealingWarmRestarts: "its `base_lrs`",
    lr_scheduler.CyclicLR: "its `base_lrs` and `max_lrs`",
    lr_scheduler.OneCycleLR: "`initial_lr`, `max_lr` and `min_lr` in the optimizer's `param_groups`",
}


@contextlib.contextmanager
def own_random_streams() -> Iterator[None]:
    """What is drawn meanwhile is not missing from the loop's streams. A new seed of torch's stays, though."""
    generators, device, seeding = random_streams.with_global(), distributed.device(), seeds.current()
    states = [random_streams.state_of(each) for _, each in generators]
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" and torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        with fail_soft("put the run's random streams back"):
            if seeds.current() == seeding:
                random_streams.set_states(generators, states)
                if on_gpu is not None:
                    torch.cuda.set_rng_state(on_gpu, device)


@contextlib.contextmanager
def as_a_cell(optimizers: list[Any]) -> Iterator[None]:
    """Around users' code. It starts outside the loop's autocast and no_grad, and leaves the models fit to train."""
    trained = [weight for each in optimizers for weight in _model_registry.weights_of(each)]
    rates = {each: _rates(each) for each in optimizers}
    modes = {model: {part: part.training for part in model.modules()} for model in _models_with(trained)}
    gradients = list(map(_gradient_mark, trained))
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(distributed.device().type, enabled=False),
            accelerate.keeping_loader_state(),
        ):
            yield
    except BaseException:
        with fail_soft("reset FSDP's state"):
            torch_fsdp.reset_fsdp2(torch_fsdp.under_fsdp2([part for each in modes.values() for part in each]))
        raise
    finally:
        with fail_soft("put the run's models back in training mode"):
            # A loop that clears its gradients after each step would add these to its next ones.
            for weight, before in zip(trained, gradients, strict=True):
                if _gradient_mark(weight) != before and weight.grad is not None:
                    weight.grad = weight.grad.detach().zero_() if before else None
            lines = [_restore_modes(*each) for each in modes.items()]
            lines += [line for each in optimizers if _rates(each) != rates[each] for line in _overruling(each)]
            for line in dict.fromkeys(filter(None, lines)):
                _say(line)


@contextlib.contextmanager
def own_loop_variables(run: str, cell: str, is_mid_pass: bool) -> Iterator[None]:
    """Evaluation code uses the same names as training code, and both cells' are global.

    The `run`'s loop `is_mid_pass` if it has its batch already, as it has without a loader.
    """
    before = {}
    with fail_soft("look at the variables of the run's loop"):
        loops = loop_variables.of(run)
        before = {name: notebook.lookup(name) for name in sorted(loops.assigned if is_mid_pass else loops.carried)}
    try:
        yield
    finally:
        with fail_soft("put the variables of the run's loop back"):
            lost = {
                name: old for name, old in before.items() if notebook.MISSING is not old is not notebook.lookup(name)
            }
            targets = loop_variables.of(cell).targets if lost else set()
            restored = {name: old for name, old in lost.items() if name in targets or _is_batch(old)}
            notebook.namespace().update(restored)
            if told := [name for name in restored if name not in targets]:
                _say(f"The run's loop still needs its own {quoted(told)}, so that is put back. Use other names here.")
            if changed := [name for name in lost if name in loops.carried and name not in restored]:
                _say(f"The run's loop goes on with this cell's {quoted(changed)}.")


def _is_batch(value: object) -> bool:
    containers = objects.walk(value, lambda each: objects.parts(each) if objects.container_type(each) else (), depth=2)
    return any(type(part.obj) is torch.Tensor for part in containers)


def _say(line: str) -> None:
    if not distributed.rank():
        print(f"nbddp: {line}", file=sys.stderr)


def _gradient_mark(weight: Any) -> tuple[int, int] | None:
    """Changes with the gradient. That of a sharded weight is counted in its local part."""
    if (gradient := weight.grad) is None:
        return None
    return id(gradient), torch_training.versions([gradient, torch_tensors.local_part(gradient)])


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _overruling(optimizer: Any) -> Iterator[str]:
    """A line for each scheduler that works the rate out from its own settings, and ignores the one that was set."""
    for each in heap.instances(lr_scheduler.LRScheduler):
        # By its groups, since accelerate gives the scheduler a wrapper.
        if type(each) in _ABSOLUTE_SCHEDULERS and each.optimizer.param_groups is optimizer.param_groups:
            name = _name_of(each, f"The optimizer's {type(each).__name__}")
            yield (
                f"{name} overwrites the new learning rate at its next step. "
                f"For a change that lasts, scale {_ABSOLUTE_SCHEDULERS[type(each)]}."
            )


def _name_of(wanted: object, otherwise: str) -> str:
    return next((f"`{name}`" for name in labels.variables(lambda value: value is wanted)), otherwise)


def _models_with(weights: list[Any]) -> list[Any]:
    """The outermost of the notebook's models, and of the wrapped ones, that have any of these."""
    wanted = set(map(id, weights))
    candidates = [*_model_registry.wrappers, *filter(tensors.is_model, labels.public_variables().values())]
    found = [each for each in candidates if not wanted.isdisjoint(map(id, _model_registry.parameters(each).values()))]
    return _model_registry.outermost(found)


def _restore_modes(model: Any, before: dict[Any, bool]) -> str | None:
    """Modes that were set layer by layer are meant to stay."""
    parts = [part for part in tensors.unwrapped(model).modules() if part in before]
    name = _name_of(model, "The model")
    if any(before[part] for part in parts) and not any(part.training for part in parts):
        for part, is_training in before.items():
            part.training = is_training
        return f"{name} was left in eval mode. It is back in training mode, for the run."
    if (frozen := sum(not before[part] for part in parts)) and all(part.training for part in parts):
        return f"{name} is now in training mode throughout. The run had {counted(frozen, 'layer')} of it in eval mode."
    return None
