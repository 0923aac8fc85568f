"""The kinds of things that people define in cells.

Each has a cell, and an expression that makes a value. That is made in one process and arrives in another as `value`,
of which `check` must then hold there. The cells share one notebook, so their names must differ.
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
        "(grad_on.calls() + grad_on() - grad_on.calls(), five().__enter__(), fib(60),"
        " kind_of(1), kind_of(''), fib, grad_on)",
        "value == (-1, 5, 1548008755920, 'int', 'any', fib, grad_on)",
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
Settings.default.loaded = 2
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
    "annotations": Kind(
        """
import pydantic, typing
class Metres(typing.NamedTuple): value: float
def annotated(n: int, *, length: Metres | None = None) -> 'str': return n
@pydantic.validate_call
def validated(n: int): return n
def doubled(x: torch.Tensor) -> torch.Tensor: return x * 2
""",
        "(typing.get_type_hints(annotated), pydantic.validate_call(annotated)('3'), validated('4'),"
        " torch.library.custom_op('kinds::doubled', doubled, mutates_args=())(torch.ones(1)).item())",
        "value == ({'n': int, 'length': Metres | None, 'return': str}, 3, 4, 2)",
    ),
    "annotations of a local function": Kind(
        """
import types, typing, numpy.typing
Item = typing.TypeVar('Item')
def outer():
    def inner(a: Item, b: typing.Optional['int'], c: np.typing.NDArray[np.int8], d: types.FunctionType): return a
    return inner
""",
        "outer()",
        "value(1, 2, 3, 4) == 1 and str(value.__annotations__) == str(outer().__annotations__)",
    ),
    "enum whose method reads one of its members as a global": Kind(
        """
import enum
class Split(enum.Enum):
    TRAIN, TEST = [0, 8], [8, 10]
    def is_usual(self): return self is USUAL
USUAL = Split.TRAIN
""",
        "{Split.TRAIN: Split.TRAIN.is_usual(), Split([8, 10]): Split.TEST.value}",
        "value == {USUAL: True, Split.TEST: [8, 10]}",
    ),
    "objects that reduce to a name": Kind(
        """
class Marker:
    def __init__(self, name): self.name = name
    def __reduce__(self): return self.name
class Level(int):
    __slots__ = ()
    def __reduce_ex__(self, protocol): return 'Level.TOP'
NOTHING, Level.TOP = Marker('NOTHING'), Level(9)
""",
        "[NOTHING, Level.TOP]",
        "value[0] is NOTHING and value[1] is Level.TOP and (NOTHING.name, Level.TOP) == ('NOTHING', 9)",
    ),
    "reducers in copyreg": Kind(
        """
import copyreg, struct, threading
class Guarded:
    def __init__(self, n): self.n, self.lock = n, threading.Lock()
copyreg.pickle(Guarded, lambda each: (Guarded, (each.n,)))
copyreg.pickle(struct.Struct, lambda each: (struct.Struct, (each.format,)))
LAYOUT = struct.Struct('<hh')
""",
        "(Guarded(3), LAYOUT)",
        "type(value[0]) is Guarded and (value[0].n, value[1].size) == (3, 4)",
    ),
    "wrapper that forwards attributes": Kind(
        """
class Forwarding:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
""",
        "Forwarding('text')",
        "type(value) is Forwarding and value.upper() == 'TEXT'",
    ),
    "views": Kind(
        "import collections, types\nSIZES = {'a': 1}",
        "(SIZES.keys(), SIZES.values(), collections.OrderedDict(SIZES).items(), types.MappingProxyType(SIZES))",
        "[list(each) for each in value] == [['a'], [1], [('a', 1)], ['a']]"
        " and type(value[3]) is types.MappingProxyType",
    ),
    "open files": Kind(
        r"""
import gzip, os, pathlib
TEXT = 'é\r\nü\r\n'.encode('latin-1')
pathlib.Path('lines').write_bytes(TEXT), pathlib.Path('lines.gz').write_bytes(gzip.compress(TEXT))
def begun(file):
    file.readline()
    return file
""",
        "[begun(open('lines', encoding='latin-1')), begun(open('lines', encoding='latin-1', newline='')),"
        " begun(open('lines', 'rb')), begun(open('lines', 'rb', 0)), begun(gzip.open('lines.gz', 'rt', 9, 'latin-1'))]",
        r"[each.read() for each in value] == ['ü\n', 'ü\r\n', TEXT[3:], TEXT[3:], 'ü\n'] and value[0].name == 'lines'"
        " and all(os.path.samestat(os.fstat(each.fileno()), os.stat(each.name)) for each in value)",
    ),
    "deleted file": Kind(
        r"""
import os, pathlib
def deleted():
    pathlib.Path('gone').write_text('one\ntwo')
    file = open('gone')
    os.unlink('gone')
    file.readline()
    return file
""",
        "deleted()",
        "(value.name, value.read()) == ('gone', 'two')",
    ),
    "archives": Kind(
        """
import tarfile, zipfile
np.savez('arrays.npz', x=np.arange(3))
with tarfile.open('arrays.tgz', 'w:gz') as archive: archive.add('arrays.npz')
""",
        "(np.load('arrays.npz'), zipfile.ZipFile('arrays.npz'), tarfile.open('arrays.tgz'))",
        "value[0]['x'].tolist() == value[0].f.x.tolist() == np.load(value[1].open('x.npy')).tolist()"
        " == np.load(value[2].extractfile('arrays.npz'))['x'].tolist() == [0, 1, 2]",
    ),
}
