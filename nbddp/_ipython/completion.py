"""Tab and Shift+Tab for the magics, and for the ranks' variables in a `%%ddp` cell."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from IPython.utils.tokenutil import token_at_cursor

from .._fail_soft import fail_soft
from .._introspect import notebook
from .._monitor.aggregate.kept_runs import store
from .._protocol.keyboard_messages import LookupKind
from . import options

_CELL = re.compile(r"\s*%%ddp\b.*\n")
_MAGIC_LINE = re.compile(r"(?:\A\s*(%%ddp)|^[ \t]*(%ddp))[ \t](.*)\Z", re.MULTILINE)
# A name with attributes and literal subscripts, and then the start of an attribute or of a key.
_PATH = r"""(?<![\w.)\]])[^\W\d]\w*(?:\.\w+|\[(?:-?\d+|"[^"]*"|'[^']*')\])*"""
_ATTRIBUTE = re.compile(rf"({_PATH})\.(\w*)\Z")
_KEY = re.compile(rf"""({_PATH})\[["']([^"']*)\Z""")
_NAME = re.compile(r"(?<![\w.%])()([^\W\d]\w*)\Z")
_TYPES = "_jupyter_types_experimental"

# Asks a rank about an expression. It gives None if the kernel's value counts, or if no rank answers at once.
LookUp = Callable[[LookupKind, str], Any]


class Completion:
    """It goes around the kernel's own two methods, which unlike IPython's matchers get the whole cell."""

    def __init__(self, kernel: Any, look_up: LookUp) -> None:
        self._kernel, self._look_up = kernel, look_up
        for name, amend in (("do_complete", self._complete), ("do_inspect", self._inspect)):
            setattr(kernel, name, _amended(getattr(kernel, name), amend))

    def close(self) -> None:
        del self._kernel.do_complete, self._kernel.do_inspect

    def _complete(self, reply: dict[str, Any], code: str, cursor: int, *_: object) -> dict[str, Any]:
        before = code[:cursor]
        if found := _MAGIC_LINE.search(before):
            *words, start = re.split(r"[\s,]+", found[3].lstrip())
            return _reply(self._words(found[1] or found[2], words, start), start, cursor)
        if not _CELL.match(before):
            return reply
        for kind, pattern in ((LookupKind.KEYS, _KEY), (LookupKind.ATTRIBUTES, _ATTRIBUTE), (LookupKind.NAMES, _NAME)):
            if not (found := pattern.search(before.rpartition("\n")[2])):
                continue
            if (names := self._look_up(kind, found[1])) is None:
                return reply
            if kind is not LookupKind.NAMES:  # The kernel's object of that name is another, such as the bare model.
                return _reply(names, found[2], cursor)
            is_alike = reply.get("matches") and reply["cursor_start"] == cursor - len(found[2])
            return _reply(names, found[2], cursor, reply if is_alike else None)
        return reply

    def _inspect(self, reply: dict[str, Any], code: str, cursor: int, detail: int = 0, *_: object) -> dict[str, Any]:
        if not _CELL.match(code[:cursor]):
            return reply
        # IPython's own would drop the subscripts.
        whole = re.search(rf"{_PATH}(?=\(?\Z)", code[:cursor].rpartition("\n")[2] + re.match(r"\w*", code[cursor:])[0])  # type: ignore[index]
        expression = whole[0] if whole and "[" in whole[0] else token_at_cursor(code, cursor)
        if text := self._look_up(LookupKind.SOURCE if detail else LookupKind.DESCRIPTION, expression):
            return {"status": "ok", "found": True, "data": {"text/plain": text}, "metadata": {}}
        return reply

    def _words(self, magic: str, words: list[str], start: str) -> Iterable[str]:
        """What can come next on the magic's line."""
        if magic == "%ddp" and not words:
            return options.COMMANDS
        command = None if magic == "%%ddp" else words[0]
        choices = options.choices(command)
        flag = next((word for word in reversed(words) if word.startswith("-")), None)
        if flag and flag == words[-1] and (values := choices.get(flag)) is not None and flag not in ("-i", "-o"):
            return values
        if not start.startswith("-"):
            if flag == "-i" or command == "push":
                return [name for name in notebook.namespace() if name not in self._kernel.shell.user_ns_hidden]
            if flag == "-o" or command == "pull":
                return self._look_up(LookupKind.NAMES, "") or ()
            if command == "show":
                return [str(word) for each in store.all() for word in (each.name, each.number) if word]
        return choices


def _amended(stock: Any, amend: Callable[..., dict[str, Any]]) -> Any:
    def finish(reply: dict[str, Any], code: str, cursor: int | None, *args: Any) -> dict[str, Any]:
        with fail_soft("look up the ranks' variables"):
            return amend(reply, code, len(code) if cursor is None else cursor, *args)
        return reply

    async def finish_later(reply: Any, *args: Any) -> dict[str, Any]:
        return finish(await reply, *args)

    def method(code: str, cursor: int | None, *args: Any, **kwargs: Any) -> Any:
        reply = stock(code, cursor, *args, **kwargs)
        return (finish_later if inspect.isawaitable(reply) else finish)(reply, code, cursor, *args)

    return method


def _reply(names: Iterable[str], start: str, cursor: int, kernels: dict[str, Any] | None = None) -> dict[str, Any]:
    """With the names that begin with `start`, before those of the `kernels` own reply."""
    own = [name for name in names if name.startswith(start) and (start or not name.startswith("_"))]
    matches, first = list(dict.fromkeys([*own, *(kernels["matches"] if kernels else ())])), cursor - len(start)
    known = {each["text"]: each for each in (kernels or {}).get("metadata", {}).get(_TYPES, ())}
    types = [known.get(name) or {"start": first, "end": cursor, "text": name, "type": "<unknown>"} for name in matches]
    return {
        "status": "ok",
        "matches": matches,
        "cursor_start": first,
        "cursor_end": cursor,
        "metadata": {_TYPES: types},
    }
