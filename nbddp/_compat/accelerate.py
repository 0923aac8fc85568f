"""What nbddp knows about the insides of accelerate."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .registry import Feature
from .relocation import NotRelocatable, Reduction, guarded, same

_STATE = "accelerate.state:AcceleratorState"
_SAMPLER = "accelerate.data_loader:SeedableRandomSampler"
# These look the state up by its class, rather than on the Accelerator.
_USES_OF_STATE = [f"accelerate:Accelerator.{name}" for name in ("autocast", "prepare_model", "prepare_optimizer")]
# With this, `prepare` returns a model as it is, without DistributedDataParallel.
_MARK = "_is_accelerate_prepared"
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders")
_MADE_ANEW = ("state", "gradient_state", "scaler", "native_amp", "flag_tensor", "trackers", *_PREPARED)
# Without a process group accelerate drops these plugins, and only the variables tell of them.
_PLUGIN_VARIABLES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}

ACCUMULATION = Feature(
    "accelerate's gradient accumulation",
    "After a fault in the middle of `accumulate`, make a new Accelerator, and use none of its loaders with --now.",
    needs=["accelerate:Accelerator.step", "accelerate.state:GradientState._shared_state"],
)
SEPARATE_STATES = Feature(
    "a state for each Accelerator",
    "An Accelerator with another precision needs `%ddp restart`.",
    needs=[f"{_STATE}._shared_state"],
    patches=[f"{_STATE}.__init__", f"{_STATE}._reset_state", *_USES_OF_STATE],
)
SHUFFLING = Feature(
    "accelerate's seed for shuffling",
    "With `use_seedable_sampler`, call `set_seed` in the %%ddp cell, or the ranks disagree on the order.",
    needs=[f"{_SAMPLER}.initial_seed"],
    patches=[f"{_SAMPLER}.__init__"],
)
EVALUATION = Feature(
    "training after an evaluation under accelerate",
    "A Trainer that has evaluated may then train without DistributedDataParallel.",
    patches=["accelerate:Accelerator.prepare_model"],
)
RELOCATION = Feature(
    "sending accelerate's objects",
    "Make an Accelerator in the %%ddp cell, and unwrap a model before you pull it.",
    needs=[
        *(f"accelerate:Accelerator.{name}" for name in (*_PREPARED, "scaler_handler", "init_handler")),
        "accelerate.state:PartialState._cpu",
        "accelerate.state:GradientState.plugin_kwargs",
        "accelerate.utils.operations:ConvertOutputsToFp32.model_forward",
    ],
)


def restart_accumulation(instances: Callable[[type], list[Any]]) -> None:
    """Set each Accelerator's count of batches to 0, since their gradients have been dropped."""
    if (kind := getattr(sys.modules.get("accelerate"), "Accelerator", None)) and ACCUMULATION.is_on:
        for accelerator in instances(kind):
            accelerator.step = 0


@contextlib.contextmanager
def keeping_loader_state() -> Iterator[None]:
    """accelerate steps at the end of the loader that was begun last, and each loop over one resets that one."""
    kept: list[tuple[Any, dict[str, Any]]] = []
    if (kind := getattr(sys.modules.get("accelerate.state"), "GradientState", None)) and ACCUMULATION.is_on:
        loaders = filter(lambda each: each is not None, kind().dataloader_references if kind._shared_state else ())
        kept = [(own, dict(own)) for own in (kind._shared_state, *map(vars, loaders))]
    try:
        yield
    finally:
        for own, before in kept:
            own.update(before)


def shuffle_alike(common_seed: Callable[[int], int]) -> None:
    """This sampler counts on torch's seed being the same on all ranks, as it is after `set_seed` in a script."""

    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            self.initial_seed = common_seed(self.initial_seed)

        return init

    SHUFFLING.patch_once_imported("accelerate", {f"{_SAMPLER}.__init__": wrap})


def wrap_after_evaluation() -> None:
    """`prepare` returns a marked model as it is. After `Trainer.evaluate`, each rank would then train alone."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def prepare_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            was_marked, prepared = _MARK in vars(model), stock(self, model, *args, **kwargs)
            if kwargs.get("evaluation_mode") and not was_marked:
                vars(model).pop(_MARK, None)
            return prepared

        return prepare_model

    EVALUATION.patch_once_imported("accelerate", dict.fromkeys(EVALUATION.patches, wrap))


def separate_states() -> None:
    """All Accelerators of a process share one dict, which fixes their precision and which TrainingArguments empties.

    From now on another precision starts another dict, and earlier Accelerators keep theirs.
    """
    wraps = {f"{_STATE}.__init__": _wrap_init, f"{_STATE}._reset_state": _wrap_reset}
    SEPARATE_STATES.patch_once_imported("accelerate", wraps | dict.fromkeys(_USES_OF_STATE, _wrap_use))


def _share(state: dict[str, Any]) -> None:
    kind = sys.modules["accelerate.state"].AcceleratorState
    if type(vars(kind)["_shared_state"]) is dict:  # With XLA there is one for each thread.
        kind._shared_state = state


def _wrap_init(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(self: Any, mixed_precision: str | None = None, *args: Any, **kwargs: Any) -> None:
        had = self._shared_state.get("_mixed_precision", mixed_precision)
        if mixed_precision not in (None, had) and not self._shared_state.get("deepspeed_plugins"):
            _share({})
        stock(self, mixed_precision, *args, **kwargs)

    return init


def _wrap_reset(stock: Callable[..., None]) -> Any:
    @functools.wraps(stock)
    def reset(*args: Any, **kwargs: Any) -> None:
        _share({})
        stock(*args, **kwargs)

    return staticmethod(reset)


def _wrap_use(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def use(self: Any, *args: Any, **kwargs: Any) -> Any:
        _share(vars(self.state))
        return stock(self, *args, **kwargs)

    return use


# --- Between the kernel and the ranks ---


def unwrapped(obj: Any) -> Any:
    """The optimizer or scheduler that `prepare` was given. It runs no code of any other object's."""
    for name, kind in (("optimizer", "AcceleratedOptimizer"), ("scheduler", "AcceleratedScheduler")):
        if type(obj) is getattr(sys.modules.get(f"accelerate.{name}"), kind, None):
            return vars(obj).get(name, obj)
    return obj


@RELOCATION.or_else(frozenset())
def added_to_module(module: Any) -> frozenset[str]:
    """The attributes that tie a module to this process's Accelerator or devices."""
    own, names = vars(module), set[str]()
    names |= own.keys() & {_MARK}
    if "_original_forward" in own and _without_autocast(own.get("forward")) is type(module).forward:
        names |= {"forward", "_original_forward"}
    devices = set(own.get("hf_device_map", {}).values())
    if devices and "disk" not in devices:
        names |= {"hf_device_map", *own.keys() & {"to", "cuda"}}
    return frozenset(names)


def _without_autocast(forward: Any) -> Any:
    """A model that is prepared again is wrapped again."""
    function = getattr(forward, "__func__", forward)
    while type(getattr(function, "__wrapped__", None)).__name__ == "ConvertOutputsToFp32":
        function = function.__wrapped__.model_forward.__wrapped__
    return function


def _reduce_accelerator(accelerator: Any, to_ranks: bool) -> Reduction:
    state = accelerator.state
    if to_ranks and any(getattr(accelerator, name) for name in _PREPARED):
        raise NotRelocatable("has prepared objects for the kernel alone", ["prepare"])
    if to_ranks and accelerator.trackers:
        raise NotRelocatable("has started its trackers in the kernel", ["init_trackers"])
    plugins = [name for variable, name in _PLUGIN_VARIABLES.items() if os.environ.get(variable, "").lower() == "true"]
    if to_ranks and (plugins or vars(state).get("parallelism_config")):
        raise NotRelocatable(f"needs the ranks in order to set up {(*plugins, 'parallelism')[0]}", ["Accelerator"])
    options = {
        "mixed_precision": vars(state).get("_mixed_precision"),
        "cpu": vars(state).get("_cpu", False),
        "dynamo_plugin": vars(state).get("dynamo_plugin"),
        "kwargs_handlers": [each for each in (accelerator.scaler_handler, accelerator.init_handler) if each],
    }
    own = {name: value for name, value in vars(accelerator).items() if name not in _MADE_ANEW}
    return _accelerator, (type(accelerator), options, dict(accelerator.gradient_state.plugin_kwargs)), own


def _accelerator(kind: Any, options: dict[str, Any], accumulation: dict[str, Any]) -> Any:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import GradientAccumulationPlugin

    separate_states()
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = object.__new__(kind)
    plugin = GradientAccumulationPlugin(**{"num_steps": 1} | accumulation)
    Accelerator.__init__(accelerator, gradient_accumulation_plugin=plugin, **options)
    return accelerator


def _reduce_partial_state(state: Any, to_ranks: bool) -> Reduction:
    return _partial_state, (vars(state).get("_cpu", False),)


def _partial_state(cpu: bool) -> Any:
    from accelerate.state import PartialState
    from accelerate.utils import parse_flag_from_env

    # Unlike an Accelerator, it does not read this variable itself.
    return PartialState(cpu or parse_flag_from_env("ACCELERATE_USE_CPU"))


def _reduce_loader(loader: Any, to_ranks: bool) -> None:
    if to_ranks:
        raise NotRelocatable("was prepared for the kernel alone, and would give each rank all batches", ["prepare"])


def _reduce_wrapper(wrapper: Any, to_ranks: bool) -> Reduction | None:
    return None if (inner := unwrapped(wrapper)) is wrapper else (same, (inner,))


def _reduce_autocast(converter: Any, to_ranks: bool) -> Reduction:
    """For one that another library has wrapped in turn."""
    return same, (converter.model_forward.__wrapped__,)


def _reduce_device_hook(hook: Any, to_ranks: bool) -> Reduction | None:
    """`device_map` spreads a model over several devices, and the receiver has all of it on one."""
    if not hook.offload:
        return sys.modules["accelerate.hooks"].ModelHook, ()
    if str(hook.execution_device) != "cpu":
        fix = 'Load the model in the %%ddp cell with `device_map={"": nbddp.device()}`, quantized if it does not fit.'
        fix = fix if to_ranks else "Save it in a %%ddp cell with `save_pretrained`, and load that in the kernel."
        raise NotRelocatable("keeps weights off the GPU, where `device_map` found no room for them", fix=fix)
    return None


REDUCERS = guarded(
    RELOCATION,
    "Accelerator",
    {
        "accelerate.accelerator:Accelerator": _reduce_accelerator,
        "accelerate.state:PartialState": _reduce_partial_state,
        "accelerate.data_loader:DataLoaderStateMixin": _reduce_loader,
        "accelerate.optimizer:AcceleratedOptimizer": _reduce_wrapper,
        "accelerate.scheduler:AcceleratedScheduler": _reduce_wrapper,
        "accelerate.utils.operations:ConvertOutputsToFp32": _reduce_autocast,
        "accelerate.hooks:AlignDevicesHook": _reduce_device_hook,
    },
)
# In the errors of constructors that fail for lack of ranks.
NEEDS_RANKS = ("Your assigned backend",)
