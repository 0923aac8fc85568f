"""Put the ranks' output in order, and mark whose it is."""

from __future__ import annotations

import collections
from collections.abc import Callable

from .._protocol.output_messages import Clear, Display, Output, Text

MODES = ("grouped", "live", "rank0")


class OutputOrder:
    """The `lead` rank's output passes at once. The others' waits for the end, passes too, or is dropped."""

    def __init__(self, mode: str, lead: int, show: Callable[[Output], None]) -> None:
        self._mode, self._lead, self._show = mode, lead, show
        self._held: dict[int, list[Output]] = collections.defaultdict(list)
        self._partial: dict[tuple[int, str], str] = collections.defaultdict(str)
        self._open_lines: set[str] = set()

    def add(self, rank: int, item: Output) -> None:
        if rank == self._lead or self._mode == "live":
            self._pass(rank, item)
        elif self._mode == "rank0":
            return
        elif isinstance(item, Clear):
            self._held[rank].clear()
        else:
            if isinstance(item, Display) and item.update:
                self._held[rank] = [old for old in self._held[rank] if not _is_outdated_by(old, item)]
            self._held[rank].append(item)

    def finish(self) -> None:
        for rank in sorted({*self._held, *(rank for rank, _ in self._partial)}):
            self.flush(rank)

    def flush(self, rank: int) -> None:
        for item in self._held.pop(rank, ()):
            self._pass(rank, item)
        for stream in ("stdout", "stderr"):
            if self._partial[rank, stream]:
                self._pass(rank, Text(stream, "\n"))

    def _pass(self, rank: int, item: Output) -> None:
        if rank == 0:
            if isinstance(item, Text):
                (self._open_lines.discard if item.text.endswith("\n") else self._open_lines.add)(item.stream)
            self._show(item)
        elif isinstance(item, Text):
            *lines, rest = (self._partial[rank, item.stream] + item.text).split("\n")
            self._partial[rank, item.stream] = rest[rest.rstrip("\r").rfind("\r") + 1 :]
            self._mark(rank, item.stream, lines)
        elif isinstance(item, Display):
            if item.data.keys() == {"text/plain"} and not item.display_id:
                self._mark(rank, "stdout", item.data["text/plain"].split("\n"))
                return
            if not item.update:
                self._mark(rank, "stdout", [""])
            own_id = item.display_id and f"{item.display_id}-rank{rank}"
            self._show(Display(item.data, item.metadata, own_id, item.update))

    def _mark(self, rank: int, stream: str, lines: list[str]) -> None:
        if not lines:
            return
        # Of a line that was redrawn, only the last state counts.
        final = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        start = "\n" if stream in self._open_lines else ""
        self._open_lines.discard(stream)
        self._show(Text(stream, start + "".join(f"[rank {rank}]{line and ' '}{line}\n" for line in final)))


def _is_outdated_by(old: Output, update: Display) -> bool:
    return isinstance(old, Display) and old.update and old.display_id == update.display_id
