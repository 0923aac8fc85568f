"""Which names a cell's loops assign, and which of those they carry from one pass into the next. Pure."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .cell_reads import find_reads, parse, plain_python


class LoopVariables(NamedTuple):
    assigned: set[str]
    # Those that a pass may read before it assigns them.
    carried: set[str]
    # Those after `for`.
    targets: set[str]


def of(cell: str) -> LoopVariables:
    """Of the loops at its top level, whose variables are global."""
    found = LoopVariables(set(), set(), set())
    for loop in _loops(parse(plain_python(cell))):
        head = [loop.target] if isinstance(loop, ast.For) else []
        targets = {node.id for each in head for node in ast.walk(each) if isinstance(node, ast.Name)}
        reads = find_reads(ast.unparse(ast.Module(loop.body, [])))
        condition = find_reads(ast.unparse(loop.test)).names if isinstance(loop, ast.While) else {}
        found.assigned.update(targets, reads.binds)
        found.carried.update(reads.names.keys() - targets, condition)
        found.targets.update(targets)
    found.carried.intersection_update(found.assigned)
    return found


def _loops(nodes: Iterable[ast.AST]) -> Iterator[ast.For | ast.While]:
    for node in nodes:
        if isinstance(node, ast.For | ast.While):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _loops(ast.iter_child_nodes(node))
