"""Tell the kernel digests of this rank's variables, so that after its death it is known which ones it agreed on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from ..._introspect import notebook
from ..._protocol.messages import STREAMS, Call, Execute, StepDigests
from ..._step_hooks import step_hooks
from . import holdings
from .value_digests import Digester

# By id, since comparing classes runs their metaclasses' code.
_NUMBERS = frozenset(map(id, (int, float, bool)))
_SUBMODULE_IMPORT = re.compile(r"^\s*import\s+(\w+\.[\w.]+)", re.MULTILINE)


class DigestReporter:
    """After each cell. For the cell that the rank dies in, also after its steps 1, 2, 4 and so on."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._touched: frozenset[str] | None = None
        self._steps, self._due = 0, 0
        # By name, the ids of the objects in its value when that was last looked at.
        self._inside: dict[str, set[int]] = {}
        # The submodules that cells have imported, which no variable leads to.
        self.imports: set[str] = set()
        step_hooks().on_end.append(self._count)

    def begin(self, job: Execute | Call) -> None:
        self._touched, self._steps, self._due = job.touched, 0, int(job.touched is not None)
        if isinstance(job, Execute) and "import" in job.code:
            self.imports.update(_SUBMODULE_IMPORT.findall(job.code))

    def end(self, assigned: Iterable[str], is_gpu_idle: bool) -> dict[str, str | None]:
        self._due = 0
        if self._touched is None or not (names := self._touched.union(filter(holdings.is_users, assigned))):
            return {}
        return self._of(self._with_aliases(names), reads_gpu=is_gpu_idle or holdings.can_read_gpu())

    def of_all(self) -> dict[str, str | None]:
        return self._of(holdings.variables(), reads_gpu=True)

    def _count(self, optimizer: Any) -> None:
        self._steps += 1
        if self._steps == self._due:
            self._due *= 2
            values = holdings.variables()
            names = {name for name, value in values.items() if id(type(value)) in _NUMBERS}
            if self._steps == 1:
                names |= self._with_aliases((self._touched or frozenset()) | (values.keys() - self._inside.keys()))
            self._send(StepDigests(self._steps, self._of(names, reads_gpu=False, keeps_earlier=True)))

    def _with_aliases(self, names: Iterable[str]) -> set[str]:
        """What was changed through one name shows under others."""
        inside = set[int]().union(*(self._inside.get(name, ()) for name in names))
        return {*names, *(name for name, ids in self._inside.items() if not inside.isdisjoint(ids))}

    def _of(self, names: Iterable[str], *, reads_gpu: bool, keeps_earlier: bool = False) -> dict[str, str | None]:
        digester = Digester(holdings.TrainingObjects().has, reads_gpu=reads_gpu, trusts_files=True)
        found: dict[str, str | None] = {STREAMS: holdings.streams_digest()}
        for name in filter(holdings.is_users, names):
            if (value := notebook.lookup(name)) is notebook.MISSING:
                found[name] = None
                self._inside.pop(name, None)
            elif (digest := digester.of(value)) or not (keeps_earlier and id(value) in self._inside.get(name, ())):
                found[name] = digest
                self._inside[name] = {at for at, (_, obj) in digester.seen.items() if not holdings.is_definition(obj)}
        return found
