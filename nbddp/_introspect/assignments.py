"""Notice assignments that leave a name with the very object that it had.

After `step = 0` in the kernel, `step += 1` in the ranks and `step = 0` in the kernel again, the
kernel's namespace looks untouched, yet its assignment is the latest. For the few names where that
matters, a call is put after each assignment in the cell's syntax tree.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterable
from typing import Any

_noted: dict[str, bool] = {}


def note(assigned: dict[str, bool]) -> None:
    _noted.update({name: reads_itself and _noted.get(name, True) for name, reads_itself in assigned.items()})


def take() -> dict[str, bool]:
    """The names that were assigned since the last call, each with whether that was only from its own old value."""
    return {name: _noted.pop(name) for name in list(_noted)}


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
            marked += _call(_names([node.target], ast.Store), names, node, node.iter)
        for child in children:
            marked.append(child)
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                _mark_inside(child, names)
            if isinstance(child, ast.Assign):
                marked += _call(_names(child.targets, ast.Store), names, child, child.value)
            elif isinstance(child, ast.AugAssign | ast.AnnAssign) and child.value:
                read = child.target if isinstance(child, ast.AugAssign) else child.value
                marked += _call(_names([child.target], ast.Store), names, child, read)
            elif isinstance(child, ast.Import | ast.ImportFrom) and getattr(child, "module", "") != "__future__":
                marked += _call([each.asname or each.name.partition(".")[0] for each in child.names], names, child)
        children[:] = marked


def _names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> list[str]:
    found = (node for each in nodes for node in ast.walk(each))
    return [node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def _call(assigned: list[str], names: Container[str], at: ast.stmt, *read: ast.expr) -> list[ast.stmt]:
    found = {name: name in _names(read) for name in assigned if name in names}
    if not found:
        return []
    # Not an expression statement, which IPython would take for the cell's result.
    statement = ast.parse(f"if __import__({__name__!r}, fromlist='*').note({found!r}): pass").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return [statement]
