"""How an ordinary cell uses the notebook's variables: which part of each, and whether it reads, edits or only holds it.

Pure. Where the syntax does not tell, a use counts as a read of the whole.
"""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .cell_reads import find_reads, parse
from .objects import Path


class UseKind(enum.Enum):
    READ = enum.auto()
    # It writes without reading.
    EDIT = enum.auto()
    # It gives the object another name, or hands it to something that keeps it, such as an optimizer.
    HOLD = enum.auto()


# Among the labels: a tensor's or an array's data, and all items of a container, and a model's gradients.
DATA, CONTENTS, GRADIENTS = "<data>", "<contents>", "<gradients>"


@dataclass(frozen=True)
class Use:
    name: str
    # "attr" and "item" steps from the variable to the object that is used.
    steps: Path = ()
    kind: UseKind = UseKind.READ
    # The attributes or keys that matter anywhere inside that object. None for all of them.
    labels: frozenset[object] | None = None
    # For HOLD: the variable that is to hold it. If that turns out not to, the use was a read.
    holder: str | None = None
    # Whether the object is printed, and whether another takes its place.
    is_shown: bool = False
    is_replaced: bool = False


_NOTHING: frozenset[object] = frozenset()
_LISTING = re.compile(r"(named_)?(parameters|buffers|modules|children)|items|values|keys")
_SHAPE = frozenset({"device", "dim", "dtype", "is_cuda", "ndim", "nelement", "numel", "shape", "size", "__class__"})
# What these methods write.
_EDITS: dict[re.Pattern[str], frozenset[object]] = {
    re.compile("zero_grad"): frozenset({GRADIENTS}),
    re.compile("train|eval"): frozenset({"training"}),
    re.compile(r"requires_grad_|(un)?freeze\w*"): frozenset({"requires_grad"}),
    re.compile(r"to|cpu|cuda|add_\w+[^_]|register_\w+|set_\w+|enable_\w+|disable_\w+|\w+_(en|dis)able"): _NOTHING,
    re.compile(
        r"load_state_dict|reset_parameters|tie_weights|apply|fill|half|float|double|bfloat16|[a-z]\w*_"
    ): frozenset({DATA, "lr"}),
    re.compile("append|extend|insert|remove|add|discard|sort|reverse"): frozenset({CONTENTS}),
}
_REFILLS = frozenset({"clear", "pop", "update"})


def find_uses(source: str) -> list[Use]:
    """`source` is plain Python."""
    reads, tree = find_reads(source), ast.Module(parse(source), [])
    finder = _UseFinder(tree)
    uses = []
    for name in reads.names:
        nodes = finder.occurrences(tree, name)
        # What a loop or a branch assigns first is most likely assigned by the time that it is read.
        if nodes and finder.is_assigned_first(nodes):
            continue
        uses += [use for node in nodes for use in finder.uses(node, Use(name))]
        if not nodes or any(name in each for each in reads.deferred.values()):
            uses.append(Use(name))
    # A cell that trains in the kernel clears gradients for its own sake.
    return [
        use for use in dict.fromkeys(uses) if GRADIENTS not in (use.labels or ()) or "backward" not in reads.attributes
    ]


class _UseFinder:
    def __init__(self, tree: ast.AST) -> None:
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._names: dict[ast.AST, dict[str, list[ast.Name]]] = {}

    def occurrences(self, scope: ast.AST, name: str) -> list[ast.Name]:
        """In the order of the text, and outside of functions."""
        if scope not in self._names:
            found, waiting = self._names.setdefault(scope, {}), [scope]
            for node in waiting:
                if isinstance(node, ast.Name):
                    found.setdefault(node.id, []).append(node)
                elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                    waiting += ast.iter_child_nodes(node)
        return sorted(self._names[scope].get(name, ()), key=lambda node: (node.lineno, node.col_offset))

    def is_assigned_first(self, nodes: list[ast.Name]) -> bool:
        statement = self._statement(nodes[0])
        same = [node for node in nodes if self._statement(node) is statement]
        return not isinstance(statement, ast.AugAssign) and all(isinstance(node.ctx, ast.Store) for node in same)

    def uses(self, node: ast.expr, use: Use, is_exact: bool = True) -> Iterator[Use]:
        """`node` evaluates to what `use` leads to or, unless `is_exact`, to something inside that."""
        parent = self._parents[node]
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield from [use] if isinstance(parent, ast.AugAssign) and is_exact else []
        elif (
            isinstance(parent, ast.Attribute)
            and isinstance(call := self._parents[parent], ast.Call)
            and call.func is parent
        ):
            yield from self._method(parent.attr, call, use)
        elif isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
            yield from self._part(parent, use, is_exact)
        elif isinstance(parent, ast.For | ast.comprehension) and parent.iter is node:
            yield from self._loop(parent, use)
        elif isinstance(parent, ast.Call) and parent.func is not node:
            yield from self._argument(parent, node, use, is_exact)
        elif isinstance(parent, ast.Expr):
            yield replace(use, is_shown=is_exact)
        else:
            # Where it only gets another name, or goes into a new container, nothing in it is read.
            while isinstance(parent, ast.List | ast.Tuple | ast.Dict):
                parent = self._parents[parent]
            is_alias = is_exact and isinstance(parent, ast.Assign) and not isinstance(parent.targets[0], ast.Tuple)
            yield replace(found, labels=_NOTHING) if (found := self._value(node, use)).holder and is_alias else found

    def _part(self, node: ast.Attribute | ast.Subscript, use: Use, is_exact: bool) -> Iterator[Use]:
        key: object = node.attr if isinstance(node, ast.Attribute) else _constant(node.slice)
        is_stored, is_updated = not isinstance(node.ctx, ast.Load), isinstance(self._parents[node], ast.AugAssign)
        if isinstance(node, ast.Attribute) and key in _SHAPE and not is_stored:
            yield replace(use, steps=(*use.steps, ("attr", key)) if is_exact else use.steps, labels=_NOTHING)
            return
        if key == "data" and not is_exact and not is_stored:
            yield from self.uses(node, use, is_exact)
            return
        if is_exact and key is not ...:
            use = replace(use, steps=(*use.steps, ("attr" if isinstance(node, ast.Attribute) else "item", key)))
        if is_stored and not (is_updated and self._parents[node].target is node):  # type: ignore[attr-defined]
            labels = frozenset({DATA} if key == "data" else () if is_exact else {key})
            is_element = isinstance(node, ast.Subscript) and type(key) is not str
            labels |= {DATA, CONTENTS} if is_element else set()
            yield replace(use, kind=UseKind.EDIT, labels=labels, is_replaced=is_exact and key not in (..., "data"))
        elif not is_exact and (key == "requires_grad" or (isinstance(node, ast.Subscript) and key == "lr")):
            yield replace(use, labels=frozenset({key}))
        elif is_stored:
            yield use
        else:
            yield from self.uses(node, use, is_exact and key is not ...)

    def _method(self, name: str, call: ast.Call, use: Use) -> Iterator[Use]:
        labels = next((each for pattern, each in _EDITS.items() if pattern.fullmatch(name)), None)
        is_discarded = isinstance(self._parents[call], ast.Expr)
        if name in _SHAPE:
            yield replace(use, labels=_NOTHING)
        elif _LISTING.fullmatch(name):
            yield from self.uses(call, use, is_exact=False)
        elif labels is None and not (name in _REFILLS and is_discarded):
            yield use
        else:
            yield replace(use, kind=UseKind.EDIT, labels=labels)
            yield from () if is_discarded or name.startswith("register_") else self.uses(call, use, is_exact=False)

    def _loop(self, loop: ast.For | ast.comprehension, use: Use) -> Iterator[Use]:
        yield replace(use, kind=UseKind.HOLD)
        # The first of a pair is a name or a number.
        targets = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
        has_names = re.search(r"named_|\.items\(|enumerate\(", ast.unparse(loop.iter))
        scope = loop if isinstance(loop, ast.For) else self._parents[loop]
        for target in targets[1:] if has_names and len(targets) > 1 else targets:
            if not isinstance(target, ast.Name):
                yield use
                continue
            for node in self.occurrences(scope, target.id):
                if not any(node is each for each in ast.walk(loop.iter)):
                    yield from self.uses(node, use, is_exact=False)
        # Iterating over anything else, such as a loader, may read all of it.
        if not isinstance(loop.iter, ast.Call) and not ast.unparse(loop.iter).endswith("param_groups"):
            yield use

    def _argument(self, call: ast.Call, node: ast.expr, use: Use, is_exact: bool) -> Iterator[Use]:
        function = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
        is_first = call.args[:1] == [node]
        if function in ("enumerate", "list", "next", "iter") and not is_exact:
            yield from self.uses(call, use, is_exact)
        elif function in ("print", "display", "repr", "str"):
            yield replace(use, is_shown=is_exact)
        elif function in ("len", "type", "isinstance", "id") and is_first:
            yield replace(use, labels=frozenset({CONTENTS}) if function == "len" else _NOTHING)
        elif re.fullmatch(r"[a-z]\w*_", function) and is_first and "init" in ast.unparse(call.func):
            yield replace(use, kind=UseKind.EDIT, labels=frozenset({DATA}))
        elif function in ("append", "add_module", "add_param_group") or (
            function[:1].isupper() and isinstance(self._parents[call], ast.Expr)
        ):
            yield replace(use, kind=UseKind.HOLD) if function != "append" else use
        else:
            yield self._value(node, use)

    def _value(self, node: ast.expr, use: Use) -> Use:
        """Where the object itself goes into the rest of a statement."""
        statement = self._statement(node)
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                return replace(use, kind=UseKind.HOLD, holder=target.id)
        return use

    def _statement(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node


def _constant(node: ast.expr) -> object:
    """`...` if it is none."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return ...
    return value if type(value) in (int, str) else ...
