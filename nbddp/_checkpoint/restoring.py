"""Find a folder's newest whole checkpoint, and load it. No object changes before all ranks have read all of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, TensorStorageMetadata

from .. import distributed
from .._compat.torch_tensors import is_dtensor
from .._fail_soft import cause, raise_if_from_handler
from .._wording import counted, name_ranks
from ..errors import NbddpError
from . import checkpoint_files, object_states
from .checkpoint_files import Damaged
from .staging import OWN
from .writing import key_of_rank

_T = TypeVar("_T")
_OTHER_FOLDER = "Nothing was changed. Give this run a folder of its own."


def on_all_ranks(work: Callable[[], _T]) -> list[_T]:
    """What it returns on each rank. If it fails on any, all raise."""
    if not distributed.has_group() or distributed.world_size() == 1:
        return [work()]
    try:
        made = work()
    except Exception as error:
        raise_if_from_handler(error)
        is_clear = type(error) in (Damaged, NbddpError, TypeError, ValueError)
        distributed.from_all_ranks(
            (None, error if is_clear else NbddpError(f"Rank {distributed.rank()}: {cause(error)}"))
        )
        raise
    answers = distributed.from_all_ranks((made, None))
    if failure := next((failure for _, failure in answers if failure), None):
        raise failure
    return [made for made, _ in answers]


def newest_whole(folder: Path) -> tuple[tuple[Path, dict[str, Any]] | None, dict[str, str]]:
    """It and its manifest, if there is one, and what is wrong with the newer ones, by their names."""
    damaged: dict[str, str] = {}
    for name in on_all_ranks(
        lambda: [] if distributed.rank() else [p.name for p in checkpoint_files.newest_first(folder)]
    )[0]:
        path = folder / name
        require_shared(path)
        found: list[Any] = on_all_ranks(lambda: _verified(path))  # noqa: B023
        if not (faults := [each for each in found if isinstance(each, str)]):
            return (path, found[0]), damaged
        damaged[name] = faults[0]
    if damaged:
        faults = [f"in {name}, {why}" for name, why in damaged.items()]
        raise NbddpError(
            f"{folder} has no whole checkpoint: {'; '.join(faults[:3])}. Nothing was changed. "
            "To start from the beginning, use another folder."
        )
    return None, damaged


def require_shared(path: Path) -> None:
    """Rank 0 sees it."""
    if blind := [rank for rank, sees in enumerate(on_all_ranks(path.exists)) if not sees]:
        raise NbddpError(
            f"On {name_ranks(blind)}, the folder is not the one that rank 0 has. "
            "Give all ranks the same folder, on a file system that all machines share."
        )


def refuse_other_model(path: Path, manifest: dict[str, Any], objects: Mapping[str, Any]) -> None:
    """By the names and kinds. `objects` has all that are to be saved there."""
    saved, kinds = manifest["objects"], {name: object_states.kind_of(obj) for name, obj in objects.items()}
    for name, kind in kinds.items():
        if saved.get(name, kind) != kind:
            raise NbddpError(f"In {path}, `{name}` is of the kind {saved[name]}, and here {kind}. {_OTHER_FOLDER}")
    models = [name for name, kind in saved.items() if kind == "model"]
    is_other = "model" in kinds.values() and models and kinds.keys().isdisjoint(models)
    if is_other or kinds.keys().isdisjoint(saved):
        names = ", ".join(f"`{name}`" for name in saved)
        raise NbddpError(f"{path} is from another model: it has {names}. {_OTHER_FOLDER} Or use those names.")


class StoredState:
    """What one rank reads of a checkpoint."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self._path, self._size = path, manifest["world_size"]
        self._reader = FileSystemReader(path)
        self._metadata = self._reader.read_metadata()
        self._stored = self._metadata.state_dict_metadata
        # The objects of which the ranks had different states, and now all get rank 0's.
        self.unified: list[str] = []

    def random(self) -> dict[str, Any] | None:
        key = f"{OWN}.random.{distributed.rank()}"
        return self._load({key: None})[key] if key in self._stored else None

    def differing_keys(self) -> list[str]:
        """Those of which the ranks had different values."""
        return [key.split(".", 3)[3] for key in self._stored if key.startswith(f"{OWN}.ranks.")]

    def state_for(self, name: str, obj: Any) -> Any:
        """Raises if it is another model's."""
        layout = self._load({(key := self._own(f"{OWN}.layouts.{name}")): None})[key]
        has_tensors = isinstance(obj, torch.nn.Module | torch.Tensor)
        present = object_states.state_of(obj) if has_tensors else None
        self._compare(name, layout["shapes"], object_states.shapes_of(obj, present))
        is_optimizer = isinstance(obj, torch.optim.Optimizer)
        if is_optimizer:
            like = self._fit_optimizer(name, obj, layout)
        else:
            entries: dict[str, Any] = {}
            object_states.take_apart(present if has_tensors else object_states.state_of(obj), (name,), entries)
            like = {key: value for key, (_, value) in entries.items()}
        keys = object_states.keys_in(layout["outline"])
        self._note_differences(name, obj, keys, like)
        dimensions = layout["sharded"]
        values = self._load({self._own(key): self._empty(key, like.get(key), dimensions.get(key)) for key in keys})
        # Models and optimizers put their tensors on the right device themselves.
        on_gpu = set(() if has_tensors or is_optimizer else layout["on_gpu"])

        def value_of(key: str) -> Any:
            return values[self._own(key)].to(distributed.device()) if key in on_gpu else values[self._own(key)]

        return object_states.put_together(layout["outline"], value_of)

    def _own(self, key: str) -> str:
        own = key_of_rank(key, distributed.rank())
        return own if self._size == distributed.world_size() and own in self._stored else key

    def _compare(self, name: str, saved: dict[str, Any], present: dict[str, Any]) -> None:
        for key in (*saved, *present):
            if key not in saved or key not in present:
                what = f"has no {key} here" if key in saved else f"had no {key} there"
            elif saved[key] != present[key] and None not in (saved[key], present[key]):
                what = f"had {key} of shape {saved[key]} there, and has {present[key]} here"
            else:
                continue
            raise NbddpError(f"{self._path} is from another model: `{name}` {what}. {_OTHER_FOLDER}")

    def _fit_optimizer(self, name: str, optimizer: Any, layout: dict[str, Any]) -> dict[str, Any]:
        """Give the outline the states that this rank keeps, whichever rank had them. Returns each key's weight."""
        own = f"{OWN}.layouts.{name}"
        keys = [key for key in (own, *(key_of_rank(own, rank) for rank in range(self._size))) if key in self._stored]
        states: dict[Any, Any] = {}
        for each in (*self._load(dict.fromkeys(keys)).values(), layout):
            if isinstance(each["outline"], dict) and isinstance(each["outline"].get("state"), dict):
                states |= each["outline"]["state"]
        if not states:
            return {}
        if isinstance(layout["outline"], str):
            # The rank that wrote this kept no state, and others did.
            layout["outline"] = {"param_groups": f"{name}.param_groups"}
        weights = object_states.own_weights(optimizer)
        states = layout["outline"]["state"] = {
            at: each for at, each in states.items() if at in weights or type(at) is not int
        }
        return {key: weights.get(at) for at, each in states.items() for key in object_states.keys_in(each)}

    def _note_differences(self, name: str, obj: Any, keys: list[str], like: dict[str, Any]) -> None:
        if self._size == distributed.world_size():
            return
        differing = [key for key in keys if any(key_of_rank(key, rank) in self._stored for rank in range(self._size))]
        if isinstance(obj, torch.nn.Module | torch.Tensor):
            # Not buffers, such as BatchNorm's, of which DistributedDataParallel also takes rank 0's.
            if any(isinstance(like.get(key), torch.nn.Parameter) for key in differing):
                raise NbddpError(
                    f"In {self._path}, each of {counted(self._size, 'rank')} had weights of its own in `{name}`. "
                    "Nothing was changed. Restore it on as many ranks."
                )
        elif differing:
            self.unified.append(name)

    def _empty(self, key: str, like: Any, dimensions: list[int | None] | None) -> Any:
        if not isinstance(stored := self._stored[self._own(key)], TensorStorageMetadata):
            return None
        size, dtype = stored.size, stored.properties.dtype
        if is_dtensor(like) and like.shape == size and size:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        if is_dtensor(like) and dimensions and len(dimensions) == like.device_mesh.ndim:
            # Such as Adafactor's, which is shaped unlike its weight.
            from torch.distributed import tensor

            placements = [tensor.Replicate() if each is None else tensor.Shard(each) for each in dimensions]
            return tensor.empty(size, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
        return torch.empty(size, dtype=dtype, device="cpu")

    def _load(self, targets: dict[str, Any]) -> dict[str, Any]:
        """The steps of torch.distributed.checkpoint's `load`, of which none needs another rank."""
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata, False)
        self._reader.set_up_storage_reader(self._metadata, False)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return targets


def _verified(path: Path) -> dict[str, Any] | str:
    """The manifest, or what is wrong with this rank's part of the files."""
    try:
        manifest = checkpoint_files.read_manifest(path)
        part, parts = (distributed.rank(), distributed.world_size()) if distributed.has_group() else (0, 1)
        checkpoint_files.verify(path, manifest, part, parts)
    except Damaged as error:
        return str(error)
    return manifest
