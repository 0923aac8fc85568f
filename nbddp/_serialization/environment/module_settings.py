"""Settings on imported modules, such as `helper.SCALE = 2`: read them here, and make them in another process.

Comparing all modules would be slow, and would take their state for settings. So only these places are read: what a cell
assigns, and in the user's modules that a cell imports, their constants and the switches of libraries that they set.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import operator
import pickle
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ... import _log
from ..._fail_soft import fail_soft, raise_if_from_handler
from ..._introspect import notebook, objects, setting_sites, user_modules
from ..._introspect.notebook import MISSING
from ..._introspect.setting_sites import Site

# A module's name, and the path from it.
Place = tuple[str, objects.Path]
# The value's pickle, or None while it is not set. And the last cell that assigned it, since that counts as a change.
Settings = Mapping[Place, tuple[bytes | None, int]]

# What describes one process, or is followed in another way.
_NOT_SETTINGS = (
    *("sys.", "__main__.", "builtins.", "nbddp.", "os.environ", "logging."),
    *("torch.backends.cud", "torch.backends.fp32", "torch.backends.mkldnn"),
)
_PLAIN_PACKAGES = frozenset({"argparse", "collections", "datetime", "decimal", "fractions", "pathlib", "re", "types"})
_MOST_BYTES, _MOST_BYTES_EACH_CELL = 2**24, 2**12
_SPEC = (("attr", "__spec__"),)
_FINDING = fail_soft("find the settings on modules")


@dataclass
class _Watched:
    """What is known of one place."""

    # It counts as set once its value is another than this.
    default: object = MISSING
    cell: int = 0
    value: object = MISSING
    pickled: bytes | None = None
    is_told: bool = False


_watched: dict[Place, _Watched] = {}
# The assignments whose variable is yet to be seen as a module, and the cell that last made each.
_unresolved: dict[str, dict[Site, int]] = {}
# The dotted names that cells have imported, by variable, and the specs of the modules among them that were read.
_imports: dict[str, str] = {}
_read: dict[str, object] = {}
_modules_seen = _cells = 0
_is_listening = False
# In a process that follows another: by module, the pickles of its settings.
_wanted: dict[str, dict[objects.Path, bytes]] = {}


class _CellListener:
    """For IPython's `ast_transformers`. It changes nothing."""

    @staticmethod
    def visit(tree: Any) -> Any:
        with _FINDING:
            _hear(tree, has_run=False)
        return tree


def listen() -> None:
    """Hear of every cell from now on, and catch up with those that have run, or with the script."""
    global _is_listening
    if _is_listening:
        return
    _is_listening = True
    with _FINDING:
        if shell := notebook.shell():
            shell.ast_transformers.append(_CellListener)
            for source in shell.history_manager.input_hist_parsed:
                _hear(setting_sites.parse(source), has_run=True)
        elif script := user_modules.own_file(sys.modules["__main__"]):
            _hear(setting_sites.parse(_source(script)), has_run=True)


def stop_listening() -> None:
    global _is_listening
    _is_listening = False
    with contextlib.suppress(AttributeError, ValueError):
        notebook.shell().ast_transformers.remove(_CellListener)


def capture(*, for_ranks: bool = False) -> Settings:
    listen()
    with _FINDING:
        _resolve()
        _read_own_modules()
        return {place: (_pickled(place, each, for_ranks), each.cell) for place, each in list(_watched.items())}
    return {}


def follow(settings: Settings, reloaded: Iterable[str] = ()) -> None:
    """A module that is not imported yet gets its settings when it is."""
    for place, (pickled, _) in settings.items():
        module, path = place
        _watched.setdefault(place, _Watched(_value_at(place) if pickled is None else MISSING))
        if pickled is None:
            _wanted.get(module, {}).pop(path, None)
        else:
            import wrapt

            _wanted.setdefault(module, {})[path] = pickled
            wrapt.register_post_import_hook(functools.partial(_apply, place), module)
    for module in reloaded:
        for path in _wanted.get(module, ()):
            _apply((module, path), sys.modules.get(module))


# --- Finding the places ---


def _hear(tree: Any, has_run: bool) -> None:
    global _cells, _modules_seen
    sites = setting_sites.find(tree)
    _cells += 1
    if sites.imports:
        _imports.update(sites.imports)
        _modules_seen = 0
    for site in sites.assignments:
        # Its variable may be a function's own, or be gone by the end of the cell.
        if site.root in sites.imports and (place := _place_of(sites.imports[site.root], site.path, has_run)):
            _watch(place, site, _cells, has_run)
        else:
            _unresolved.setdefault(site.root, {})[site] = _cells
    if any(site.is_in_function for site in sites.assignments):
        _resolve(has_run)


def _resolve(has_run: bool = True) -> None:
    namespace = notebook.namespace()
    for root in _unresolved.keys() & (namespace.keys() | _imports.keys()) if _unresolved else ():
        if not (origin := _origin(root, namespace.get(root, MISSING))):
            continue
        # Before a cell runs, the variable may still be about to change.
        for site in [site for site in _unresolved[root] if has_run or site.is_in_function]:
            cell = _unresolved[root].pop(site)
            if place := _place_of(origin[0], origin[1] + site.path, has_run=True):
                _watch(place, site, cell, has_run)
        if not _unresolved[root]:
            del _unresolved[root]


def _origin(variable: str, value: object) -> Place | None:
    """The module that it is, or the place from which it was imported. Without a value, it is a function's own."""
    if issubclass(type(value), ModuleType):
        name = objects.variables(value).get("__name__")
        return (name, ()) if type(name) is str and sys.modules.get(name) is value else None
    if variable not in _imports:
        return None
    if value is MISSING and _imports[variable] in sys.modules:
        return _imports[variable], ()
    module, _, name = _imports[variable].rpartition(".")
    there = objects.variables(sys.modules.get(module)).get(name, MISSING)
    return (module, (("attr", name),)) if there is not MISSING and (value is MISSING or value is there) else None


def _watch(place: Place, site: Site, cell: int, has_run: bool) -> None:
    if not site.is_in_function:
        _watched[place] = _Watched(cell=cell)
    elif place not in _watched:
        # The function may never be called here, and the ranks may have a value of their own.
        _watched[place] = _Watched(MISSING if has_run else _value_at(place))


def _place_of(name: str, path: objects.Path, has_run: bool) -> Place | None:
    """From the last module on the way, which is the one to wait for. None if `name` is no module."""
    module = sys.modules.get(name)
    while module is not None and len(path) > 1 and path[0][0] == "attr":
        inner = objects.variables(module).get(path[0][1])
        if not issubclass(type(inner), ModuleType):
            if inner is None and not has_run:
                return None
            break
        if sys.modules.get(inner_name := objects.variables(inner).get("__name__", "")) is not inner:
            break
        module, name, path = inner, inner_name, path[1:]
    is_setting = module is not None and not _in_words((name, path)).startswith(_NOT_SETTINGS)
    return (name, path) if is_setting and not str(path[0][1]).startswith("__") else None


def _read_own_modules() -> None:
    global _modules_seen
    reloaded = {name for name, spec in _read.items() if _value_at((name, _SPEC)) is not spec}
    if _modules_seen == len(sys.modules) and not reloaded:
        return
    _modules_seen = len(sys.modules)
    named = {each for dotted in _imports.values() for each in (dotted, dotted.rpartition(".")[0])}
    for name in reloaded:
        del _read[name]
        # What was a constant may now be computed by each process.
        _watched.update(
            {at: _Watched(_value_at(at)) for at, each in _watched.items() if at[0] == name and not each.cell}
        )
    for name in named - _read.keys():
        if not (file := user_modules.own_file(sys.modules.get(name))) or not file.endswith(".py"):
            continue
        _read[name] = _value_at((name, _SPEC))
        tree = setting_sites.parse(_source(file))
        for variable, default in setting_sites.defaults(tree).items():
            place = _place_of(name, (("attr", variable),), has_run=True)
            if place and (place not in _watched or (name in reloaded and not _watched[place].cell)):
                _watched[place] = _Watched(default)
        sites = setting_sites.find(tree)
        for site in sites.assignments:
            place = _place_of(sites.imports.get(site.root, ""), site.path, has_run=True)
            if place and site.is_literal and not user_modules.own_file(sys.modules[place[0]]):
                _watched.setdefault(place, _Watched())


def _source(file: str) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        return Path(file).read_bytes()
    return b""


# --- Reading and setting their values ---


def _value_at(place: Place) -> Any:
    module, path = place
    try:
        return functools.reduce(_step, path, sys.modules[module])
    except Exception as error:
        raise_if_from_handler(error)
        return MISSING


def _step(owner: Any, step: objects.Step) -> Any:
    how, key = step
    if how == "attr":
        # A lazy module would import what it lacks, and a defaultdict invent it.
        return vars(owner)[key] if type(owner) is ModuleType else getattr(owner, key)
    return owner[key] if not isinstance(owner, dict) or key in owner else {}[key]


def _pickled(place: Place, watched: _Watched, for_ranks: bool) -> bytes | None:
    value = _value_at(place)
    if value is MISSING:
        # To pass on to its own workers what it has not had a use for itself.
        return None if place[0] in sys.modules else _wanted.get(place[0], {}).get(place[1])
    is_atom = objects.is_atom(value)
    if value is watched.value and (is_atom or not 0 < len(watched.pickled or b"") <= _MOST_BYTES_EACH_CELL):
        return watched.pickled
    watched.value = value
    if value is watched.default or (is_atom and type(value) is type(watched.default) and value == watched.default):
        return None
    watched.default, watched.pickled = MISSING, _plain_pickle(value)
    if watched.pickled is None:
        # It may be a model, which must not be kept in memory.
        watched.value = MISSING
        if for_ranks and watched.cell and not watched.is_told:
            watched.is_told = True
            _tell_not_plain(place)
    return watched.pickled


def _tell_not_plain(place: Place) -> None:
    """Unless it is a library's, or a %%ddp cell assigns it too."""
    assigns = re.compile(rf"\s*%%ddp\b(?s:.*)[.'\"]{re.escape(str(place[1][-1][1]))}\b['\"\]]* *[=,]")
    cells = shell.history_manager.input_hist_raw if (shell := notebook.shell()) else ()
    if user_modules.own_file(sys.modules.get(place[0])) and not any(map(assigns.match, cells)):
        _log.warn_once(f"`{_in_words(place)}` is not plain data, so the ranks keep their own. Set it there too.")


class _PlainPickler(pickle.Pickler):
    """Pickle asks about all but numbers, strings and the built-in containers."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        package = notebook.module_of(kind).partition(".")[0]
        if issubclass(kind, type) or kind is FunctionType or kind is type(len):
            is_plain = notebook.importable(obj)
        else:
            is_dtype = package == "torch" and kind.__name__ in ("dtype", "Size")
            is_plain = (
                is_dtype or package in (*_PLAIN_PACKAGES, "numpy") or issubclass(kind, enum.Enum | range | complex)
            )
        if not is_plain or (package == "numpy" and getattr(obj, "nbytes", 0) > _MOST_BYTES):
            raise pickle.PicklingError
        return NotImplemented


def _plain_pickle(value: object) -> bytes | None:
    # A function that replaces a library's is a patch for this process, as of tqdm's bars for the notebook's.
    if callable(value):
        return None
    stream = io.BytesIO()
    try:
        _PlainPickler(stream).dump(value)
    except Exception as error:
        raise_if_from_handler(error)
        return None
    return stream.getvalue() if stream.tell() <= _MOST_BYTES else None


def _apply(place: Place, module: object) -> None:
    *owners, (how, key) = place[1]
    if module is not None and (pickled := _wanted[place[0]].get(place[1])):
        with fail_soft(f"set `{_in_words(place)}` as in the notebook"):
            put: Any = setattr if how == "attr" else operator.setitem
            put(functools.reduce(_step, owners, module), key, pickle.loads(pickled))


def _in_words(place: Place) -> str:
    return place[0] + objects.in_words(place[1])
