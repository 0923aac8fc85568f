"""What a run has printed and displayed, as a front end would show it, in bounded memory."""

from __future__ import annotations

import collections
import itertools
import math
import re
import threading
from dataclasses import replace

from ..._protocol.output_messages import Clear, Display, Output, Text
from ..._wording import counted, listing

# Text beyond the limit loses its middle, and displays lose the oldest.
MOST_CHARACTERS, _FIRST_CHARACTERS, MOST_DISPLAY_BYTES = 1_000_000, 100_000, 16 * 2**20
_PIECE_CHARACTERS = 2048
# What an item costs beyond its content, so that a flood of tiny ones is bounded too.
_OVERHEAD = {Text: 20, Display: 4096}
# As rich's bars do, for each of their lines.
_ERASE_ABOVE = "\x1b[1A\x1b[2K"
_REDRAWS = re.compile(rf"\r|{re.escape(_ERASE_ABOVE)}")
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


class Transcript:
    """Any thread may add to it or read it. `version` changes whenever the content does."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._keys = itertools.count()
        self.version = 0
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def clear(self) -> None:
        with self._lock:
            self._items: dict[int, Text | Display] = {}
            self._sizes = {Text: 0, Display: 0}
            self._droppable: dict[type, collections.deque[int]] = collections.defaultdict(collections.deque)
            self._by_id: dict[str | None, set[int]] = collections.defaultdict(set)
            # Where the first item was dropped, and how many lines and displays were.
            self._gap: int | None = None
            self._lost_lines = self._lost_displays = 0
            self._clears_next = False
            self.version += 1

    def add(self, item: Output) -> None:
        with self._lock:
            if isinstance(item, Clear):
                self._clears_next = True
                if not item.wait:
                    self.clear()
                return
            if isinstance(item, Display) and item.update:
                for key in self._by_id.get(item.display_id, ()):
                    self._put(key, replace(item, update=False))
            else:
                if self._clears_next:
                    self.clear()
                self._add_text(item) if isinstance(item, Text) else self._append(item)
            self._trim(Text, MOST_CHARACTERS)
            self._trim(Display, MOST_DISPLAY_BYTES)
            self.version += 1

    def items(self, most: float = math.inf) -> list[Text | Display]:
        """All that is kept, with a line where something was dropped. Beyond `most` items, the streams become one."""
        with self._lock:
            found = dict(self._items)
            if self._gap is not None:
                found[self._gap] = Text("stderr", f"\nnbddp: {_amount(self._lost_lines, self._lost_displays)}\n")
        items = _joined([found[key] for key in sorted(found)])
        if len(items) <= most:
            return items
        return _joined([Text("stdout", each.text) if isinstance(each, Text) else each for each in items])

    def tail(self, characters: int, displays: int) -> tuple[list[Text | Display], bool]:
        """The latest items, up to so much text and so many displays, and whether that is all there was."""
        found: list[Text | Display] = []
        with self._lock:
            for item in reversed(self._items.values()):
                if characters <= 0 or (isinstance(item, Display) and not displays):
                    break
                characters -= len(item.text) if isinstance(item, Text) else 0
                displays -= isinstance(item, Display)
                found.append(item)
            return _joined(found[::-1]), len(found) == len(self._items) and self._gap is None

    def _add_text(self, item: Text) -> None:
        """The last piece stays long, so that a bar of several lines can be redrawn within it."""
        key = next(reversed(self._items), None)
        last = None if key is None else self._items[key]
        if isinstance(last, Text) and last.stream == item.stream:
            text = last.text + item.text
        else:
            text, key = item.text, None
        if _REDRAWS.search(text, max(0, len(text) - len(item.text) - len(_ERASE_ABOVE))):
            text = _redrawn(text)
        start = 0
        while start < len(text) or key is not None:
            end, limit = len(text), start + 2 * _PIECE_CHARACTERS
            if end > limit + _PIECE_CHARACTERS:
                # At the end of a line where there is one, so that what is dropped is whole lines.
                end = text.rfind("\n", start, limit) + 1 or limit
            piece = Text(item.stream, text[start:end])
            self._append(piece) if key is None else self._put(key, piece)
            key, start = None, end

    def _append(self, item: Text | Display) -> None:
        key = next(self._keys)
        if isinstance(item, Display) or self._sizes[Text] >= _FIRST_CHARACTERS:
            self._droppable[type(item)].append(key)
        if isinstance(item, Display) and item.display_id:
            self._by_id[item.display_id].add(key)
        self._put(key, item)

    def _put(self, key: int, item: Text | Display) -> None:
        self._sizes[type(item)] += _size(item) - (_size(self._items[key]) if key in self._items else 0)
        self._items[key] = item

    def _trim(self, kind: type[Text | Display], limit: int) -> None:
        while self._sizes[kind] > limit and self._droppable[kind]:
            item = self._items.pop(key := self._droppable[kind].popleft())
            self._sizes[kind] -= _size(item)
            self._gap = key if self._gap is None else min(key, self._gap)
            if isinstance(item, Text):
                self._lost_lines += item.text.count("\n")
            else:
                self._lost_displays += 1
                self._by_id[item.display_id].discard(key)
                if not self._by_id[item.display_id]:
                    del self._by_id[item.display_id]


def _redrawn(text: str) -> str:
    """Of lines that were drawn over, only the last state counts."""
    first, *rest = text.split(_ERASE_ABOVE)
    lines = first.split("\n")
    for part in rest:
        lines[-2:] = part.split("\n")
    return _OVERWRITTEN.sub("", "\n".join(lines))


def _size(item: Text | Display) -> int:
    parts = [item.text] if isinstance(item, Text) else item.data.values()
    return _OVERHEAD[type(item)] + sum(len(each if isinstance(each, str | bytes) else str(each)) for each in parts)


def _amount(lines: int, displays: int) -> str:
    parts = [counted(count, noun) for count, noun in ((lines, "line"), (displays, "display")) if count]
    return f"Dropped from here on, to save memory: {listing(parts or ['part of a line'])}."


def _joined(items: list[Text | Display]) -> list[Text | Display]:
    """With one item for each stretch of a stream."""
    found: list[Text | Display] = []
    for stream, group in itertools.groupby(items, lambda item: item.stream if isinstance(item, Text) else None):
        own = list(group)
        found += [Text(stream, "".join(each.text for each in own if isinstance(each, Text)))] if stream else own
    return found
