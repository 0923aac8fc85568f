"""Tell from the user's source what a loop does with its batches, which no hook on the loader can see.

Values are followed by name through assignments and calls, whatever their order and scope. So a wrong guess makes the
doctor keep quiet, and never speak. None of the user's code is run.
"""

from __future__ import annotations

import ast
import builtins
import collections
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ... import distributed
from ..._introspect import bytecode, cell_sources, objects
from ..._introspect.cell_reads import plain_python
from ..._introspect.notebook import MISSING
from . import digests

_RANK = re.compile(r"(\w+_)?rank|(local_)?process_index", re.IGNORECASE)
# What differs by rank in any program.
_PLACES = re.compile(r"\w*device\w*|gpu\w*|map_location|is_\w+|master\w*", re.IGNORECASE)
_MOVES_OR_SHOWS = frozenset({"to", "cuda", "device", "set_device", "print", "progress", "tqdm"})
_SELECTS = frozenset({"narrow", "select", "index_select", "take", "islice"})
_DROPS_REPEATS = frozenset({"gather_for_metrics", "drop_duplicates"})
# It puts a padding sampler into any loader, nbddp's too, and has its own warning about that.
_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_MOST_SCOPES = 64

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Children = Callable[[ast.AST], Iterable[ast.AST]]


class _Scope(NamedTuple):
    """A cell or a function, the file that it is in, and its globals."""

    node: ast.AST
    file: ast.AST
    variables: dict[str, Any]


class LoopCode:
    """Made while a loop asks for a batch. Its source is read only when a question is asked."""

    def __init__(self) -> None:
        self._stack: list[tuple[CodeType, int, dict[str, Any]]] = []
        self.is_lightnings = False
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if cell_sources.is_users(frame.f_code.co_filename):
                self._stack.append((frame.f_code, frame.f_lineno or 0, frame.f_globals))
            elif not self._stack:
                self.is_lightnings |= str(frame.f_globals.get("__name__")).startswith(_LIGHTNING)
            frame = frame.f_back

    @functools.cached_property
    def _flow(self) -> _Flow:
        return _Flow(self._stack)

    def slice_digest(self) -> int:
        """Differs between ranks that each take another part of a batch."""
        flow, keys = self._flow, list[ast.AST]()
        for node in flow.nodes:
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and flow.is_from_batch(node.value):
                keys.append(node.slice)
            elif isinstance(node, ast.Call) and _name(node.func) in _SELECTS and flow.is_from_batch(node):
                keys += [*node.args, *node.keywords]
        return flow.digest(flow.sources(keys, _deciding), objects.is_atom)

    def settings_digest(self) -> int:
        """Differs between ranks whose code acts on the rank's number, or reads settings that differ."""
        return self._flow.digest(self._flow.sources([each.node for each in self._flow.scopes], _deciding))

    def drops_padding(self, loader: object, size: int) -> bool:
        """Whether results are gathered with the loader, cut to the dataset's `size`, or stored by a sample's key."""
        flow = self._flow

        def is_size(node: ast.AST) -> bool:
            if isinstance(node, ast.Call) and _name(node.func) == "len":
                return not flow.is_from_batch(node)
            value = node.value if isinstance(node, ast.Constant) else flow.value(node)
            return type(value) is int and value == size

        def drops(node: ast.AST) -> bool:
            match node:
                case ast.Call(func) if _name(func) in _DROPS_REPEATS:
                    return True
                case ast.Call(func, args, keywords) if _is_our_gather(func, flow):
                    given = map(flow.value, [*args[1:], *(each.value for each in keywords if each.arg == "loader")])
                    return any(each is loader or not issubclass(type(each), DataLoader) for each in given)
                case ast.Subscript(_, ast.Slice(None | ast.Constant(0), ast.AST() as end) | (ast.Compare() as end)):
                    return any(map(is_size, flow.sources([end], ast.iter_child_nodes)))
                case ast.Assign([ast.Subscript(_, key)]):
                    return flow.is_from_batch(key)
            return False

        return any(map(drops, flow.nodes))


class _Flow:
    """The code on the stack and the user's functions that it calls, with what is assigned to each name there."""

    def __init__(self, stack: Iterable[tuple[CodeType, int, dict[str, Any]]]) -> None:
        self.scopes: list[_Scope] = []
        # Each with its globals.
        self.nodes: dict[ast.AST, dict[str, Any]] = {}
        self._assigned: dict[str, list[ast.AST]] = collections.defaultdict(list)
        self._callees: dict[ast.AST, ast.AST] = {}
        # The expressions that are being evaluated for a batch.
        self._requests: set[ast.AST] = set()
        for code, line, variables in stack:
            if scope := _scope_of(code, variables):
                self._add(scope)
                values = (value for node in _own_nodes(scope.node) for _, value in _bindings(node))
                self._requests |= {each for each in values if each.lineno <= line <= (each.end_lineno or 0)}
        for scope in self.scopes:
            for node in _own_nodes(scope.node):
                self.nodes[node] = scope.variables
                for target, value in _bindings(node):
                    self._assign(target, value)
                if isinstance(node, ast.Call) and (callee := _callee(node.func, scope)):
                    self._follow(node, callee)

    def sources(self, roots: Iterable[ast.AST], children: _Children) -> list[ast.AST]:
        """The nodes that these are computed from, themselves included."""
        found = list(roots)
        seen = set(found)
        for node in found:
            assigned = self._assigned.get(node.id, ()) if isinstance(node, ast.Name) else ()
            more = [each for each in (*children(node), *assigned) if each not in seen]
            seen.update(more)
            found += more
        return found

    def is_from_batch(self, node: ast.AST) -> bool:
        return not self._requests.isdisjoint(self.sources([node], self._carrying))

    def value(self, node: ast.AST) -> Any:
        """Of a global, or of an attribute of one. Else MISSING."""
        return _lookup(node, self.nodes.get(node, {}))

    def digest(self, nodes: list[ast.AST], wanted: Callable[[object], bool] = lambda _: True) -> int:
        """Of the rank's number if they name it, and of the globals among them that were set before this code ran."""
        names = {node.id: node for node in nodes if isinstance(node, ast.Name) and node.id not in self._assigned}
        values = {name: self.value(node) for name, node in sorted(names.items())}
        settings = {name: value for name, value in values.items() if type(value) is slice or wanted(value)}
        return digests.of_settings([distributed.rank() if any(map(_is_rank, nodes)) else None, *settings.values()])

    def _add(self, scope: _Scope) -> None:
        if len(self.scopes) < _MOST_SCOPES and all(each.node is not scope.node for each in self.scopes):
            self.scopes.append(scope)

    def _assign(self, target: ast.AST, value: ast.AST) -> None:
        match target, value:
            case ast.Tuple([count, item]), ast.Call(ast.Name("enumerate")):
                self._assign(count, ast.Constant(0))
                self._assign(item, value)
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values) and value not in self._requests:
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case ast.Name(name), _:
                self._assigned[name].append(value)
            case ((ast.Tuple() | ast.List() | ast.Starred()), _):
                for each in ast.iter_child_nodes(target):
                    self._assign(each, value)

    def _follow(self, call: ast.Call, callee: _Scope) -> None:
        self._add(callee)
        self._callees[call] = callee.node
        if isinstance(callee.node, _Function):
            names = [each.arg for each in callee.node.args.args if each.arg not in ("self", "cls")]
            for at, argument in enumerate(call.args):
                for name in names[at:] if isinstance(argument, ast.Starred) else names[at : at + 1]:
                    self._assigned[name].append(argument)
            for keyword in call.keywords:
                self._assigned[keyword.arg or ""].append(keyword.value)

    def _carrying(self, node: ast.AST) -> Iterable[ast.AST]:
        """The parts of an expression through which a batch passes as a batch. What a model makes of it is none."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return node.args if node in self._callees or node.func.id in {*vars(builtins), *_SELECTS} else ()
        if _name(node) == "dataset":
            return ()
        return [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)


def _deciding(node: ast.AST) -> Iterable[ast.AST]:
    """Its parts, without those in which any program uses its rank: for its device, to print, and to find rank 0."""
    match node:
        case ast.Compare(_, _, [ast.Constant(0)]):
            return ()
        case ast.Call(func) if _name(func) in _MOVES_OR_SHOWS:
            return [func]
        case ast.Assign([target]) if _is_rank(target) or _PLACES.fullmatch(_name(target)):
            return ()
    return [each for each in _own_children(node) if not _PLACES.fullmatch(_name(each))]


def _name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.keyword(str(name)):
            return name
    return ""


def _is_rank(node: ast.AST) -> bool:
    is_variable = isinstance(node, ast.Constant) and node.value in ("RANK", "LOCAL_RANK")
    return is_variable or (not isinstance(node, ast.keyword) and bool(_RANK.fullmatch(_name(node))))


def _is_our_gather(func: ast.AST, flow: _Flow) -> bool:
    """As opposed to torch's and torch.distributed's."""
    if isinstance(func, ast.Attribute):
        return func.attr == "gather" and (
            _name(func.value) == "nbddp" or flow.value(func.value) is sys.modules["nbddp"]
        )
    return _name(func) == "gather" or flow.value(func) is vars(sys.modules["nbddp"]).get("gather")


def _bindings(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each target that this node assigns, with the value."""
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
        case ast.For(target, value) | ast.comprehension(target, value) | ast.NamedExpr(target, value):
            return [(target, value)]
    return []


def _own_children(node: ast.AST) -> Iterator[ast.AST]:
    return (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef | ast.ClassDef))


def _own_nodes(root: ast.AST) -> list[ast.AST]:
    """Without those of the functions and classes that it only defines."""
    found = [root]
    for node in found:
        found += _own_children(node)
    return found


def _lookup(node: ast.AST, variables: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return objects.variables(_lookup(node.value, variables)).get(node.attr, MISSING)
    return variables.get(node.id, MISSING) if isinstance(node, ast.Name) else MISSING


def _callee(func: ast.AST, caller: _Scope) -> _Scope | None:
    found = [bytecode.function_behind(_lookup(func, caller.variables))]
    if isinstance(func, ast.Attribute) and type(owner := _lookup(func.value, caller.variables)) is not ModuleType:
        found += bytecode.definitions(type(owner), func.attr)
    if function := next(map(bytecode.unwrapped, filter(None, found)), None):
        is_users = cell_sources.is_users(function.__code__.co_filename)
        return _scope_of(function.__code__, function.__globals__) if is_users else None
    # A nested function, or a method of the caller's own object.
    is_near = isinstance(func, ast.Name) or (isinstance(func, ast.Attribute) and _name(func.value) == "self")
    named = (each for each in _functions(caller.file) if is_near and getattr(each, "name", None) == _name(func))
    return next((caller._replace(node=each) for each in named), None)


def _scope_of(code: CodeType, variables: dict[str, Any]) -> _Scope | None:
    file = _parse("".join(linecache.getlines(code.co_filename)))
    if code.co_name.startswith(("<module>", "<cell line")):
        return _Scope(file, file, variables)
    for node in _functions(file):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
            return _Scope(node, file, variables)
    return None


@functools.lru_cache(maxsize=16)
def _functions(file: ast.AST) -> list[_Function]:
    return [node for node in ast.walk(file) if isinstance(node, _Function)]


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> ast.AST:
    for as_python in (str, plain_python):
        try:
            return ast.parse(as_python(source))
        except SyntaxError:  # It has magics, or the file has been edited since it was imported.
            continue
    return ast.Module([], [])
