"""Pickle a device mesh so that it loads with another rank's own row and column.

Each row is a process group. A mesh that was made twice has two groups of the same ranks, and DTensor's caches give
results whichever of two equal meshes they saw first. A new rank cannot know which that was. So from a replacement on,
all meshes use the first of the groups that are alike.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ... import _model_registry, distributed
from ..._compat import torch_distributed, torch_fsdp, torch_resharding
from ..._compat.relocation import NotRelocatable, Reduction
from ..._introspect import heap


class _GroupKind(NamedTuple):
    ranks: tuple[int, ...]
    backend: str
    description: str


def unify(newcomers: Collection[int]) -> None:
    """On all ranks at once. A row of which no rank has survived gets a new group."""
    rows, has_changed = set[_GroupKind](), False
    for mesh in heap.instances(DeviceMesh):
        # It is half made, or its groups were destroyed.
        with contextlib.suppress(AttributeError, LookupError, RuntimeError, ValueError):
            groups = mesh.get_all_groups()
            for dim, kind in enumerate(map(_kind_of, groups)):
                rows.update(kind._replace(ranks=row) for row in _rows(mesh.mesh, dim))
            if (first := [_first(_kind_of(each)) for each in groups]) != groups:
                torch_resharding.set_groups(mesh, first)
                has_changed = True
    if has_changed:
        torch_resharding.follow_meshes(torch_fsdp.under_fsdp2(_model_registry.modules()))
        torch.compiler.reset()  # Compiled code knows a group by its name.
    for ranks, backend, description in sorted(set[_GroupKind]().union(*distributed.from_all_ranks(rows))):
        if set(ranks).issubset(newcomers):
            dist.new_group(list(ranks), backend=backend, group_desc=description)


def reduce(mesh: Any, is_resized: bool) -> Reduction:
    root, dims = torch_resharding.root_mesh(mesh), mesh.mesh_dim_names
    if root.size() != distributed.world_size():
        raise NotRelocatable("is on a device mesh that leaves some ranks out")
    if is_resized:
        if root.ndim > 1:
            raise NotRelocatable("is on a device mesh of several dimensions, which needs as many ranks as before")
        return _mesh, (None, mesh.device_type, dims, [])
    if root.ndim > 1 and not (dims and set(dims) <= set(root.mesh_dim_names or ())):
        raise NotRelocatable("is on a device mesh whose dimensions are flattened or have no names")
    if root.ndim > 1 and root is not mesh:
        return operator.getitem, (root, dims)
    return _mesh, (mesh.mesh.tolist(), mesh.device_type, dims, list(map(_kind_of, mesh.get_all_groups())))


def _mesh(ranks: list[Any] | None, device_type: str, dims: Any, senders: list[_GroupKind]) -> Any:
    """Without `ranks`, it is one row of all that there are."""
    groups: Any = [dist.group.WORLD]
    if ranks is not None:
        layout = torch.tensor(ranks, device="cpu")
        own = (next(row for row in _rows(layout, dim) if distributed.rank() in row) for dim in range(layout.ndim))
        groups = [_first(kind._replace(ranks=row)) for kind, row in zip(senders, own, strict=True)]
    device_type = device_type if device_type == "cpu" else distributed.device().type
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type, mesh_dim_names=dims)
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=dims)


def _rows(ranks: torch.Tensor, dim: int) -> list[tuple[int, ...]]:
    return [tuple(sorted(row)) for row in ranks.movedim(dim, -1).reshape(-1, ranks.size(dim)).tolist()]


def _kind_of(group: Any) -> _GroupKind:
    return _GroupKind(
        tuple(sorted(dist.get_process_group_ranks(group))), str(dist.get_backend(group)), group.group_desc
    )


def _first(kind: _GroupKind) -> Any:
    groups = torch_distributed.process_groups()
    return groups[min((name for name in groups if _kind_of(groups[name]) == kind), key=lambda name: (len(name), name))]
