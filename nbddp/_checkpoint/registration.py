"""`checkpoint`, and what a recovery can ask of the folders that it has registered."""

from __future__ import annotations

import math
import numbers
import os
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import distributed
from .._data.loader import DataLoader
from .._introspect import notebook
from .._monitor import current
from .._wording import counted, quoted, some
from ..errors import NbddpError
from . import checkpoint_files, object_states, restoring, staging, writing
from .folder_saver import FolderSaver, SaveOptions, say
from .local_boundaries import LocalBoundaries
from .object_states import Registered
from .restoring import on_all_ranks
from .saving import listener


def checkpoint(
    folder: str | os.PathLike[str], *, every: int | None = None, minutes: float = 10, keep: int = 2, **objects: Any
) -> None:
    """Restore the objects from the folder's newest whole checkpoint, if it has one, and save them there from now on.

    Every rank must call it. Objects that are already registered with that folder are left as they are.
    They are saved with the random streams between two steps: `every` so many steps, or else every so many `minutes`,
    and when a cell that has trained them ends or is stopped. The newest `keep` checkpoints stay.
    An object is anything with state_dict() and load_state_dict(), or a dict, list, tensor or random generator.
    """
    if torch.utils.data.get_worker_info():
        raise NbddpError("checkpoint() is for the process that trains, and this is a loader's worker.")
    distributed.ensure_group()
    given: dict[str, Registered] = {}

    def check() -> tuple[Path, SaveOptions, list[str]]:
        arguments = _path(folder), _options(every, minutes, keep), sorted(objects)
        if not objects:
            raise TypeError('checkpoint() needs objects by name, as in checkpoint("run", model=model).')
        if staging.OWN in objects:
            raise ValueError(f"checkpoint() keeps its own data under the name `{staging.OWN}`. Choose another.")
        given.update({name: Registered(name, obj) for name, obj in objects.items()})
        # What cannot be saved must show now, and not after ten minutes of training.
        staging.stage(given, {}, None)
        return arguments

    (path, options, _), *others = everyone = on_all_ranks(check)
    for rank, theirs in enumerate(others, 1):
        for ours, other in zip(everyone[0], theirs, strict=True):
            if ours != other:
                raise ValueError(
                    "checkpoint() needs the same arguments on every rank, "
                    f"but rank 0 has {ours} and rank {rank} has {other}."
                )
    savers = listener()
    is_new = not any(on_all_ranks(lambda: path in savers.by_folder))
    saver = _saver_of(path, options)
    saver.wait()
    left = set[str]().union(*on_all_ranks(lambda: _already_registered(saver, given)))
    has_restored = _restore(saver, {name: each for name, each in given.items() if name not in left}, given)
    if not has_restored and is_new:
        _try_folder(path)
        say(f"{path} has no checkpoint yet, so this run starts from the beginning.{_kernel_hint(savers.boundaries)}")
    for name in sorted(left):
        _go_on_with(given[name].get())
        # Its settings have been edited or restored since it was made.
        if same := next((each for each in saver.registered.values() if each.get() is given[name].get()), None):
            same.wrapped_in(objects[name])
            given[name] = same
    for name in saver.lacking - given.keys():
        saver.registered.pop(name, None)
    saver.lacking = set()
    _register(saver, options, given)


def restore_spoiled() -> list[str]:
    """After a replacement, on all ranks: restore each folder that has lost shards. Returns lines for the user."""
    lines = []
    for saver in reversed(listener().by_folder.values()):
        if any(on_all_ranks(saver.spoiled_now)):
            saver.wait()
            alive = {name: saver.registered[name] for name in saver.objects()}
            try:
                _restore(saver, alive, alive)
            except NbddpError as error:  # A damaged folder must not keep the ranks from ever running a cell.
                lines.append(str(error))
    return lines


class _Described(NamedTuple):
    """A folder, for a new rank."""

    options: SaveOptions
    run: str
    steps: int
    saved_step: int | None
    saved: writing.Differences
    lacking: set[str]
    # Of each object, as `Registered` has them. They tell what was edited if its cell is run again.
    settings: dict[str, tuple[Any, Any]]


def describe() -> bytes:
    """What new ranks need in order to save what this one does. Empty if that is nothing."""
    found = {}
    for path, saver in listener().by_folder.items():
        alive = {name: saver.registered[name] for name in saver.objects()}
        if settings := {name: (each.settings, each.saved_settings) for name, each in alive.items()}:
            steps = saver.earlier_steps + saver.steps
            found[path] = _Described(
                saver.options, saver.run, steps, saver.saved_step, saver.saved, saver.lacking, settings
            )
    return pickle.dumps(found) if found else b""


def take_over(described: bytes, inherited: Mapping[tuple[Path, str], Any]) -> list[str]:
    """On all ranks, once the new ones have `inherited` those objects. Returns lines for the user."""
    lines, folders = [], pickle.loads(described)
    for path in listener().by_folder.keys() - folders.keys():
        del listener().by_folder[path]
    for path, folder in folders.items():
        saver, given = _saver_of(path, folder.options), {}
        if path not in listener().by_folder:
            saver.run, saver.earlier_steps = folder.run, folder.steps
            saver.saved_step, saver.saved = folder.saved_step, folder.saved
        for name, settings in folder.settings.items():
            if (path, name) in inherited:
                given[name] = Registered(name, inherited[path, name])
                given[name].settings, given[name].saved_settings = settings
        _register(saver, folder.options, given)
        absent = folder.settings.keys() - saver.objects().keys()
        saver.lacking = folder.lacking.union(*on_all_ranks(absent.copy))
        if saver.lacking:
            lines.append(
                f"Nothing more is saved to {path}, since a new rank lacks {quoted(sorted(saver.lacking))}. "
                "Make that again, and call nbddp.checkpoint again."
            )
    return lines


def _saver_of(path: Path, options: SaveOptions) -> FolderSaver:
    savers = listener()
    saver = savers.by_folder.get(path) or FolderSaver(path, options, savers.boundaries)
    saver.begin_if_ended()
    return saver


def _register(saver: FolderSaver, options: SaveOptions, given: dict[str, Registered]) -> None:
    saver.registered, saver.options = saver.registered | given, options
    saver.hold_objects()
    saver.group()  # Now, since a script may destroy the default group before its end.
    listener().by_folder[saver.folder] = saver


def _already_registered(saver: FolderSaver, given: dict[str, Registered]) -> set[str]:
    """Also a new model around weights that are, which may have been trained since the newest checkpoint."""
    spoiled = saver.spoiled | saver.spoiled_now()
    known = [obj for name, obj in saver.objects().items() if name not in spoiled]
    weights = {id(weight) for obj in known if isinstance(obj, torch.nn.Module) for weight in obj.parameters()}
    return {
        name
        for name, obj in ((name, each.get()) for name, each in given.items())
        if any(obj is each for each in known)
        or (isinstance(obj, torch.nn.Module) and not weights.isdisjoint(map(id, obj.parameters())))
    }


def _restore(saver: FolderSaver, wanted: dict[str, Registered], given: dict[str, Registered]) -> bool:
    """Returns whether there was a checkpoint to restore from. `wanted` is a part of `given`."""
    if not any(on_all_ranks(lambda: bool(wanted))):
        return False
    newest, damaged = restoring.newest_whole(saver.folder)
    if not newest:
        return False
    path, manifest = newest
    objects = saver.objects() | {name: each.get() for name, each in given.items()}
    names = [name for name in wanted if name in manifest["objects"]]
    # Whether the run goes back to that step, and does not only get a new optimizer or loader.
    is_whole = not any(isinstance(obj, torch.nn.Module) for name, obj in objects.items() if name not in wanted)
    states: dict[str, Any] = {}
    saved: writing.Differences = {}

    def read() -> Collection[str]:
        restoring.refuse_other_model(path, manifest, objects)
        stored = restoring.StoredState(path, manifest)
        states.update({name: stored.state_for(name, objects[name]) for name in names})
        states[staging.OWN] = stored.random()
        saved.update(writing.by_object(manifest["objects"], stored.differing_keys(), manifest["world_size"]))
        return stored.unified

    def load(kind: type) -> None:
        for name in [name for name in names if name in states and isinstance(objects[name], kind)]:
            state, earlier = states.pop(name), saver.registered.get(name)
            if earlier and earlier is not wanted[name]:
                state = object_states.with_edits(state, earlier.saved_settings, wanted[name].settings)
                wanted[name].saved_settings = earlier.saved_settings
            object_states.set_state(objects[name], state)

    unified, rates = on_all_ranks(read)[0], _learning_rates(objects, names)
    # Loaders go first, since they may still refuse.
    for kind in DataLoader, torch.nn.Module, object:
        on_all_ranks(lambda: load(kind))  # noqa: B023
    saver.run, saver.saved_step = manifest["run"], manifest["step"]
    saver.saved = saved
    saver.damaged |= damaged.keys()
    saver.spoiled -= set(names)
    if is_whole:
        saver.earlier_steps = manifest["step"] - saver.steps
        if random := states[staging.OWN]:
            object_states.set_random_state(random)
            saver.random_for = (random["loader"], random) if random["loader"] in names else None
    for name, why in damaged.items():
        say(f"{saver.folder / name} is damaged, and was passed over: {why}.")
    remarks = [f"Restored {quoted(names)} from step {manifest['step']:,}, in {path}."] if names else []
    if names and manifest["world_size"] != distributed.world_size():
        remarks.append(f"It was saved by {counted(manifest['world_size'], 'rank')}.")
    if unified:
        remarks.append(f"They differed in {quoted(unified)}, and now all have rank 0's.")
    if new := [name for name in wanted if name not in names]:
        remarks.append(f"The checkpoint has no {quoted(new)}, so that starts as it is.")
    if dropped := [name for name in manifest["objects"] if name not in objects]:
        remarks.append(f"Later checkpoints will not have {quoted(dropped)}, unless you pass that too.")
    if (restored := _learning_rates(objects, names)) != rates:
        remarks.append(f"The learning rate goes on at {some((f'{rate:g}' for rate in dict.fromkeys(restored)), 3)}.")
    say(" ".join(remarks) + _kernel_hint(current.boundaries))
    return True


def _go_on_with(obj: Any) -> None:
    """A loader that was stopped goes on in mid-epoch, as it would after a restore."""

    def position() -> Any:
        return obj.state_dict() if isinstance(obj, DataLoader) else None

    states = on_all_ranks(position)
    if all(states) and any(state["read"] for state in states):
        # An error can have left the ranks a batch apart.
        is_alike = len({repr((state["epoch"], state["read"])) for state in states}) == 1
        obj.load_state_dict(states[distributed.rank() if is_alike and len(states) > 1 else 0])


def _try_folder(path: Path) -> None:
    def begin() -> Path | None:
        try:
            return None if distributed.rank() and distributed.has_group() else checkpoint_files.begin(path)
        except OSError as error:
            raise NbddpError(
                f"Checkpoints cannot be written in {path}: {error.strerror}. Choose another folder."
            ) from None

    partial = on_all_ranks(begin)[0]
    assert partial
    try:
        restoring.require_shared(partial)
    finally:
        checkpoint_files.discard(partial)


def _kernel_hint(boundaries: object) -> str:
    has_magic = notebook.shell() and "ddp" in notebook.shell().magics_manager.magics["cell"]
    hint = " Only training in ordinary cells is saved. For the ranks, call it in a %%ddp cell."
    return hint if has_magic and isinstance(boundaries, LocalBoundaries) else ""


def _learning_rates(objects: dict[str, Any], names: list[str]) -> list[float]:
    optimizers = [objects[name] for name in names if isinstance(objects[name], torch.optim.Optimizer)]
    return [float(group["lr"]) for each in optimizers for group in each.param_groups if group.get("lr") is not None]


def _path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"checkpoint() takes a folder's path first, and not a {type(folder).__name__}.")
    if "://" in str(folder) or not str(folder):
        raise ValueError(f"checkpoint() takes the path of a folder on a mounted file system, and not {str(folder)!r}.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file, and checkpoint() takes a folder.")
    if (path / checkpoint_files.MANIFEST).exists():
        raise ValueError(
            f"{path} is one checkpoint. To go on from it, copy it into a new folder, and pass that folder."
        )
    return path


def _options(every: Any, minutes: Any, keep: Any) -> SaveOptions:
    for name, value in ("every", 1 if every is None else every), ("keep", keep):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, but is {value!r}.")
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real) or not 0 < float(minutes) <= math.inf:
        raise ValueError(f"minutes must be a number above 0, but is {minutes!r}.")
    return SaveOptions(every and int(every), float(minutes), int(keep))
