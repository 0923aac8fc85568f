"""Where a request's output and progress are shown. The extension puts a notebook's view in place of this one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

from .. import _settings
from .._watch.run import Run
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
        self._run: Run | None = None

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

    @contextlib.contextmanager
    def following(self, run: Run) -> Iterator[None]:
        self._run = run
        try:
            yield
        finally:
            self.refresh()

    def refresh(self) -> None:
        if self._run and self._run.loaders:
            self.progress(self._run.loaders)

    def progress(self, loaders: Loaders) -> None:
        self._loaders = loaders

    def diagnosis(self) -> None:
        """Show the last run's loaders in full."""
        print("\n".join(loader_lines(self._loaders)) or "Nothing has been seen.")

    def close(self) -> None:
        if self._loaders and self._mode == "text":
            self.output(Text("stderr", "\n".join(loader_lines(self._loaders)) + "\n"))


factory: Callable[[], View] = View
