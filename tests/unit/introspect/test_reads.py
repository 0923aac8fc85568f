import pytest

from nbddp._introspect.cell_reads import find_reads, plain_python

CELLS = {
    "a = b": "b",
    "a = 1; a": "",
    "a += 1": "a",
    "a = a + 1": "a",
    "a.x = b[c] = 1": "a b c",
    "del a": "a",
    "a: T = b; c: int; c": "T b c int",
    "if t: a = 1\na": "t a",
    "if t: a = 1\nelse: a = 2\na": "t",
    "if t: a = 1\nelse: raise E\na": "t E",
    "for a in b: a\n": "b",
    "for a in b: pass\na": "a b",
    "while t: a; a = 1": "t a",
    "with f() as a: b = a\nb": "f",
    "try: a = f()\nexcept E as e: e\na": "f E a",
    "try: a = f()\nexcept E: a = 0\nfinally: c\na": "f E c",
    "match m:\n case [a, *b] if g: a, b\n case {'k': c, **d}: c, d": "m g",
    "[a + b for a in c if d for e in a]; a": "a b c d",
    "{k: v for k, v in d}": "d",
    "(a := 1); a": "",
    "t and (a := 1); a": "t a",
    "f'{a!r:{b}}'": "a b",
    "import a.b, c as d; from e import f; a, d, f, c": "c",
    "def f(x=a, *, y: T = b): return c": "a b T",
    "def f(x): return x + c + g()\ndef g(): return d\nf(1)": "c d",
    "def f(): return c\nc = 1\nf()": "",
    "@deco\ndef f(): return c": "deco c",
    "lambda x: x + a": "a",
    "class C(B, metaclass=M):\n a = b\n c = a\n def m(self): return d\na": "B M b a",
    "class C:\n def m(self): return d\nC()": "d",
    "await f(a)": "f a",
    "!echo {a.b} $c": "get_ipython a c",
    "x = !ls {a}\nx": "get_ipython a",
    "%time a = f(b)\na": "get_ipython f b",
    "%timeit -n 3 -r1 f()": "get_ipython f",
    "%%time\na = b\n!echo {c}": "get_ipython b c",
    "%time !echo $a": "get_ipython a",
    "def f(v):\n !cp $a {v} {b.c}\n %time g(v)\nf(1)": "get_ipython a b g",
    "class C:\n def m(self):\n  def inner():\n   x = !ls $a\nC()": "get_ipython a",
    "def f(): os.system('ls $a')\nf()": "os",
    "a?": "get_ipython a",
    "??a.b": "get_ipython a",
    "a.b*?": "get_ipython a",
    "this is not ( python": "",
}


@pytest.mark.parametrize("cell", CELLS)
def test_the_names_that_a_cell_reads(cell):
    assert find_reads(plain_python(cell)).names.keys() == set(CELLS[cell].split())


def test_a_read_knows_what_is_assigned_by_then():
    reads = find_reads("a = 1\nif t:\n    b = 2\n    f()\nf()")
    assert reads.names["f"] == {"a"} and reads.binds == {"a", "b"}


@pytest.mark.parametrize(
    ("cell", "doubtful"),
    [("a\nfrom m import *\na, b", {"b"}), ("f = lambda: (a, b)\na = 1", {"a"}), ("!echo $HOME", {"HOME"})],
)
def test_reads_that_may_never_happen_are_doubtful(cell, doubtful):
    assert find_reads(plain_python(cell)).doubtful == doubtful
