"""The registry of what nbddp does to other libraries, and of what it knows about their insides.

Each patch and private name belongs to one `Feature`. A feature whose probe fails, or that later meets a changed
library, turns itself off with one line, and everything else goes on.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from .. import _log
from .._fail_soft import cause, raise_if_from_handler

_P = ParamSpec("_P")
_T = TypeVar("_T")

# What a library raises when a name, a signature or a layout is no longer the one that we know.
_CHANGED = (AttributeError, ImportError, LookupError, TypeError)

FEATURES: dict[str, Feature] = {}


class Feature:
    """Something that training can do without. `loss` is a sentence that says what the user then misses.

    `needs` has the private names and `patches` the replaced ones, each as "module:attribute.attribute". Names that
    differ between versions are joined by "|". The last part may be an attribute that a class sets on its instances.
    """

    def __init__(self, name: str, loss: str, *, needs: Iterable[str] = (), patches: Iterable[str] = ()) -> None:
        self.name, self.loss, self.needs, self.patches = name, loss, tuple(needs), tuple(patches)
        self.modules = frozenset(each.partition(":")[0] for each in (*self.needs, *self.patches))
        self._is_on: bool | None = None
        self._undo = contextlib.ExitStack()
        # wrapt cannot take a hook back, so only this one acts.
        self._waiting: object = None
        FEATURES[name] = self

    @property
    def is_on(self) -> bool:
        """The first use runs the probe, which imports the library."""
        if self._is_on is None:
            lacking = self.probe()
            self._is_on = True
            if lacking:
                self.turn_off(f"it has no {lacking[0].partition('|')[0].replace(':', '.')}")
        return self._is_on

    @property
    def library(self) -> str:
        return (*self.needs, *self.patches)[0].partition(":")[0].partition(".")[0]

    def probe(self) -> list[str]:
        """The names that the library lacks. It runs no tensor code, which would spoil later forks."""
        return [name for name in (*self.needs, *self.patches) if not any(map(_exists, name.split("|")))]

    def turn_off(self, reason: str) -> None:
        self._is_on = False
        _log.warn_once(f"This version of {self.library} is not as nbddp expects: {reason}. {self.loss}")

    def or_else(self, default: Any) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
        """Decorate a function that uses this feature's names. It returns `default` when the feature is off."""

        def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
            @functools.wraps(function)
            def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Any:
                try:
                    return function(*args, **kwargs) if self._is_on or self.is_on else default
                except _CHANGED as error:
                    raise_if_from_handler(error)
                    self.turn_off(cause(error))
                    return default

            return guarded

        return decorate

    def patch(self, name: str, wrap: Callable[[Any], Any]) -> None:
        """Put `wrap(the original)` in the place of one of `patches`, if the feature is on."""
        assert name in self.patches, name
        if not self.is_on:
            return
        owner, attribute = _owner_of(name)
        found = getattr(owner, attribute)
        original, ours = vars(owner).get(attribute, found), wrap(found)
        setattr(owner, attribute, ours)

        @self._undo.callback
        def restore() -> None:
            # If someone has wrapped ours in turn, it has to stay.
            if vars(owner).get(attribute) is ours:
                setattr(owner, attribute, original)

    def patch_once_imported(self, module: str, wraps: Mapping[str, Callable[[Any], Any]]) -> None:
        """`patch` each of these names now, or when the user imports `module`. A second call does nothing."""
        import wrapt

        def apply(_: object) -> None:
            for name, wrap in wraps.items() if self._waiting is apply else ():
                self.patch(name, wrap)

        if self._waiting is None:
            self._waiting = apply
            wrapt.register_post_import_hook(apply, module)

    def unpatch(self) -> None:
        self._waiting = None
        self._undo.close()


def probe_all() -> None:
    """At a rank's start, for the modules that it has imported. Others are probed when they are first used."""
    _log.forward_earlier_warnings()
    found = {each.name: each.is_on for each in list(FEATURES.values()) if all(map(sys.modules.get, each.modules))}
    for name, is_on in found.items() if _log.is_debugging() else ():
        _log.debug("%s is %s", name, "on" if is_on else "off")


def _owner_of(name: str) -> tuple[Any, str]:
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    return functools.reduce(getattr, owners, sys.modules.get(module) or importlib.import_module(module)), attribute


@functools.cache
def _exists(name: str) -> bool:
    try:
        owner, attribute = _owner_of(name)
    except (AttributeError, ImportError):
        return False
    return hasattr(owner, attribute) or (isinstance(owner, type) and attribute in _names_used_by(owner))


@functools.cache
def _names_used_by(kind: type) -> frozenset[str]:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    functions = (each.func if type(each) is functools.cached_property else each for each in members)
    methods = (inspect.unwrap(each) for each in functions if inspect.isfunction(each))
    codes: list[CodeType] = [method.__code__ for method in methods if hasattr(method, "__code__")]
    return frozenset(name for code in codes for name in code.co_names)
