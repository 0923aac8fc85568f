"""What FSDP keeps from a forward pass until the end of the backward pass, and how to drop it after a fault.

"FSDP2" is `fully_shard`, and "FSDP1" is the FullyShardedDataParallel wrapper. The functions take any modules.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .registry import Feature

_FSDP = "torch.distributed.fsdp"
_GROUP = f"{_FSDP}._fully_shard._fsdp_param_group:FSDPParamGroup"
_STATE = f"{_FSDP}._fully_shard._fsdp_state:FSDPState"
_HANDLE = f"{_FSDP}._flat_param:FlatParamHandle"

_PENDING_IN_GROUP = (
    "_all_gather_result _post_reduce_event _all_reduce_state _reshard_after_forward_event _partial_reduce_output"
)
_FLAGS_OF_HANDLE = "_needs_pre_forward_unshard _needs_pre_backward_unshard _ran_pre_backward_hook _prefetched"

FSDP2 = Feature(
    "recovering fully_shard",
    "After a fault, a model under fully_shard cannot be trained on.",
    needs=[
        f"{_FSDP}:FSDPModule._get_fsdp_state",
        f"{_STATE}._fsdp_param_groups|{_STATE}._fsdp_param_group",
        *(f"{_STATE}.{name}" for name in ("_lazy_init", "_is_root", "_state_ctx", "_modules_to_run_forward")),
        *(f"{_GROUP}.{name}" for name in ("_all_gather_result", "_post_forward_indices", "_sharded_state")),
    ],
)
FSDP1 = Feature(
    "recovering FullyShardedDataParallel",
    "After a fault, a FullyShardedDataParallel cannot be trained on.",
    needs=[
        f"{_HANDLE}.{name}" for name in ("_needs_pre_backward_unshard", "_training_state", "_local_shard", "reshard")
    ],
)


def under_fsdp2(modules: Iterable[Any]) -> list[Any]:
    return _of_kind(modules, "FSDPModule")


def under_fsdp1(modules: Iterable[Any]) -> list[Any]:
    """Without those whose constructor has failed."""
    return [each for each in _of_kind(modules, "FullyShardedDataParallel") if "_fsdp_wrapped_module" in each._modules]


def _of_kind(modules: Iterable[Any], name: str) -> list[Any]:
    kind = getattr(sys.modules.get(_FSDP), name, ())
    return [each for each in modules if issubclass(type(each), kind)]


def is_flat(weight: Any) -> bool:
    """Whether it is FSDP1's. Its data is a shard between steps, and the whole during a pass."""
    return bool(getattr(weight, "_fsdp_flattened", False))


@FSDP2.or_else(False)
def reset_fsdp2(modules: list[Any]) -> bool:
    """Leave the shards in the modules, and no pass under way. The shards' gradients stay. Safe to repeat.

    torch's `reset_iter_state` is new, waits for collectives that were aborted, keeps the unsharded gradients, and
    trusts flags that an interrupt can leave wrong.
    """
    states = list(dict.fromkeys(each._get_fsdp_state() for each in modules))
    roots = [state for state in states if state._is_root]
    for state in states:
        for group in param_groups(state):
            vars(group).update(dict.fromkeys(_PENDING_IN_GROUP.split()), _module_fqn=None)
            # A loop that accumulates gradients turns these off for a while.
            group.reduce_grads = group.all_reduce_grads = group.reshard_after_backward = True
            group._post_forward_indices.clear()
            for weight in group.fsdp_params:
                # Before its first pass, the module may have other parameters than FSDP last saw.
                if state._is_root is not None or not group.is_sharded:
                    weight.to_sharded()
                weight.unsharded_accumulated_grad = weight.grad_offload_event = None
                if hasattr(weight, "_unsharded_param"):
                    weight._unsharded_param.grad = None
            group._training_state = type(group._training_state).IDLE
            group._sharded_state = type(group._sharded_state).SHARDED
        state._modules_to_run_forward.clear()
        state._training_state = type(state._training_state).IDLE
        state._is_root, state._state_ctx = None, type(state._state_ctx)()
    for root in roots:
        # This makes anew what the states share, and the fault may have cut it short. It may also have been its error.
        with contextlib.suppress(RuntimeError, ValueError, AssertionError):
            root._lazy_init()
    return True


@FSDP1.or_else(False)
def reset_fsdp1(wrappers: list[Any]) -> bool:
    """As `reset_fsdp2`. It does what the end of a backward pass would, without a collective."""
    for wrapper in wrappers:
        wrapper.training_state = type(wrapper.training_state).IDLE
        wrapper._post_backward_callback_queued, wrapper._sync_gradients = False, True
        # The first pass has collectives of its own, so all ranks must agree on whether the next is one.
        order = wrapper._exec_order_data
        order._iter = order.current_order_index = 0
        order.handles_pre_forward_order, order.handles_post_forward_order = [], []
    for handle in _handles(wrappers):
        flat = handle.flat_param
        vars(handle).update(dict.fromkeys(_FLAGS_OF_HANDLE.split(), False))
        handle._pre_forward_order_index = handle._post_forward_index = None
        handle._training_state = type(handle._training_state).IDLE
        if hook := vars(flat).pop("_post_backward_hook_state", None):
            hook[-1].remove()
        vars(flat).pop("_saved_grad_shard", None)
        flat._post_backward_called = False
        if handle._use_orig_params:
            flat.grad = None
        if hasattr(flat, "_local_shard"):
            handle.reshard(False)
            for buffer in _buffers(flat):
                buffer.untyped_storage().resize_(0)
    return True


@FSDP2.or_else([])
def fsdp2_buffers(modules: list[Any]) -> list[Any]:
    """The tensors into which weights are gathered. Their memory comes and goes."""
    groups = (group for each in modules for group in param_groups(each._get_fsdp_state()))
    return [tensor for group in groups for weight in group.fsdp_params for tensor in weight.all_gather_outputs]


@FSDP1.or_else([])
def fsdp1_buffers(wrappers: list[Any]) -> list[Any]:
    return [buffer for handle in _handles(wrappers) for buffer in _buffers(handle.flat_param)]


@FSDP1.or_else([])
def fsdp1_shards(wrappers: list[Any]) -> list[Any]:
    """This rank's shards, also during a pass."""
    return [getattr(handle.flat_param, "_local_shard", handle.flat_param) for handle in _handles(wrappers)]


@FSDP1.or_else({})
def fsdp1_layouts(wrappers: list[Any]) -> dict[int, tuple[list[int], int]]:
    """By a weight's id: the ranks that train it together, and which of its shards this one has."""
    dist, found = sys.modules["torch.distributed"], {}
    for handle in _handles(wrappers):
        is_hybrid = "HYBRID" in handle._sharding_strategy.name
        ranks = dist.get_process_group_ranks(dist.group.WORLD if is_hybrid else handle.process_group)
        for weight in handle.flat_param._params or [handle.flat_param]:
            found[id(weight)] = ranks, handle.rank if handle.uses_sharded_strategy else 0
    return found


def param_groups(state: Any) -> list[Any]:
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def _handles(wrappers: list[Any]) -> list[Any]:
    return [wrapper._handle for wrapper in wrappers if wrapper._handle]


def _buffers(flat: Any) -> Iterator[Any]:
    names = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
    return (vars(flat)[name] for name in names if name in vars(flat))
