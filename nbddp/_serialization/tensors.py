"""Reducers for torch's objects.

Tensors keep torch's own pickling, down to their storages. A storage becomes an out-of-band buffer, so
views, tied weights, sparse tensors and subclasses need no case of their own.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import xxhash

from .. import _optimizer_state, distributed
from .._compat import accelerate, torch_compile, torch_sharded, torch_tensors
from .._compat.relocation import same
from . import blobs, object_ids, receivers, torchscript
from .functions import CallOnLoad, Reduction

_USER_SHARED = "_nbddp_user_shared"
# Every other type of device is an accelerator.
_HOST_TYPES = ("cpu", "meta")
_SCALARS = (type(None), bool, int, float, str)
_DEVICE_IN_GRAPH = re.compile(r"\bdevice\(type='(?!cpu|meta)(\w+)'(?:, index=(\d+))?\)")

_host_copies: ContextVar[dict[int, Any] | None] = ContextVar("host_copies", default=None)


def reduce_torch(obj: Any, returning: bool, to_host: Callable[[Any], Any] | None) -> Reduction | None:
    """Reduce `obj` if it is one of torch's that needs it. What is `returning` goes to the CPU, unwrapped.

    Without `to_host`, the data of tensors is left out.
    """
    if isinstance(obj, torch.Tensor):
        return _reduce_tensor(obj, returning)
    if isinstance(obj, torch.UntypedStorage):
        return _reduce_storage(obj, returning, to_host)
    if isinstance(obj, torch.TypedStorage) and (parts := torch_tensors.typed_storage_parts(obj)):
        return torch_tensors.typed_storage, parts
    if isinstance(obj, torch.device) and obj.type not in _HOST_TYPES and not returning:
        return _own_device, (_name(obj),)
    if type(obj) is torch.Generator and obj.device.type not in _HOST_TYPES:
        return _generator, (_name(obj.device), obj.get_state().numpy().tobytes())
    if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        saved = obj.save_to_buffer({}) if to_host else b""
        return _load_script, (saved, isinstance(obj, torch.jit.ScriptFunction), returning)
    if isinstance(obj, torch.fx.GraphModule) and _DEVICE_IN_GRAPH.search(obj.code):
        return _reduce_graph(obj, returning)
    if isinstance(obj, torch.optim.Optimizer):
        if not (whole := returning and torch_sharded.whole_optimizer(obj, to_host is not None)):
            return _reduce_optimizer(obj)
        # Pickle lets `__newobj__` make only an object of the original's class.
        return object.__new__, (type(whole),), *(_reduce_optimizer(whole) or whole.__reduce_ex__(5))[2:]
    return _reduce_module(obj, returning, to_host is not None) if isinstance(obj, torch.nn.Module) else None


def is_model(obj: object) -> bool:
    return issubclass(type(obj), torch.nn.Module)


def unwrapped(obj: Any) -> Any:
    """What DistributedDataParallel, torch.compile or accelerate has wrapped. It runs no code of any other object's."""
    if not is_model(obj):
        return accelerate.unwrapped(obj)
    is_ddp = issubclass(type(obj), torch.nn.parallel.DistributedDataParallel)
    inner = getattr(obj, "module", obj) if is_ddp else torch_compile.uncompiled(obj)
    return obj if inner is obj else unwrapped(inner)


@contextlib.contextmanager
def keeping_host_copies(copies: dict[int, Any]) -> Iterator[None]:
    """For each storage that loads onto a GPU meanwhile, note the bytes that it came as: `copies[id] = (host, gpu)`."""
    token = _host_copies.set(copies)
    try:
        yield
    finally:
        _host_copies.reset(token)


def shared_by_user(storage: torch.UntypedStorage) -> bool:
    """Whether it is shared through `share_memory_()`, rather than by having passed a multiprocessing queue.

    A loader's batches and the arguments of a Process are in shared memory too, and must still be copied.
    """
    if storage.device.type != "cpu" or not storage.is_shared():
        return False
    if not torch_tensors.passed_between_processes(storage):
        setattr(storage, _USER_SHARED, True)
    return hasattr(storage, _USER_SHARED)


def is_same_memory_for_receivers(storage: torch.UntypedStorage) -> bool:
    if storage.device.type == "cpu" and storage.filename and os.path.exists(storage.filename):
        return receivers.current().shares_file(os.path.abspath(storage.filename))
    return bool(storage.nbytes()) and shared_by_user(storage) and receivers.current().shares_memory()


def storage_from(memory: bytes | bytearray | memoryview, device: str = "cpu") -> torch.UntypedStorage:
    """A storage with these bytes. A mapped file is used in place, and anything else is copied."""
    target = _own_device(device)
    if not len(memory):
        return torch.UntypedStorage(device=target)
    data = torch.frombuffer(bytearray(memory) if isinstance(memory, bytes) else memory, dtype=torch.uint8)
    storage = data.to(target, copy=not isinstance(memory, memoryview)).untyped_storage()
    if target.type != "cpu" and (copies := _host_copies.get()) is not None:
        copies[id(storage)] = data.untyped_storage(), storage
    return storage


def _name(device: torch.device) -> str:
    """What `_own_device` needs to know. A CUDA index is left out, or it would look like a user's "cuda:0"."""
    return "cuda" if device.type == "cuda" else str(device)


def _own_device(name: str) -> torch.device:
    """This process's counterpart of the sender's device. A rank has one, whatever the sender's accelerator."""
    device = torch.device(name)
    is_rank = distributed.DEVICE_VARIABLE in os.environ
    return distributed.device() if device.type == "cuda" or (is_rank and device.type not in _HOST_TYPES) else device


def _renamed(name: str, returning: bool) -> str:
    """For a device that is written into traced or scripted code."""
    if name in _HOST_TYPES:
        return name
    own = torch.device("cpu") if returning else _own_device(name)
    # Without an index it means the current GPU already.
    return name if name == own.type else str(own)


def _reduce_module(module: torch.nn.Module, returning: bool, with_data: bool) -> Reduction | None:
    if returning and (inner := unwrapped(module)) is not module:
        return same, (inner,)
    if returning and (whole := torch_sharded.reduce_module(module, with_data)):
        return whole
    if torch.nn.utils.parametrize.is_parametrized(module):
        # These refuse pickling only because their classes are made on the fly, and we can serialize such classes.
        return copyreg.__newobj__, (type(module),), vars(module)  # type: ignore[attr-defined]
    return None


def _reduce_tensor(tensor: Any, returning: bool) -> Reduction | None:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and (tensor.is_cpu or tensor.is_cuda):
        return None
    if returning and torch_tensors.is_dtensor(tensor):
        # Every rank must gather the same tensors, in the same order.
        whole, is_parameter = tensor.detach().full_tensor(), isinstance(tensor, torch.nn.Parameter)
        return (torch.nn.Parameter, (whole, tensor.requires_grad)) if is_parameter else (torch.Tensor.detach, (whole,))
    kind: Any = type(tensor)
    is_subclass = issubclass(kind, torch.nn.Parameter) and kind is not torch.nn.Parameter
    if is_subclass and kind.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__ and kind not in copyreg.dispatch_table:
        # torch would make it a plain Parameter, and quantized weights would lose the methods that move them.
        return _parameter, (kind, tensor.data, tensor.requires_grad), vars(tensor), None, None, _set_attributes
    # Wrapper subclasses, and the tensors of accelerators without storages, pickle their device themselves.
    device, has_device = tensor.device, False
    if device.type in _HOST_TYPES or type(tensor) in copyreg.dispatch_table:
        return None

    def replaced(part: Any) -> Any:
        nonlocal has_device
        if type(part) in (str, torch.device) and str(part) == str(device):
            has_device = True
            return torch.device("cpu") if returning else device
        return tuple(map(replaced, part)) if type(part) is tuple else part

    make, arguments, *rest = tensor.__reduce_ex__(5)
    arguments = replaced(arguments)
    return (make, arguments, *rest) if has_device else None


def _parameter(kind: Any, data: torch.Tensor, requires_grad: bool) -> Any:
    return torch.nn.Parameter.__new__(kind, data, requires_grad)


def _set_attributes(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


def _reduce_graph(module: torch.fx.GraphModule, returning: bool) -> Reduction:
    """It pickles as its attributes, among which is its source, with the devices that it was traced on."""
    source = CallOnLoad(_load_graph_source, (code := module.code, returning))
    make, (attributes, *others), *rest = module.__reduce__()
    attributes = {name: source if type(each) is str and each == code else each for name, each in attributes.items()}
    return make, (attributes, *others), *rest


def _load_graph_source(code: str, returning: bool) -> str:
    def renamed(found: re.Match[str]) -> str:
        return repr(torch.device(_renamed(":".join(filter(None, found.groups())), returning)))

    return _DEVICE_IN_GRAPH.sub(renamed, code)


def _reduce_optimizer(optimizer: Any) -> Reduction | None:
    kind: Any = type(optimizer)
    if not object_ids.has_default_reduce(kind) or not _optimizer_state.has_state(optimizer):
        return None
    layout = tuple(_optimizer_state.layout_of(optimizer).items())
    # torch pickles three attributes. Without its flags, an Adagrad cannot step on a GPU.
    dropped = vars(optimizer).items() if kind.__getstate__ is torch.optim.Optimizer.__getstate__ else ()
    scalars = tuple(sorted((name, value) for name, value in dropped if type(value) in _SCALARS))
    return *optimizer.__reduce_ex__(5), functools.partial(_set_optimizer_state, layout, scalars)


def _set_optimizer_state(layout: tuple[Any, ...], scalars: tuple[Any, ...], optimizer: Any, state: Any) -> None:
    vars(optimizer).update(scalars)
    optimizer.__setstate__(state)
    if not _optimizer_state.has_state(optimizer):
        return
    if isinstance(optimizer, torch.optim.LBFGS):
        # Its step needs a list of the parameters that only __init__ makes.
        new = vars(torch.optim.LBFGS(optimizer.param_groups[0]["params"]))
        vars(optimizer).update(new | vars(optimizer))
    _optimizer_state.note_arrival(optimizer, dict(layout))


def _generator(device: str, state: bytes) -> torch.Generator:
    """It stays on a GPU where there is one, since no generator on the CPU can continue its stream."""
    target = _own_device(device)
    if target.type == torch.device(device).type:
        return torch.Generator(target).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return torch.Generator(target).manual_seed(xxhash.xxh32_intdigest(state))


def _reduce_storage(storage: torch.UntypedStorage, returning: bool, to_host: Callable[[Any], Any] | None) -> Reduction:
    if storage.device.type == "meta":
        return _meta_storage, (storage.nbytes(),)
    if not returning and is_same_memory_for_receivers(storage):
        if storage.filename and os.path.exists(storage.filename):
            return _open_file, (os.path.abspath(storage.filename), storage.nbytes())
        return _open_shared, (torch_tensors.shared_storage_handle(storage),)
    device = "cpu" if returning else _name(storage.device)
    if not storage.nbytes() or not to_host:
        return storage_from, (b"", device)
    on_cpu = storage if storage.device.type == "cpu" else to_host(storage)
    return storage_from, (blobs.buffer_at(on_cpu.data_ptr(), on_cpu.nbytes(), owner=on_cpu), device)


def _open_shared(handle: tuple[Any, ...]) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = torch_tensors.open_shared_storage(handle)
    setattr(storage, _USER_SHARED, True)
    return storage


def _open_file(filename: str, size: int) -> Any:
    return torch.UntypedStorage.from_file(filename, True, size)


def _meta_storage(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def _load_script(saved: bytes, is_function: bool, returning: bool) -> Any:
    rename = functools.partial(_renamed, returning=returning)
    module = torch.jit.load(io.BytesIO(torchscript.with_devices(saved, rename)))
    return module.eval() if is_function else module
