import collections
import functools
import types
import weakref
from unittest import mock

import pytest

from nbddp._introspect import bytecode, objects

NEEDLE = object()
calls = []


def refuse(*args):
    calls.append(args)
    raise RuntimeError("looked at")


class Meta(type):
    __getattr__ = __eq__ = __hash__ = __repr__ = refuse


def hostile(base):
    names = ("__getattribute__", "__iter__", "__len__", "__eq__", "__repr__", "__bool__", "items", "keys", "values")
    return Meta("Hostile", (base,), {**dict.fromkeys(names, refuse), "__class__": property(refuse)})


class Slotted:
    __slots__ = ("empty", "full")

    def __init__(self):
        self.full = NEEDLE

    def method(self):
        pass


def closure():
    held = NEEDLE
    return lambda: held


def words(root, **options):
    found = (part for part in objects.walk(root, **options) if part.obj is NEEDLE)
    return next((objects.in_words(part.path()) for part in found), None)


@pytest.mark.parametrize(
    ("root", "path"),
    [
        ({"a": [0, (NEEDLE,)]}, "['a'][1][0]"),
        ({("a", 1): collections.deque([NEEDLE])}, "[('a', 1)][0]"),
        ({Slotted(): NEEDLE}, "[<Slotted>]"),
        ([{NEEDLE}], "[0]{...}"),
        (Slotted().method, ".__self__.full"),
        (functools.partial(print, end=NEEDLE), ".keywords['end']"),
        (closure(), ".<closure>.held"),
        (lambda x=NEEDLE: x, ".__defaults__[0]"),
        (types.SimpleNamespace(_modules={"head": types.SimpleNamespace(w=NEEDLE)}), ".head.w"),
        (types.SimpleNamespace(far=[[NEEDLE]], near=NEEDLE), ".near"),
        (type("Class", (), {"held": NEEDLE}), None),
    ],
)
def test_the_shortest_path_to_a_part_is_found(root, path):
    assert words(root) == path


def test_a_walk_runs_no_code_of_the_objects():
    plain = hostile(object)()
    object.__setattr__(plain, "held", hostile(list)([hostile(dict)(key=hostile(tuple)([NEEDLE]))]))
    masked = type("Masked", (), {"__dict__": property(refuse)})()
    dead = weakref.proxy(set())
    assert words([dead, masked, mock.MagicMock(spec=dict), type(plain), plain]) == "[4].held[0]['key'][0]"
    assert bytecode.methods(type(plain))
    assert not calls


def test_a_walk_ends_at_its_limits_and_on_cycles():
    chain = [NEEDLE]
    for _ in range(50_000):
        chain = [chain]
    chain.append(chain)
    assert words(chain) == "[0]" * 50_001
    assert words(chain, limit=100) is None
    assert (words([[NEEDLE]], depth=1), words([[NEEDLE]], depth=2)) == (None, "[0][0]")
    assert words([(NEEDLE,)], inside=lambda obj: () if type(obj) is tuple else objects.parts(obj)) is None


def test_the_code_of_a_class_includes_bases_decorated_methods_and_inner_functions():
    class Base(collections.UserDict):
        @property
        def size(self):
            return 1

    class Child(Base):
        @functools.wraps(lambda self: [lambda: self.pin_memory("cpu")])
        def step(self):
            pass

        @functools.cached_property
        def size(self):
            return 2

    (method,) = bytecode.methods(Child, skip="collections")
    assert bytecode.uses(method.__code__).attributes == {"pin_memory"}
    assert "cpu" in bytecode.uses(method.__code__).strings
    assert [function(None) for function in bytecode.definitions(Child, "size")] == [2, 1]
