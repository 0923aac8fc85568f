"""Notice assignments that leave a name with the very object that it had.

After `step = 0` in the kernel, `step += 1` in the ranks and `step = 0` in the kernel again, the
kernel's namespace looks untouched, yet its assignment is the latest. For the few names where that
matters, a call is put after each assignment in the cell's syntax tree.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterable
from typing import Any

_noted: set[str] = set()


def note(*names: str) -> None:
    _noted.update(names)


def take() -> set[str]:
    """The names that were assigned since the last call."""
    taken = set(_noted)
    _noted.difference_update(taken)
    return taken


class Marker:
    """An AST transformer, for IPython's `ast_transformers` or to call directly."""

    def __init__(self, contested: Callable[[], Container[str]]) -> None:
        self._contested = contested

    def visit(self, tree: Any) -> Any:
        if (names := self._contested()) and isinstance(tree, ast.Module):
            _mark_inside(tree, names)
        return tree


def _mark_inside(node: ast.AST, names: Container[str]) -> None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        declared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        names = {name for name in declared if name in names}
    for field, children in ast.iter_fields(node):
        if not isinstance(children, list):
            continue
        marked: list[Any] = []
        if field == "body" and isinstance(node, ast.For | ast.AsyncFor):
            marked += _call([node.target], names, node)
        for child in children:
            marked.append(child)
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                _mark_inside(child, names)
            if isinstance(child, ast.Assign):
                marked += _call(child.targets, names, child)
            elif isinstance(child, ast.AugAssign | ast.AnnAssign) and child.value:
                marked += _call([child.target], names, child)
        children[:] = marked


def _call(targets: Iterable[ast.expr], names: Container[str], at: ast.stmt) -> list[ast.stmt]:
    found = [
        node.id
        for target in targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in names
    ]
    if not found:
        return []
    # Not an expression statement, which IPython would take for the cell's result.
    statement = ast.parse(f"if __import__({__name__!r}, fromlist='*').note(*{found!r}): pass").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return [statement]
