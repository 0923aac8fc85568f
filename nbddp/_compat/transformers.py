"""What nbddp knows about the insides of transformers, and of TRL's trainers."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from . import accelerate
from .registry import Feature
from .relocation import NotRelocatable, Reduction, emptied, guarded, without

_TRAINER = "transformers.trainer:Trainer"
_ARGUMENTS = "transformers.training_args:TrainingArguments"
# The second is the first's name in early releases of transformers 4.
_OF_ARGUMENTS = ("_setup_devices", "__cached__setup_devices", "distributed_state", "_n_gpu")
_OF_TRAINER = (
    *("accelerator", "gather_function", "model_wrapped", "is_model_parallel"),
    *("_train_batch_size", "_memory_tracker", "_eval_dataloaders"),
)
# A constructor that names one of these may have computed anything from it.
_PROCESS_NAMES = frozenset(
    {"accelerator", "distributed_state", "world_size", "get_world_size", "process_index", "local_process_index"}
    | {"local_rank", "get_rank", "is_world_process_zero", "is_local_process_zero", "train_batch_size"}
)
# Those whose constructors have been read, and keep nothing of it but what is made anew here.
_UNDERSTOOD = frozenset({"TrainingArguments", "Trainer", "SFTTrainer"})
# Marks the Rust tokenizer inside one of transformers', whose state has the options of the last call.
_SET_BY_EACH_CALL = "_nbddp_set_by_each_call"
_CALL_OPTIONS = re.compile(rb'"truncation":.*?,"padding":.*?,(?="added_tokens")')

RELOCATION = Feature(
    "sending a Trainer",
    "Make TrainingArguments and the Trainer in the %%ddp cell.",
    needs=[
        *(f"{_ARGUMENTS}.{name}" for name in ("_setup_devices", "_n_gpu", "distributed_state")),
        *(f"{_TRAINER}.{name}" for name in ("create_accelerator_and_postprocess", "_move_model_to_device")),
        *(f"{_TRAINER}.{name}" for name in ("_train_batch_size", "_memory_tracker", "place_model_on_device")),
    ],
)

_ON_LOG = "transformers.trainer_callback:CallbackHandler.on_log"
METRICS = Feature(
    "following a Trainer's metrics", "What it logs gets no chart. Call `nbddp.log` in a callback.", patches=[_ON_LOG]
)

_received: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def follow_metrics(record: Callable[[Any, Mapping[str, Any]], None]) -> None:
    """From now on, `record` gets the step and the values whenever a Trainer logs."""

    @METRICS.or_else(None)
    def pass_on(arguments: Any, state: Any, control: Any, logs: Any) -> None:
        # As with its own loggers. It has averaged them over the ranks already.
        if state.is_world_process_zero:
            record(state.global_step, logs)

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def on_log(handler: Any, *args: Any, **kwargs: Any) -> Any:
            # Afterwards, since callbacks may add values, or call nbddp.log themselves.
            control = stock(handler, *args, **kwargs)
            pass_on(*args, **kwargs)
            return control

        return on_log

    METRICS.patch_once_imported("transformers.trainer_callback", {_ON_LOG: wrap})


def _refuse_if_bound(obj: object, constructor: str) -> None:
    for kind in type(obj).__mro__:
        is_understood = kind.__name__ in _UNDERSTOOD and kind.__module__.startswith(("transformers.", "trl."))
        code = getattr(inspect.unwrap(vars(kind).get(constructor)), "__code__", None)  # type: ignore[arg-type]
        if code and not is_understood and (used := _PROCESS_NAMES.intersection(code.co_names)):
            _refuse(obj, f"{kind.__name__}.{constructor} uses `{min(used)}`")


def _refuse(obj: object, why: str) -> NoReturn:
    fix = "It came from the ranks. Make it again in a %%ddp cell." if _received.get(id(obj)) is obj else ""
    raise NotRelocatable(f"can be used only where it was made, since {why}", [type(obj).__name__], fix, True)


def _reduce_arguments(arguments: Any, to_ranks: bool) -> Reduction:
    if to_ranks:
        _refuse_if_bound(arguments, "__post_init__")
        if arguments.deepspeed:
            _refuse(arguments, "it sets DeepSpeed up")
    return without(arguments, _OF_ARGUMENTS, _set_up_arguments)


def _set_up_arguments(arguments: Any, state: dict[str, Any]) -> None:
    accelerate.separate_states()
    vars(arguments).update(state)
    _received[id(arguments)] = arguments
    arguments._setup_devices  # noqa: B018 (a cached property)


def _reduce_trainer(trainer: Any, to_ranks: bool) -> Reduction:
    if to_ranks:
        _refuse_if_bound(trainer, "__init__")
    # A Trainer seeds all generators as it is made. A seed that the user has set since then counts instead.
    is_seeded = to_ranks and sys.modules["torch"].initial_seed() == trainer.args.seed
    return without(trainer, _OF_TRAINER, functools.partial(_set_up_trainer, to_ranks, is_seeded))


def _set_up_trainer(in_rank: bool, is_seeded: bool, trainer: Any, state: dict[str, Any]) -> None:
    from transformers import logging, trainer_utils

    vars(trainer).update(state, model_wrapped=state["model"], is_model_parallel=False)
    arguments, model, _received[id(trainer)] = trainer.args, trainer.model, trainer
    # With more, a kernel that sees several GPUs would use DataParallel, which TRL's trainers cannot.
    arguments._n_gpu = min(1, arguments.n_gpu)
    trainer._train_batch_size = arguments.train_batch_size
    trainer._memory_tracker = trainer_utils.TrainerMemoryTracker(arguments.skip_memory_metrics)
    trainer.create_accelerator_and_postprocess()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    if not in_rank:
        return
    logging.set_verbosity(arguments.get_process_log_level())
    if trainer.place_model_on_device and getattr(model, "quantization_method", None) != "bitsandbytes":
        trainer._move_model_to_device(model, arguments.device)
    if is_seeded:
        (trainer_utils.enable_full_determinism if arguments.full_determinism else trainer_utils.set_seed)(
            arguments.seed
        )


def _reduce_callbacks(handler: Any, to_ranks: bool) -> Reduction:
    return emptied(handler, ["train_dataloader", "eval_dataloader"])


def _reduce_bars(callback: Any, to_ranks: bool) -> Reduction:
    return emptied(callback, ["training_bar", "prediction_bar"])


def _reduce_notebook_table(callback: Any, to_ranks: bool) -> Reduction | None:
    """A rank's Trainer has tqdm's bars instead, which show in the dashboard."""
    is_default = type(callback).__module__.startswith("transformers.")
    return (sys.modules["transformers.trainer_callback"].ProgressCallback, ()) if is_default else None


def _reduce_model(model: Any, to_ranks: bool) -> None:
    if (vars(model).get("_tp_size") or 1) > 1:
        fix = "Save it in a %%ddp cell with `save_pretrained`, and load that in the kernel."
        raise NotRelocatable("has layers that transformers has rewritten for tensor parallelism", fix=fix)


def _reduce_tokenizer(tokenizer: Any, to_ranks: bool) -> Reduction | None:
    """Using one must not count as changing it."""
    own = vars(tokenizer)
    if hasattr(own.get("_tokenizer"), "enable_padding"):
        setattr(own["_tokenizer"], _SET_BY_EACH_CALL, True)
    is_plain = "deprecation_warnings" in own and not hasattr(type(tokenizer), "__setstate__")
    return without(tokenizer, ["deprecation_warnings"], _set_up_tokenizer) if is_plain else None


def _set_up_tokenizer(tokenizer: Any, state: dict[str, Any]) -> None:
    vars(tokenizer).update(state, deprecation_warnings={})


def _reduce_backend(backend: Any, to_ranks: bool) -> Reduction | None:
    if not hasattr(backend, _SET_BY_EACH_CALL):
        return None
    make, arguments, json, *_ = backend.__reduce_ex__(5)
    return make, arguments, _CALL_OPTIONS.sub(b'"truncation":null,"padding":null,', json, count=1)


REDUCERS = guarded(
    RELOCATION,
    "TrainingArguments",
    {
        _ARGUMENTS: _reduce_arguments,
        _TRAINER: _reduce_trainer,
        "transformers.trainer_callback:CallbackHandler": _reduce_callbacks,
        "transformers.trainer_callback:ProgressCallback": _reduce_bars,
        "transformers.utils.notebook:NotebookProgressCallback": _reduce_notebook_table,
        "transformers.modeling_utils:PreTrainedModel": _reduce_model,
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase": _reduce_tokenizer,
        "tokenizers:Tokenizer": _reduce_backend,
    },
)
NEEDS_RANKS = ("does not support `nn.DataParallel`", "fsdp only works in distributed training")
