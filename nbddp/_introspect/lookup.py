"""What Tab and Shift+Tab show of a variable, found without running any of the user's code or touching a GPU."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
import types
from typing import Any

from .._protocol.keyboard_messages import LookupKind
from . import notebook, objects
from .notebook import MISSING

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MOST_NAMES, _MOST_CHARACTERS = 2000, 200


def find(kind: LookupKind, expression: str) -> list[str] | str | None:
    if kind is LookupKind.NAMES:
        hidden = getattr(notebook.shell(), "user_ns_hidden", ())
        return _names(name for name in list(notebook.namespace()) if name not in hidden)
    if (value := _value_of(expression)) is MISSING:
        return None
    if kind is LookupKind.KEYS:
        return _names(list(dict.keys(value))) if issubclass(type(value), dict) else None
    return _attributes(value) if kind is LookupKind.ATTRIBUTES else _description(value, kind is LookupKind.SOURCE)


def _value_of(expression: str) -> Any:
    """A name, with attributes and literal subscripts. MISSING if only code could tell."""
    with contextlib.suppress(SyntaxError, ValueError, LookupError, TypeError):
        return _evaluate(ast.parse(expression, mode="eval").body)
    return MISSING


def _attributes(value: Any) -> list[str]:
    kinds = objects.mro(value) if issubclass(type(value), type) else objects.mro(type(value))
    tables = [objects.variables(value), *map(objects.variables, kinds), *_module_tables(value)]
    return _names(name for table in tables for name in list(table))


def _description(value: Any, with_source: bool) -> str:
    """In the layout of IPython's own."""
    kind = type(value)
    is_routine = kind in (types.FunctionType, types.MethodType, types.BuiltinFunctionType) or issubclass(kind, type)
    call = _attribute(value, "forward" if _module_tables(value) else "__call__")
    called = value if is_routine else call if type(call) is types.MethodType else None
    documented = value if is_routine or kind is types.ModuleType else kind
    fields = {"Signature": _signature(called), "Type": kind.__name__, "Value": _value(value)}
    fields["Docstring"] = "" if objects.is_atom(value) and not is_routine else inspect.getdoc(documented) or ""
    if with_source:
        with contextlib.suppress(OSError, TypeError):
            fields["Source"] = inspect.getsource(documented)
    return "\n".join(
        f"\x1b[31m{name}:\x1b[0m{chr(10) if chr(10) in text else ' '}{text}" for name, text in fields.items() if text
    )


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return notebook.lookup(name)
        case ast.Attribute(inner, name) if (holder := _evaluate(inner)) is not MISSING:
            return _attribute(holder, name)
        case ast.Subscript(inner, index) if (holder := _evaluate(inner)) is not MISSING:
            key = ast.literal_eval(index)
            if layers := next(iter(_module_tables(holder)), None):
                return list(layers.values())[key] if type(key) is int else layers[key]
            for kind in (dict, list, tuple):
                if issubclass(type(holder), kind):
                    return dict.get(holder, key, MISSING) if kind is dict else kind.__getitem__(holder, key)
    return MISSING


def _attribute(holder: Any, name: str) -> Any:
    for table in (objects.variables(holder), *_module_tables(holder)):
        if name in table and not issubclass(type(holder), type):
            return table[name]
    found = inspect.getattr_static(holder, name, MISSING)
    if type(found) in (staticmethod, classmethod):
        return found.__func__
    if issubclass(type(holder), type):
        return found
    # These are C code, except that a tensor's subclass can take them over.
    is_plain = type(found) is types.GetSetDescriptorType and not _is_tensor_subclass(holder) and name != "grad"
    if is_plain or type(found) in (types.FunctionType, types.MethodDescriptorType, types.MemberDescriptorType):
        with contextlib.suppress(Exception):
            return found.__get__(holder)
    return MISSING if inspect.getattr_static(type(found), "__get__", None) else found


def _module_tables(value: Any) -> list[dict[str, Any]]:
    own = objects.variables(value)
    return [own[name] for name in _MODULE_TABLES] if all(isinstance(own.get(n), dict) for n in _MODULE_TABLES) else []


def _is_tensor_subclass(value: Any) -> bool:
    torch = sys.modules["torch"]
    return issubclass(type(value), torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def _value(value: Any) -> str:
    if type(value) in (bool, int, float, str, type(None)):
        return repr(value)[:_MOST_CHARACTERS]
    if issubclass(type(value), sys.modules["torch"].Tensor) and not _is_tensor_subclass(value):
        return f"shape {tuple(value.shape)}, {value.dtype}, on {value.device}"
    return f"{len(value):,} items" if type(value) in (list, tuple, dict, set) else ""


def _signature(called: Any) -> str:
    with contextlib.suppress(ValueError, TypeError):
        signature = inspect.signature(called)
        shown = [
            each if objects.is_atom(each.default) else each.replace(default=...)
            for each in signature.parameters.values()
        ]
        return f"{called.__name__}{signature.replace(parameters=shown)}".replace("Ellipsis", "...")
    return ""


def _names(found: Any) -> list[str]:
    return sorted({name for name in found if type(name) is str})[:_MOST_NAMES]
