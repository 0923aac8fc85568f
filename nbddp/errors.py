"""The exceptions that users see."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import types
from collections.abc import Mapping
from typing import Any


class NbddpError(Exception):
    """Base of nbddp's errors."""

    __module__ = "nbddp"

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the kernel's frames, which say nothing about the fault.
        first, *rest = str(self).split("\n")
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {first}", *rest]


class OptionError(NbddpError, ValueError):
    """An option or argument makes no sense. The magics turn it into a one-line usage error."""


class SendError(NbddpError):
    """A value cannot be copied to another process."""

    __module__ = "nbddp"


class RankError(NbddpError):
    """A rank failed. `rank` is its number, and `__cause__` its own exception if it raised one.

    Where it can be, it is also an instance of that exception's class, and has its attributes.
    """

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


class RankDied(RankError):
    """A rank's process ended. `exitcode` is minus the signal's number if a signal ended it."""

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int = 0, exitcode: int | None = None) -> None:
        super().__init__(message, rank)
        self.exitcode = exitcode


class RankTimeout(RankError):
    """The time limit passed, or the ranks were in a deadlock."""

    __module__ = "nbddp"


class _CombinedError(RankError):
    """The first base of a RankError that is also of another class, so that none of this is left to that class."""

    rank = 0
    args = vars(BaseException)["args"]
    __str__, __repr__, __setstate__ = BaseException.__str__, BaseException.__repr__, BaseException.__setstate__
    __getattribute__ = BaseException.__getattribute__
    # A dataclass may be frozen, and has no hash.
    __setattr__, __eq__, __hash__ = BaseException.__setattr__, object.__eq__, object.__hash__

    def __init_subclass__(cls) -> None:
        """Libraries register their errors' classes in this hook, and one of ours would take the place of theirs."""

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        # The other class's would be asked for `__notes__` too, and its answer can break the showing of a traceback.
        if name.startswith("_") or not isinstance(self.__cause__, type(self).__bases__[1]):
            raise AttributeError(f"'RankError' object has no attribute {name!r}")
        return getattr(self.__cause__, name)

    def __copy__(self) -> RankError:
        return _with_state(str(self), type(self).__bases__[1], vars(self))

    def __reduce_ex__(self, protocol: object = None) -> Any:
        # Part by part, so that a class or an attribute that does not pickle, or does not load, costs only itself.
        parts = {}
        for name, value in {"__class__": type(self).__bases__[1], **vars(self)}.items():
            with contextlib.suppress(Exception):
                parts[name] = pickle.dumps(value)
        return _load_error, (str(self), parts)

    __reduce__ = __reduce_ex__


def rank_error(message: str, rank: int, cause: BaseException) -> RankError:
    """The error for an exception that was raised in a rank."""
    attributes = attributes_of(cause) if _can_combine(type(cause)) else {}
    error = _with_state(message, type(cause), attributes)
    error.rank, error.__cause__ = rank, cause
    return error


def attributes_of(error: BaseException) -> dict[str, Any]:
    """Its own, those in slots such as `errno`, and its properties, which often read `args`."""
    names = [name for name in vars(BaseException)["__dict__"].__get__(error) if type(name) is str]
    found = {}
    for name in {*names, *_descriptors(type(error))} - {"args", "_render_traceback_"}:
        if not name.startswith("__"):
            with contextlib.suppress(Exception):
                found[name] = getattr(error, name)
    return found


def new_error(kind: type[BaseException], args: tuple[Any, ...]) -> Any:
    """An instance, made without the class's own `__new__` and `__init__`, whose arguments are not known."""
    for base in kind.__mro__:
        if isinstance(new := vars(base).get("__new__"), types.BuiltinFunctionType):
            with contextlib.suppress(TypeError):  # Only one base in C has the right layout.
                BaseException.__init__(error := new(kind), *args)
                return error
    raise TypeError(f"cannot make a {kind.__name__}")


def _with_state(message: str, kind: type, attributes: Mapping[str, Any]) -> RankError:
    error = RankError(message)
    with contextlib.suppress(Exception):  # The class is final, say, or its metaclass refuses.
        error = new_error(_combined_class(kind), (message,)) if _can_combine(kind) else error
    vars(error).update(attributes)
    return error


def _can_combine(kind: type) -> bool:
    # The first two would end the caller's loop in silence. IPython shows the others in its own way, or not at all.
    special = {"StopIteration", "StopAsyncIteration", "BdbQuit", "SyntaxError", "BaseExceptionGroup"}
    # nbddp catches its own errors in the kernel, and takes them to be about the kernel.
    is_ours = any(str(base.__module__).partition(".")[0] == "nbddp" for base in kind.__mro__)
    return Exception in kind.__mro__[1:] and not is_ours and special.isdisjoint(base.__name__ for base in kind.__mro__)


@functools.lru_cache(maxsize=64)
def _combined_class(kind: type) -> type[RankError]:
    # Slots and properties would hide the attributes that were copied.
    body = {name: _Unset() for name in _descriptors(kind) if not hasattr(_CombinedError, name)}
    return types.new_class(
        "RankError", (_CombinedError, kind), exec_body=lambda space: space.update(body, __module__="nbddp")
    )


class _Unset:
    """A class's attribute that only an instance can have a value for."""

    def __get__(self, *_: object) -> Any:
        raise AttributeError


def _descriptors(kind: type) -> set[str]:
    members = ((name, value) for base in kind.__mro__ for name, value in vars(base).items())
    return {name for name, value in members if inspect.isdatadescriptor(value) and not name.startswith("__")}


def _load_error(message: str, parts: Mapping[str, bytes]) -> RankError:
    """Users' pickles hold this name."""
    state = {}
    for name, pickled in parts.items():
        with contextlib.suppress(Exception):
            state[name] = pickle.loads(pickled)
    return _with_state(message, state.pop("__class__", Exception), state)
