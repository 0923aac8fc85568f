"""The kinds of things that people define in cells.

Each has a cell, and an expression for a value that is made in another process and comes back as
`value`, of which `check` must then hold in the kernel.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    cell: str
    make: str
    check: str


KINDS = {
    "class with a global": Kind(
        "FACTOR = 3\nclass Scaled:\n    def __init__(self, x): self.x = [0, x][1:][0] * FACTOR",
        "Scaled(2)",
        "type(value) is Scaled and value.x == 6",
    ),
    "dataclass": Kind(
        """
import dataclasses
@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)
    _: dataclasses.KW_ONLY
    y: int = 2
""",
        "(dataclasses.replace(Point(1), y=5), dataclasses.asdict(Point(3)),"
        " dataclasses.fields(Point)[0].default is dataclasses.MISSING)",
        "value == (Point(1, y=5), {'x': 3, 'tags': (), 'y': 2}, True)",
    ),
    "enums": Kind(
        """
import enum
class Colour(str, enum.Enum):
    RED = 'r'
    ROUGE = 'r'
    BLUE = 'b'
    def shout(self): return self.name + '!'
class Planet(enum.Enum):
    EARTH = (5.9, 6.3)
    def __init__(self, mass, radius): self.mass = mass
class Mode(enum.IntFlag):
    READ = enum.auto()
    WRITE = enum.auto()
""",
        "(Colour.ROUGE, Colour('b').shout(), list(Colour), Planet.EARTH, Planet.EARTH.mass, Mode.READ | Mode.WRITE)",
        "value == (Colour.RED, 'BLUE!', list(Colour), Planet.EARTH, 5.9, 3) and type(value[5]) is Mode",
    ),
    "named tuples and typed dicts": Kind(
        """
import collections, typing
Pair = collections.namedtuple('Pair', 'a b', defaults=[7])
class Batch(typing.NamedTuple):
    x: int
    def double(self): return self.x * 2
class Row(typing.TypedDict):
    a: int
""",
        "(Pair(1)._replace(a=2), Batch(4), Batch(4).double(), Row(a=1), Row.__required_keys__)",
        "value == ((2, 7), (4,), 8, {'a': 1}, {'a'}) and type(value[0]) is Pair and type(value[1]) is Batch",
    ),
    "abstract class and protocol": Kind(
        """
import abc, typing
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
Shape.register(range)
class Square(Shape):
    def area(self): return 4
@typing.runtime_checkable
class HasArea(typing.Protocol):
    def area(self): ...
""",
        "(Square(), Shape.__abstractmethods__, isinstance(range(1), Shape), isinstance(Square(), HasArea))",
        "type(value[0]) is Square and value[1:] == ({'area'}, True, True)",
    ),
    "generic and slotted": Kind(
        """
import typing
T = typing.TypeVar('T')
UserId = typing.NewType('UserId', int)
P = typing.ParamSpec('P')
class Box(typing.Generic[T]):
    __slots__ = ('item', '__secret')
    def __init__(self, item: T, call: typing.Callable[P, T] = None): self.item, self.__secret = item, UserId(5)
    def secret(self): return self.__secret
class IntBox(Box[int]):
    __slots__ = ()
""",
        "(IntBox(3), hasattr(IntBox(3), '__dict__'), Box[str]('a').item)",
        "type(value[0]) is IntBox and (value[0].item, value[0].secret(), *value[1:]) == (3, 5, False, 'a')",
    ),
    "mutual recursion": Kind(
        "def even(n): return n == 0 or odd(n - 1)\ndef odd(n): return n != 0 and even(n - 1)",
        "(even(10), odd(10), even)",
        "value == (True, False, even)",
    ),
    "decorators": Kind(
        """
import contextlib, functools
def counted(f):
    calls = 0
    @functools.wraps(f)
    def wrapper(*args):
        nonlocal calls
        calls += 1
        return f(*args)
    wrapper.calls = lambda: calls
    return wrapper
@counted
@torch.no_grad()
def grad_on(): return torch.is_grad_enabled()
@contextlib.contextmanager
def five(): yield 5
@functools.lru_cache(maxsize=None)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@functools.singledispatch
def kind_of(x): return 'any'
@kind_of.register
def _(x: int): return 'int'
""",
        "(grad_on(), grad_on.calls(), five().__enter__(), fib(60), kind_of(1), kind_of(''), fib, grad_on)",
        "value == (False, 1, 5, 1548008755920, 'int', 'any', fib, grad_on)",
    ),
    "super and descriptors": Kind(
        """
import functools
class Base:
    def name(self): return 'base'
    @classmethod
    def make(cls): return cls()
    @staticmethod
    def one(): return 1
class Derived(Base):
    class Inner: pass
    def name(self): return 'derived ' + super().name()
    @property
    def two(self): return 2
    @functools.cached_property
    def three(self): return 3
""",
        "(Derived.make(), Derived().name(), Derived.one(), Derived().two, Derived().three, Derived.Inner())",
        "type(value[0]) is Derived and value[1:5] == ('derived base', 1, 2, 3) and type(value[5]) is Derived.Inner",
    ),
    "metaclass and registry": Kind(
        """
class Strict(type):
    def __new__(meta, name, bases, body, **options):
        assert 'size' in body
        return super().__new__(meta, name, bases, body, **options)
    def describe(cls): return cls.__name__
class Plugin(metaclass=Strict):
    size = 0
    known = []
    def __init_subclass__(cls, *, key): cls.known.append(key)
class Small(Plugin, key='small'):
    size = 1
""",
        "(Small.describe(), Plugin.known, Small())",
        "value[:2] == ('Small', ['small']) and type(value[2]) is Small and Plugin.known == ['small']",
    ),
    "class that holds its own instance": Kind(
        """
class Settings:
    def __getstate__(self): return 'state'
    def __setstate__(self, state): self.loaded = np.sqrt(4)
Settings.default = Settings()
""",
        "float(Settings.default.loaded)",
        "value == 2",
    ),
    "own kind of property": Kind(
        """
class shouted(property):
    def __get__(self, obj, cls): return super().__get__(obj, cls).upper()
class Sign:
    @shouted
    def text(self): return 'stop'
""",
        "Sign().text",
        "value == 'STOP'",
    ),
    "weak references": Kind(
        """
import weakref
class Node: pass
tree = Node()
tree.child = Node()
tree.child.parent, tree.index = weakref.ref(tree), weakref.WeakValueDictionary(child=tree.child)
""",
        "(tree.child.parent() is tree, tree.index['child'] is tree.child)",
        "value == (True, True)",
    ),
    "sentinel": Kind("UNSET = object()\ndef is_unset(x=UNSET): return x is UNSET", "is_unset()", "value is True"),
    "exception with its own arguments": Kind(
        """
class Oops(Exception):
    def __init__(self, a, b):
        super().__init__(f'{a}-{b}')
        self.a = a
""",
        "Oops(1, 2)",
        "type(value) is Oops and str(value) == '1-2' and value.a == 1",
    ),
    "submodule": Kind("import xml.dom.minidom", "xml.dom.minidom.parseString('<a/>').toxml()[-4:]", "value == '<a/>'"),
    "attrs and pydantic": Kind(
        """
import attrs, pydantic
@attrs.define
class Span:
    start: int = attrs.field(converter=int)
    notes: list = attrs.Factory(list)
class Options(pydantic.BaseModel):
    rate: float = 0.1
    @pydantic.field_validator('rate')
    @classmethod
    def doubled(cls, rate): return 2 * rate
""",
        "(Span('3'), Options(rate='0.5'))",
        "value[0] == Span(3) and type(value[1]) is Options and value[1].rate == 1",
    ),
    "ctypes structure": Kind(
        "import ctypes\nclass Header(ctypes.Structure):\n    _fields_ = [('a', ctypes.c_int), ('b', ctypes.c_double)]",
        "(Header(1, 2.5).b, ctypes.sizeof(Header))",
        "value == (2.5, 16)",
    ),
    "autograd function": Kind(
        """
class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x * 3
    @staticmethod
    def backward(ctx, grad): return grad * 30
def gradient():
    x = torch.ones(1, requires_grad=True)
    Triple.apply(x).backward()
    return x.grad.item()
""",
        "gradient()",
        "value == 30",
    ),
    "torch.compile": Kind(
        """
@torch.compile(backend='eager')
def twice(x): return x * 2
compiled = torch.compile(torch.nn.Identity(), backend='eager')
""",
        "(twice(torch.ones(1)).item(), compiled(torch.ones(1)).item(), type(compiled).__name__)",
        "value == (2, 1, 'OptimizedModule')",
    ),
    "source and TorchScript": Kind(
        """
import inspect
def plus_one(x):
    return x + 1
class Adder(torch.nn.Module):
    def forward(self, x):
        return plus_one(x)
scripted, scripted_function = torch.jit.script(Adder()), torch.jit.script(plus_one)
""",
        "(inspect.getsource(plus_one), [f(torch.ones(1)).item() for f in"
        " (torch.jit.script(Adder()), scripted, scripted_function)])",
        "value == ('def plus_one(x):\\n    return x + 1\\n', [2, 2, 2])",
    ),
    "parametrized module": Kind(
        "normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))",
        "normed(torch.ones(2)).tolist()",
        "value == normed(torch.ones(2)).tolist()",
    ),
    "class made in the other process": Kind(
        "def factory():\n    class Local:\n        def word(self): return WORD\n    return Local()\nWORD = 'hi'",
        "factory()",
        "value.word() == 'hi'",
    ),
}
