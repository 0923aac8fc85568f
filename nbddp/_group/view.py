"""Where a request's output and progress are shown. The extension puts a notebook's view in place of this one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from .. import _settings
from .._watch.snapshots import LoaderSnapshot
from .._watch.text import loader_lines
from .._wire.messages import Display, Output, Text

Loaders = Mapping[int, tuple[LoaderSnapshot, ...]]


class View:
    """Plain text, for scripts and terminals."""

    def __init__(self) -> None:
        self._mode = _settings.progress_mode()
        self._status = ""
        self._loaders: Loaders = {}

    def output(self, item: Output) -> None:
        if isinstance(item, Text):
            stream = getattr(sys, item.stream)
            stream.write(item.text)
            stream.flush()
        elif isinstance(item, Display) and not item.update:
            print(item.data.get("text/plain", ""), flush=True)

    def note(self, line: str) -> None:
        """Something that the user must not miss, and that stays in the saved notebook."""
        self.output(Text("stderr", f"nbddp: {line}\n"))

    def status(self, text: str) -> None:
        """What is being waited for just now, or "" when that is over."""
        # A count that moves after the colon is not worth a new line.
        if text and self._mode != "off" and text.partition(":")[0] != self._status.partition(":")[0]:
            self.note(text)
        self._status = text

    def progress(self, loaders: Loaders) -> None:
        self._loaders = loaders

    def close(self) -> None:
        if self._loaders and self._mode == "text":
            self.output(Text("stderr", "\n".join(loader_lines(self._loaders)) + "\n"))


factory: Callable[[], View] = View
