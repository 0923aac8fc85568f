"""Find in source code what may be a setting on a module, such as `ImageFile.LOAD_TRUNCATED_IMAGES = True`."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from .objects import Path

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Those whose body is Python that runs in this process.
_PLAIN_MAGICS = ("time", "capture")


@dataclass(frozen=True)
class Site:
    """An assignment to an attribute or an item that `path` leads to from the variable `root`."""

    root: str
    path: Path
    is_in_function: bool
    is_literal: bool


@dataclass
class Sites:
    assignments: list[Site] = field(default_factory=list)
    # The dotted name that each import statement binds to a variable.
    imports: dict[str, str] = field(default_factory=dict)


def parse(source: str | bytes) -> ast.Module:
    """Empty if it is not valid."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])


def find(tree: ast.AST) -> Sites:
    found = Sites()
    for statement, is_in_function in _statements(tree):
        match statement:
            case ast.Import(names):
                tops = {each.name.partition(".")[0] for each in names if not each.asname}
                found.imports |= {top: top for top in tops} | {each.asname: each.name for each in names if each.asname}
            case ast.ImportFrom(str(module), names, 0):
                found.imports |= {each.asname or each.name: f"{module}.{each.name}" for each in names}
        for target, value in _assigned(statement):
            root, path = _split(target)
            if root and path:
                found.assignments.append(Site(root, path, is_in_function, type(value) is ast.Constant))
    return found


def defaults(tree: ast.Module) -> dict[str, object]:
    """A module's globals that start as a constant, and that its code leaves alone or sets to a caller's argument.

    The others are its state in one process, such as whether it has connected yet.
    """
    constants = {
        target.id: (value.value, target)
        for statement in tree.body
        for target, value in _assigned(statement)
        if type(target) is ast.Name and type(value) is ast.Constant
    }
    harmless = {target for _, target in constants.values()}
    stores = {node for node in _in_scope(tree) if type(node) is ast.Name}
    for function in (each for each, _ in _statements(tree) if isinstance(each, _FUNCTIONS)):
        statements = [each for each, _ in _statements(function)]
        if names := {name for each in statements if type(each) is ast.Global for name in each.names}:
            stores |= {node for node in ast.walk(function) if type(node) is ast.Name and node.id in names}
            arguments = {node.arg for node in ast.walk(function.args) if type(node) is ast.arg}
            pairs = (pair for each in statements for pair in _assigned(each))
            harmless |= {to for to, value in pairs if type(value) is ast.Name and value.id in arguments}  # type: ignore[misc]
    changing = {node.id for node in stores - harmless if type(node.ctx) is not ast.Load}
    return {name: value for name, (value, _) in constants.items() if name not in changing}


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _in_scope(child)


def _statements(node: ast.AST, is_in_function: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """Expressions are not entered, which makes this many times as fast as `ast.walk`."""
    for name in ("body", "orelse", "handlers", "finalbody", "cases"):
        for child in children if type(children := getattr(node, name, None)) is list else ():
            yield child, is_in_function
            match child:
                case ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), arguments)):
                    match arguments:
                        case [ast.Constant(magic), *_, ast.Constant(str(code))] if magic in _PLAIN_MAGICS:
                            child = parse(code)
            yield from _statements(child, is_in_function or isinstance(child, _FUNCTIONS))


def _assigned(statement: ast.AST) -> list[tuple[ast.expr, ast.expr | None]]:
    """Each target, and its value if that is written out."""
    match statement:
        case ast.Assign(targets, value):
            return [pair for target in targets for pair in _unpacked(target, value)]
        case ast.AnnAssign(target, _, value) if value:
            return [(target, value)]
        case ast.AugAssign(target):
            return [(target, None)]
        case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), value])):
            return [(ast.Attribute(owner, name), value)]
    return []


def _unpacked(target: ast.expr, value: ast.expr | None) -> list[tuple[ast.expr, ast.expr | None]]:
    if isinstance(target, ast.Tuple | ast.List):
        return [pair for each in target.elts for pair in _unpacked(each, None)]
    return [(target, value)]


def _split(target: ast.expr) -> tuple[str | None, Path]:
    match target:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(owner, name):
            root, path = _split(owner)
            return root, (*path, ("attr", name))
        case ast.Subscript(owner, ast.Constant(key)):
            root, path = _split(owner)
            return root, (*path, ("item", key))
    return None, ()
