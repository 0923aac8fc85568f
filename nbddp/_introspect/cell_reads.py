"""Which of the notebook's names a cell needs, from its syntax tree."""

from __future__ import annotations

import ast
import contextlib
import re
import string
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType

from .._compat import ipython_syntax
from . import bytecode

FIXED_GPU = re.compile(r"cuda:\d+")
# Magics whose argument is Python code.
_CODE_MAGICS = frozenset({"capture", "prun", "time", "timeit"})
# Those whose argument names an object. The first three are what `?` and `??` become.
_HELP_MAGICS = frozenset({"pinfo", "pinfo2", "psearch", "pdef", "pdoc", "pfile", "psource"})
_SHELL_CALLS = frozenset({"getoutput", "run_cell_magic", "run_line_magic", "system"})


@dataclass
class Reads:
    # The names that may be read before they are assigned, each with those that are assigned by then.
    names: dict[str, frozenset[str]] = field(default_factory=dict)
    # Of those, the ones that the cell may well not need, so that it is no error if they cannot be sent.
    doubtful: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    # The globals of the functions and classes that the cell defines, by the name of each; "" for lambdas.
    deferred: dict[str, set[str]] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)
    gpu_literals: set[str] = field(default_factory=set)


def find_reads(source: str) -> Reads:
    """`source` is plain Python: IPython's syntax has been turned into calls. Invalid code reads nothing."""
    finder = _ReadFinder()
    finder.block(parse(source))
    finder.reads.doubtful |= finder.indirect & finder.reads.binds
    finder.reads.doubtful -= finder.certain
    return finder.reads


def names_in_commands(code: CodeType) -> set[str]:
    """The globals in a function's magics and shell commands, which its code has only as text."""
    found: set[str] = set()
    for each in bytecode.nested(code) if "get_ipython" in bytecode.uses(code).reads else ():
        finder = _ReadFinder()
        for method, texts in bytecode.calls_with_text(each, _SHELL_CALLS):
            finder.command(method, texts)
        found |= finder.reads.names.keys() - {*each.co_varnames, *each.co_cellvars, *each.co_freevars}
    return found


class _ReadFinder(ast.NodeVisitor):
    """Walks in the order of execution. `_assigned` has the names that are assigned on every path so far."""

    def __init__(self) -> None:
        self.reads = Reads()
        self.certain: set[str] = set()
        self.indirect: set[str] = set()
        self._assigned: frozenset[str] = frozenset()
        self._after_star = False
        self._in_class = False

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _read(self, name: str, *, indirect: bool = False, doubtful: bool = False) -> None:
        waiting, seen = [(name, indirect)], {name}
        while waiting:
            name, indirect = waiting.pop()
            if name not in self._assigned:
                earlier = self.reads.names.get(name)
                self.reads.names[name] = self._assigned if earlier is None else earlier & self._assigned
                unsure = doubtful or self._after_star
                (self.reads.doubtful if unsure else self.indirect if indirect else self.certain).add(name)
            # Whoever gets hold of a function may call it.
            inner = self.reads.deferred.get(name, set()) - seen
            seen |= inner
            waiting += [(each, True) for each in sorted(inner)]

    def _bind(self, name: str | None) -> None:
        if name:
            self._assigned |= {name}
            if not self._in_class:
                self.reads.binds.add(name)

    def _paths(self, *paths: Iterable[ast.AST | None]) -> None:
        """Exactly one of these runs."""
        start, ends = self._assigned, []
        for path in map(list, paths):
            self._assigned = start
            self.block(path)
            if not path or not isinstance(path[-1], ast.Raise | ast.Break | ast.Continue):
                ends.append(self._assigned)
        self._assigned = frozenset.intersection(*ends) if ends else start

    def _globals_of(self, node: ast.stmt | ast.expr) -> set[str]:
        """What the functions inside `node` read when they are called."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
                compiled = compile(ast.Module([statement], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        except (SyntaxError, ValueError):
            return set()
        found: set[str] = set()
        for inner in (each for each in compiled.co_consts if isinstance(each, CodeType)):
            uses = bytecode.uses(inner)
            found.update(uses.reads, names_in_commands(inner))
            self.reads.binds |= uses.writes
            self.reads.attributes |= uses.attributes
            self.reads.gpu_literals.update(filter(FIXED_GPU.fullmatch, uses.strings))
        return found

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._read(node.id)
        if not isinstance(node.ctx, ast.Load):
            self._bind(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.reads.attributes.add(node.attr)
        self.visit(node.value)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and FIXED_GPU.fullmatch(node.value):
            self.reads.gpu_literals.add(node.value)

    def generic_visit(self, node: ast.AST) -> None:
        """The order in which a node's children run, where that is not once each and as they are listed."""
        match node:
            case ast.Assign():
                self.block([node.value, *node.targets])
            case ast.AugAssign() | ast.NamedExpr():
                if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                    self._read(node.target.id)
                self.block([node.value, node.target])
            case ast.AnnAssign():
                self.block([node.value, node.target if node.value else None, node.annotation])
            case ast.If():
                self.visit(node.test)
                self._paths(node.body, node.orelse)
            case ast.IfExp():
                self.visit(node.test)
                self._paths([node.body], [node.orelse])
            case ast.BoolOp():
                self.visit(node.values[0])
                self._paths(node.values[1:], [])
            case ast.For() | ast.AsyncFor() | ast.While():
                self.visit(node.test if isinstance(node, ast.While) else node.iter)
                self._paths([getattr(node, "target", None), *node.body], [])
                self._paths(node.orelse, [])
            case ast.Match():
                self.visit(node.subject)
                self._paths(*([case.pattern, case.guard, *case.body] for case in node.cases), [])
            case ast.MatchAs(name=name) | ast.MatchStar(name=name) | ast.MatchMapping(rest=name):
                super().generic_visit(node)
                self._bind(name)
            case ast.ExceptHandler():
                self.block([node.type])
                self._bind(node.name)
            case _:
                super().generic_visit(node)

    def visit_Try(self, node: ast.Try) -> None:
        start = self._assigned
        self._paths([*node.body, *node.orelse], *([handler, *handler.body] for handler in node.handlers))
        end, self._assigned = self._assigned, start
        self.block(node.finalbody)
        self._assigned |= end

    visit_TryStar = visit_Try  # type: ignore[assignment]

    def visit_alias(self, node: ast.alias) -> None:
        if node.name == "*":
            self._after_star = True
        else:
            self._bind(node.asname or node.name.partition(".")[0])

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.block([*node.decorator_list, node.args, node.returns])
        self._define(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.block([*node.decorator_list, *node.bases, *node.keywords])
        outside = self._assigned, self._in_class
        self._in_class = True
        self.block(node.body)
        self._assigned, self._in_class = outside
        self._define(node)

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._bind(node.name)
        if self._in_class:
            return
        body = node.body if isinstance(node, ast.ClassDef) else [node]
        self.reads.deferred.setdefault(node.name, set()).update(*map(self._globals_of, body))
        if node.decorator_list:
            self._read(node.name, indirect=True, doubtful=True)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.visit(node.args)
        names = self._globals_of(node)
        self.reads.deferred.setdefault("", set()).update(names)
        for name in sorted(names):
            self._read(name, indirect=True)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        # From Python 3.12 most comprehensions have no code of their own, so they are walked, not compiled.
        start, in_class = self._assigned, self._in_class
        self.visit(node.generators[0].iter)
        if in_class:
            self._assigned &= self.reads.binds
        for index, clause in enumerate(node.generators):
            self.block([clause.iter if index else None])
            self._in_class = True  # Its variables are its own, as a class's are.
            self.visit(clause.target)
            self._in_class = in_class
            self.block(clause.ifs)
        self.block([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        self._assigned = start

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> None:
        super().generic_visit(node)
        call = node.func
        if isinstance(call, ast.Attribute) and call.attr in _SHELL_CALLS and ast.unparse(call.value) == "get_ipython()":
            texts = [arg.value for arg in node.args if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
            self.command(call.attr, texts)

    def command(self, method: str, texts: list[str]) -> None:
        """A magic or a shell command, which is a call of this method of the shell's."""
        magic, line, *body = (*texts, "", "") if method.endswith("_magic") else ("", *texts, "")
        argument = re.sub(r"^(\s*-[nrplsTD]\s*\S+|\s*-\S+)*\s*", "", line)
        if magic in _CODE_MAGICS:
            statements = [
                node for text in (argument * (magic != "capture"), *body) for node in parse(plain_python(text))
            ]
            self._paths(statements, *([[]] if magic == "timeit" else []))
            return
        for expression in re.findall(r"^\w+", argument) if magic in _HELP_MAGICS else _expansions(line):
            for inner in (inner for tree in parse(expression) for inner in ast.walk(tree)):
                if isinstance(inner, ast.Name):
                    self._read(inner.id, doubtful=True)


def plain_python(cell: str) -> str:
    """The cell with its magics and shell commands turned into calls, if IPython is installed."""
    if not re.search(r"(?m)^(?!#).*[%!?]|\A\s", cell):
        return cell
    try:
        return without_magics(cell)
    except Exception:  # The ranks will report a bad cell, or an IPython that does not work.
        return cell


def without_magics(cell: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    ipython_syntax.accept_shell_assignments(manager := TransformerManager())
    ipython_syntax.keep_line_numbers(manager)
    return str(manager.transform_cell(cell))


def _expansions(command: str) -> list[str]:
    """The Python expressions in a shell command: `{expression}` and `$name`."""
    found = re.findall(r"\$(\w+)", command)
    with contextlib.suppress(ValueError):
        found += [field for _, field, _, _ in string.Formatter().parse(command) if field]
    return found


def parse(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks will give them.
            return ast.parse(source).body
    except (SyntaxError, ValueError):
        return []
