"""The notebook's own logging set-up and warning filters, as plain data that ranks can follow."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from ..._compat import stdlib_objects

_KERNELS_OWN = ("IPKernelApp", "Comm", "Application")


@dataclass(frozen=True)
class HandlerSpec:
    """A handler that writes to "stdout", "stderr" or a file."""

    target: str
    level: int
    formatter_arguments: tuple[Any, ...]


@dataclass(frozen=True)
class LoggerSpec:
    name: str
    level: int
    propagate: bool
    handlers: tuple[HandlerSpec, ...]


# As warnings.filterwarnings takes it: action, message, category, module, line.
Filter = tuple[Any, str, type[Warning], str, int]

_added: dict[str, list[logging.Handler]] = {}


def capture() -> tuple[LoggerSpec | Filter, ...]:
    """In the order in which they are to be applied."""
    named = [each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)]
    configured = [each for each in named if (each.level or each.handlers) and _is_users(each.name)]
    loggers = [
        LoggerSpec(each.name, each.level, each.propagate, tuple(filter(None, map(_describe, each.handlers))))
        for each in (logging.root, *configured)
    ]
    filters = [
        (action, _pattern(message), category, _pattern(module), line)
        for action, message, category, module, line in reversed(warnings.filters)
        if isinstance(category, type) and category.__module__ == "builtins"
    ]
    return (*loggers, *filters)


def follow(setting: LoggerSpec | Filter) -> None:
    if not isinstance(setting, LoggerSpec):
        warnings.filterwarnings(*setting)
        return
    logger = logging.getLogger(setting.name)
    if logger.level != setting.level:  # Setting it visits every logger.
        logger.setLevel(setting.level)
    logger.propagate = setting.propagate
    for handler in _added.pop(setting.name, []):
        logger.removeHandler(handler)
    _added[setting.name] = list(map(_build, setting.handlers))
    for handler in _added[setting.name]:
        logger.addHandler(handler)


def _is_users(name: str) -> bool:
    """Libraries and modules set up their own loggers when a rank imports them."""
    top = name.partition(".")[0]
    return top == "__main__" or (top not in sys.modules and top not in _KERNELS_OWN)


def _describe(handler: Any) -> HandlerSpec | None:
    if type(handler) is logging.FileHandler:
        target = handler.baseFilename
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    is_stock = type(handler.formatter) is logging.Formatter
    return HandlerSpec(target, handler.level, stdlib_objects.formatter_arguments(handler.formatter) if is_stock else ())


def _build(spec: HandlerSpec) -> logging.Handler:
    handler: logging.Handler
    if spec.target in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, spec.target))
    else:
        # Another machine may not have the folder, and then every call of the logger would raise.
        folder, name = os.path.split(spec.target)
        handler = logging.FileHandler(spec.target if os.path.isdir(folder) else name, delay=True)
    handler.setLevel(spec.level)
    handler.setFormatter(logging.Formatter(*spec.formatter_arguments))
    return handler


def _pattern(matcher: Any) -> str:
    return str(getattr(matcher, "pattern", matcher) or "")
