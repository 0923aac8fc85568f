"""A RankError is also of the class that the rank raised, and is nbddp's error all the same."""

import asyncio
import bdb
import copy
import dataclasses
import json
import pickle
import subprocess
import sys
import threading
import traceback

import pytest
import torch

import nbddp
from nbddp.errors import OptionError, rank_error

REGISTERED = []


class Coded(Exception):
    __slots__ = ("limit",)
    rank = property(lambda self: "its own")
    code = property(lambda self: self.args[0])

    def __init_subclass__(cls):
        REGISTERED.append(cls)

    def __new__(cls, code, *, limit):
        return super().__new__(cls)

    def __init__(self, code, *, limit):
        super().__init__(code)
        self.limit = limit


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    loss: float

    def __len__(self):
        return 0


class Refusing(type):
    def __init__(cls, name, bases, body):
        if bases != (Exception,):
            raise TypeError("final")


class Final(Exception, metaclass=Refusing):
    pass


class Forwarding(Exception):
    def __getattr__(self, name):
        return name


COMBINED = [
    (KeyError("key"), {}),
    (MemoryError(), {}),
    (torch.OutOfMemoryError("full"), {}),
    (FileNotFoundError(2, "No such file", "a.pt"), {"errno": 2, "filename": "a.pt"}),
    (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), {"object": b"\xff", "end": 1, "reason": "bad"}),
    (AttributeError("no x", name="x"), {"name": "x"}),
    (ModuleNotFoundError("no x", name="x"), {"name": "x", "msg": "no x"}),
    (json.JSONDecodeError("bad", "{", 1), {"pos": 1}),
    (subprocess.CalledProcessError(3, "ls", "out"), {"returncode": 3, "stdout": "out"}),
    (Coded(404, limit=2), {"code": 404, "limit": 2}),
    (Frozen(0.5), {"loss": 0.5}),
    (Forwarding(), {}),
]
PLAIN = [
    *(StopIteration(), StopAsyncIteration(), SystemExit(1), KeyboardInterrupt(), asyncio.CancelledError()),
    *(IndentationError("bad"), bdb.BdbQuit(), OptionError("bad"), nbddp.RankDied("nested"), Final()),
]
if sys.version_info >= (3, 11):
    PLAIN += [ExceptionGroup("many", [ValueError()])]  # noqa: F821


@pytest.mark.parametrize(("cause", "attributes"), COMBINED, ids=[type(cause).__name__ for cause, _ in COMBINED])
def test_it_has_the_class_and_the_attributes_and_nbddps_message(cause, attributes):
    error = rank_error("rank 1 raised\nthis", 1, cause)
    assert error.__cause__ is cause and error and error in {error}
    error.args = (f"{error}\nand that",)
    for each in (error, copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error))):
        assert isinstance(each, type(cause)) and isinstance(each, nbddp.RankError)
        assert (type(each).__name__, str(each), each.rank) == ("RankError", "rank 1 raised\nthis\nand that", 1)
        assert {name: getattr(each, name) for name in attributes} == attributes
        assert traceback.format_exception_only(each) == ["nbddp.RankError: rank 1 raised\nthis\nand that\n"]
    assert REGISTERED == []


@pytest.mark.parametrize("cause", PLAIN, ids=[type(cause).__name__ for cause in PLAIN])
def test_some_classes_give_a_plain_rank_error(cause):
    error = rank_error("rank 1 raised", 1, cause)
    assert (type(error), str(error), error.rank) == (nbddp.RankError, "rank 1 raised", 1)
    assert error.__cause__ is cause


def test_it_pickles_even_if_the_class_and_its_attributes_do_not():
    class Local(Exception):
        pass

    cause = Local()
    cause.lock, cause.step = threading.Lock(), 3
    loaded = pickle.loads(pickle.dumps(rank_error("rank 1 raised", 1, cause)))
    assert (type(loaded), str(loaded), vars(loaded)) == (nbddp.RankError, "rank 1 raised", {"rank": 1, "step": 3})
