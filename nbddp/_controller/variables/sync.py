"""Keep the ranks' variables in step with the notebook's.

    plan.py finds what is needed ─> name_rules.py decides ─> plan.py packs ─> records.py remembers

Nothing is remembered until every rank has loaded its share, so a send that fails or is interrupted
changes nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any, Protocol

from ... import _log
from ..._introspect import bytecode, cell_sources, notebook
from ..._introspect.cell_reads import Reads
from ..._protocol.messages import CALL, Deliver, Done, Inspect, Inspection, Request, Settle
from ..._serialization import classes, object_ids
from ..._serialization.explain import Unpicklable
from ..._serialization.object_ids import ObjectId
from ..._serialization.payload import Entry, Payload
from ..._serialization.pickler import Hasher, serialize
from ..._wording import listing, name_ranks
from ...errors import SendError
from ..rank_group import RankGroup
from ..view import View
from .name_rules import Decision, Ranks
from .plan import Item, Plan
from .records import ObjectIds, VariableTable

_SMALL = 2**10


class Sender(Protocol):
    """Takes jobs to the ranks, and raises if they fail."""

    group: RankGroup

    def ask(self, jobs: Mapping[int, Any], shown: View, **options: Any) -> dict[int, Done]: ...


class VariableSync:
    def __init__(self, size: int, gpus: int, sender: Sender) -> None:
        self.table = VariableTable(size)
        self._gpus, self._sender = gpus, sender
        self._versions = itertools.count()
        self._warned: set[str] = set()
        self._imported: set[str] = set()
        # Why names that a request could do without were not sent.
        self.unsent: dict[str, str] = {}
        # Names of classes that came from the ranks, and that the ranks have defined again.
        self.reassigned_since_pull: set[str] = set()

    def new_version(self) -> str:
        return str(next(self._versions))

    def send(
        self,
        view: View,
        *,
        reads: Reads | None = None,
        pushed: dict[str, object] | None = None,
        ranks: Ranks | None = None,
        epoch: object = None,
    ) -> frozenset[str]:
        """Bring the ranks up to date for what a cell `reads`, and give `ranks` what is `pushed`.

        A value is not compared twice in one `epoch`. Returns the keys that the code involved can reach.
        """
        self.table.notice()
        reads, plan = reads or Reads(), Plan(self.table, epoch, view)
        plan.push(pushed or {}, ranks or self.table.everyone)
        plan.read(reads)
        items = plan.items
        drops = self._decide(items, view)

        def find_lost(ids: set[ObjectId], among: Ranks) -> set[ObjectId]:
            answers = self._inspect(dict.fromkeys(among, Inspect((), tuple(ids))), view)
            return {object_id for answer in answers.values() for object_id in answer.missing}

        to_send = {key: item for key, item in items.items() if item.decision.send}
        entries = [plan.pack(item, self.new_version(), find_lost) for item in to_send.values()]
        if entries or drops:
            _log.debug("sending %s, dropping %s", list(to_send), list(drops))
        jobs = self._sender.group.hosts.supply(self._jobs(items, entries, drops, reads), view)
        with self._sender.group.updates.uninterrupted():
            remarks = self._deliver(jobs, view) if jobs else []
            self._imported.update(*(job.payload.imports for job in jobs.values()))
            self._remember(items, to_send, drops, epoch)
            view.status("")
            for line in (*self._conflicts(items), *self._fixed_gpus(to_send, reads), *remarks):
                view.note(line)
        return frozenset(plan.reachable)

    def about_to_run(self, reads: Reads, reachable: frozenset[str]) -> None:
        """A value that is only read may be handed a function too, as in `hooks.append(lambda: ...)`."""
        everything = reachable.union(*reads.deferred.values())
        for name in reads.names.keys() & self.table.records.keys() if everything else ():
            value = notebook.lookup(name)
            if object_ids.may_hold_code(value) and not issubclass(type(value), type | FunctionType):
                record = self.table.records[name]
                record.carried = _union(record.carried, everything)

    def assigned(self, rank: int, names: Mapping[str, bool], reads: Reads, reachable: frozenset[str]) -> None:
        """Note what a rank has assigned, and which globals those values may go on to read."""
        everything = reachable.union(*reads.deferred.values())
        for name, may_hold_code in names.items():
            record = self.table.record(name)
            record.state = record.state.ranks_assigned(frozenset([rank]))
            if may_hold_code:
                own = reachable | reads.deferred[name] if name in reads.deferred else everything
                record.carried = _union(record.carried, own)
            if not record.state.copies:
                record.blobs = []
            if classes.was_received(notebook.lookup(name)):
                self.reassigned_since_pull.add(name)

    def pulled(self, values: Mapping[str, object], ids: ObjectIds, absent: Mapping[str, Ranks]) -> None:
        """Bind values from the ranks in the kernel, without that counting as an assignment."""
        self.table.notice()
        cache = Hasher()
        for name, value in values.items():
            record = self.table.record(name)
            notebook.namespace()[name] = value
            self.reassigned_since_pull.discard(name)
            self.table.rebind(record, value, outdated=False)
            if name not in absent:  # A list by rank is a copy of no rank's value.
                record.state = record.state.ranks_assigned(self.table.everyone)
                continue
            record.state = record.state.pulled(absent[name])
            with suppress(Unpicklable):
                serialized = serialize(value)
                self.table.set_original(record, serialized, cache.of_serialized(serialized), ids)
                self.table.classes.update(serialized.dependencies.classes)

    def _inspect(self, jobs: Mapping[int, Inspect], view: View) -> dict[int, Inspection]:
        answers = self._sender.ask(jobs, view, doing="Comparing values with the ranks'") if jobs else {}
        return {rank: done.value for rank, done in answers.items()}

    def _deliver(self, jobs: Mapping[int, Deliver], view: View) -> list[str]:
        """Returns the ranks' lines for the user. Unless it reaches all ranks, each undoes its part."""
        answers = None
        try:
            answers = self._sender.ask(jobs, view, doing="Loading values in the ranks")
            return list(dict.fromkeys(line for rank in sorted(answers) for line in answers[rank].value))
        finally:
            for rank in jobs:
                self._sender.group.ranks[rank].post(Request(0, Settle(keep=answers is not None)))

    def _decide(self, items: Mapping[str, Item], view: View) -> dict[str, Ranks]:
        """Set each item's decision. Returns which ranks are to drop which outdated copies."""
        records = self.table.records
        states = {
            key: item.record.state.kernel_assigned() if item.forced else item.record.state
            for key, item in items.items()
            if key != CALL and (item.serialized or item.error)
        }
        edited = {key for key in states if items[key].edited and records[key].is_followed()}
        # A small outdated copy can wait until it is read, and until then it can still be pulled.
        outdated = {key for key, record in records.items() if record.outdated and (record.blobs or key in items)}
        outdated -= states.keys()
        ask = {key: state.to_ask(key in edited) for key, state in states.items()}
        ask |= {key: records[key].state.copies for key in outdated}
        for key, state in states.items():
            # Replacing a value with an equal one, as a repeated import does, loses nothing. Small ones are compared.
            if (serialized := items[key].serialized) and len(serialized.pickled) < _SMALL and not serialized.buffers:
                ask[key] |= state.own & state.behind
        keys = {rank: tuple(key for key in ask if rank in ask[key]) for rank in self.table.everyone}
        answers = self._inspect({rank: Inspect(own, ()) for rank, own in keys.items() if own}, view)
        changed = {key: frozenset(rank for rank in ask[key] if key in answers[rank].changed) for key in ask}
        for key, item in items.items():
            decision = states[key].decide(key in edited, changed[key]) if key in states else Decision(item.forced)
            if item.error and decision.send:
                self._refuse(key, item.error, item.required, view)
                continue
            self.unsent.pop(key, None)
            equal = {rank for rank in ask.get(key, ()) if answers[rank].digests.get(key) == item.digest}
            item.decision = replace(decision, replaced=decision.replaced - equal)
        return {key: ask[key] - changed[key] for key in outdated}

    def _refuse(self, key: str, error: SendError, required: bool, view: View) -> None:
        if required or classes.is_key(key):
            raise error
        state = self.table.records[key].state
        if (state.copies or state.own) and key not in self.unsent:
            view.note(f"The ranks keep their older `{key}`. {str(error).splitlines()[0]}")
        self.unsent[key] = str(error)

    def _jobs(
        self, items: Mapping[str, Item], entries: list[Entry], drops: Mapping[str, Ranks], reads: Reads
    ) -> dict[int, Deliver]:
        # Only the cells of what is sent now, but submodules for all the code that will run.
        sources = cell_sources.collect({name for entry in entries for name in items[entry.key].dependencies.files})
        modules = {name for item in items.values() for name in item.dependencies.modules}
        attributes = reads.attributes.union(*(item.dependencies.attributes for item in items.values()))
        imports = tuple(name for name in bytecode.submodules(modules, attributes) if name not in self._imported)
        jobs = {}
        for rank in self.table.everyone:
            own = tuple(entry for entry in entries if rank in items[entry.key].decision.send)
            drop = tuple(key for key, ranks in drops.items() if rank in ranks)
            if own or drop or imports:
                jobs[rank] = Deliver(Payload(own, sources, imports), drop, tuple(items))
        return jobs

    def _remember(
        self, items: Mapping[str, Item], sent: Mapping[str, Item], drops: Mapping[str, Ranks], epoch: object
    ) -> None:
        table, records = self.table, self.table.records
        for item in items.values():
            if item.serialized and item.record.is_followed():
                item.record.digest, item.record.checked = item.digest, epoch
        for key, item in sent.items():
            assert item.serialized
            table.classes.update(item.dependencies.classes)
            if key == CALL:
                continue
            if (record := item.record).is_copy_of(item.serialized.value):
                # Other values in the ranks still hold the objects that this one has replaced. They count as edited.
                for at, shared in table.shared_objects(item.serialized).items():
                    for holder in shared.holders.difference(sent) if shared.object_id != item.ids.get(at) else ():
                        records[holder].digest, records[holder].checked = "", None
            table.set_original(record, item.serialized, item.digest, item.ids)
            record.state, record.blobs, record.checked = record.state.sent(item.decision.send), item.blobs, epoch
            if not record.state.own:
                record.carried = frozenset()
        for key, ranks in drops.items():
            record = records[key]
            record.state, record.blobs, record.outdated = record.state.dropped(ranks), [], False

    def _conflicts(self, items: Mapping[str, Item]) -> Iterator[str]:
        def whose(ranks: Ranks) -> str:
            return "the ranks" if ranks == self.table.everyone else name_ranks(ranks)

        for key, item in items.items():
            name, replaced, kept = classes.name_in(key), item.decision.replaced, item.decision.kept
            if replaced:
                yield f"The kernel's `{name}` replaced the one that {whose(replaced)} had assigned or changed."
            if kept:
                yield (
                    f"`{name}` changed in the kernel and also in {whose(kept)}; the ranks keep theirs. "
                    f"`%ddp push {name}` replaces it."
                )

    def _fixed_gpus(self, sent: Mapping[str, Item], reads: Reads) -> Iterator[str]:
        fixed = {"This cell": reads.gpu_literals} if self._gpus > 1 else {}
        for key, item in sent.items():
            where = "An argument" if key == CALL else f"`{classes.name_in(key)}`"
            fixed[where] = item.dependencies.gpu_values | (item.dependencies.gpu_literals if self._gpus > 1 else set())
        for where, strings in fixed.items():
            if strings and len(self.table.everyone) > 1 and where not in self._warned:
                self._warned.add(where)
                quoted = listing(f'"{text}"' for text in sorted(strings))
                yield f'{where} has {quoted}, which is the same GPU on every rank. Use nbddp.device() or "cuda".'


def _union(old: frozenset[str], new: frozenset[str]) -> frozenset[str]:
    # Most names of a cell then share one set.
    return new if old <= new else old | new
