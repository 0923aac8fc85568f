"""Keep the ranks' variables in step with the notebook's.

    plan.py finds what is needed ─> names.py decides ─> delivery.py packs ─> ledger.py remembers

Nothing is remembered until every rank has loaded its share, so a send that fails or is interrupted
changes nothing.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Protocol

from ..._introspect import notebook
from ..._introspect.cell_reads import Reads
from ..._protocol.messages import CALL, Deliver, Inspect, Inspection
from ..._serialization import classes, object_ids
from ..._serialization.explain import Unpicklable
from ..._serialization.host_copies import HostCopies
from ..._serialization.object_ids import Handle, ObjectId
from ..._serialization.payload import Payload
from ..._serialization.pickler import Hasher, Needs, Style, serialize
from ..._wording import listing, name_ranks, size
from ..view import View
from .delivery import Delivery, Packed, is_resend
from .name_rules import NOBODY, Decision, Ranks
from .plan import Item, Plan
from .records import Ledger

_SMALL = 2**10


class Sender(Protocol):
    """Takes jobs to the ranks, and raises if they fail."""

    def inspect(self, jobs: Mapping[int, Inspect], view: View) -> dict[int, Inspection]: ...
    def supply(self, jobs: Mapping[int, Deliver], view: View) -> Mapping[int, Deliver]: ...
    def deliver(self, jobs: Mapping[int, Deliver], view: View) -> list[str]: ...
    def uninterrupted(self) -> AbstractContextManager[None]: ...


class Sync:
    def __init__(self, size: int, gpus: int, courier: Sender) -> None:
        self.ledger = Ledger(size)
        self._gpus, self._courier = gpus, courier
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
        self.ledger.notice()
        meter = _Meter(view)
        hasher, copies = Hasher(meter.tick), HostCopies()

        def style(key: str) -> Style:
            meter.begin(key)
            return Style(tick=meter.tick, to_host=copies.of)

        plan = Plan(self.ledger, epoch, hasher, style)
        plan.push(pushed or {}, ranks or self.ledger.everyone)
        plan.read(reads or Reads())
        decisions, drops = self._decide(plan.items, view)
        targets = {key: decision.send for key, decision in decisions.items() if decision.send}

        def missing(tokens: set[ObjectId], among: Ranks) -> set[ObjectId]:
            answers = self._courier.inspect(dict.fromkeys(among, Inspect((), tuple(tokens))), view)
            return {token for answer in answers.values() for token in answer.missing}

        delivery = Delivery(self.ledger, plan.items, targets, missing)
        packed = [delivery.pack(key, self.new_version(), hasher, style(key)) for key in targets]
        jobs = self._courier.supply(self._jobs(plan.items, packed, drops, reads or Reads()), view)
        with self._courier.uninterrupted():
            remarks = self._courier.deliver(jobs, view) if jobs else []
            self._imported.update(*(job.payload.imports for job in jobs.values()))
            self._remember(plan.items, packed, drops, epoch)
            view.status("")
            self._tell(decisions, packed, reads or Reads(), view)
            for line in remarks:
                view.note(line)
        return frozenset(plan.reachable)

    def about_to_run(self, reads: Reads, reachable: frozenset[str]) -> None:
        """A value that is only read may be handed a function too, as in `hooks.append(lambda: ...)`."""
        everything = reachable.union(*reads.deferred.values())
        for name in reads.names.keys() & self.ledger.records.keys() if everything else ():
            value = notebook.lookup(name)
            if object_ids.may_hold_code(value) and not isinstance(value, type | FunctionType):
                record = self.ledger.records[name]
                record.carried = _union(record.carried, everything)

    def assigned(self, rank: int, names: Mapping[str, bool], reads: Reads, reachable: frozenset[str]) -> None:
        """Note what a rank has assigned, and which globals those values may go on to read."""
        everything = reachable.union(*reads.deferred.values())
        for name, may_hold_code in names.items():
            record = self.ledger.record(name)
            record.standing = record.standing.ranks_assigned(frozenset([rank]))
            if may_hold_code:
                own = reachable | reads.deferred[name] if name in reads.deferred else everything
                record.carried = _union(record.carried, own)
            if not record.standing.copies:
                record.blobs = []
            if isinstance(value := notebook.lookup(name), type) and not classes.defined_here(classes.key_of(value)):
                self.reassigned_since_pull.add(name)

    def pulled(self, values: Mapping[str, object], tokens: Mapping[int, ObjectId], absent: Mapping[str, Ranks]) -> None:
        """Bind values from the ranks in the kernel, without that counting as an assignment."""
        self.ledger.notice()
        hasher = Hasher()
        for name, value in values.items():
            record = self.ledger.record(name)
            notebook.namespace()[name] = value
            self.reassigned_since_pull.discard(name)
            record.binding, record.outdated = Handle(value), False
            self.ledger.forget_original(name)
            if name not in absent:  # A list by rank is a copy of no rank's value.
                record.standing = record.standing.ranks_assigned(self.ledger.everyone)
                continue
            record.standing = record.standing.pulled(absent[name])
            try:
                found = serialize(value)
            except Unpicklable:
                continue
            self.ledger.set_original(name, found, hasher.of_serialized(found), tokens)

    def _decide(self, items: Mapping[str, Item], view: View) -> tuple[dict[str, Decision], dict[str, Ranks]]:
        """What to do with each item, and which ranks are to drop which outdated copies."""
        records = self.ledger.records
        standings = {
            key: records[key].standing.kernel_assigned() if item.forced else records[key].standing
            for key, item in items.items()
            if key != CALL and (item.found or item.error)
        }
        edited = {key for key in standings if items[key].edited and self.ledger.is_followed(key)}
        # A small outdated copy can wait until it is read, and until then it can still be pulled.
        outdated = {key for key, record in records.items() if record.outdated and (record.blobs or key in items)}
        outdated -= standings.keys()
        ask = {key: standing.to_ask(key in edited) for key, standing in standings.items()}
        ask |= {key: records[key].standing.copies for key in outdated}
        for key, standing in standings.items():
            found = items[key].found
            if found and len(found.pickled) < _SMALL and not found.buffers:
                ask[key] |= standing.own & standing.behind
        answers = self._ask(ask, view)

        def changed(key: str) -> Ranks:
            return frozenset(rank for rank in ask[key] if key in answers[rank].changed)

        decisions = {}
        for key, item in items.items():
            decision = Decision(item.forced, NOBODY, NOBODY)
            if key in standings:
                decision = standings[key].decide(key in edited, changed(key))
            if item.error and decision.send:
                self._refuse(item, view)
                continue
            self.unsent.pop(key, None)
            # Replacing a value with an equal one, as a repeated import does, loses nothing.
            equal = {rank for rank in ask.get(key, ()) if answers[rank].digests.get(key) == item.digest}
            decisions[key] = Decision(decision.send, decision.replaced - equal, decision.kept)
        return decisions, {key: ask[key] - changed(key) for key in outdated}

    def _ask(self, ask: Mapping[str, Ranks], view: View) -> dict[int, Inspection]:
        keys = {rank: tuple(key for key, ranks in ask.items() if rank in ranks) for rank in self.ledger.everyone}
        jobs = {rank: Inspect(own, ()) for rank, own in keys.items() if own}
        return self._courier.inspect(jobs, view) if jobs else {}

    def _refuse(self, item: Item, view: View) -> None:
        assert item.error
        if item.required or classes.is_key(item.key):
            raise item.error
        standing = self.ledger.records[item.key].standing
        if (standing.copies or standing.own) and item.key not in self.unsent:
            view.note(f"The ranks keep their older `{item.key}`. {str(item.error).splitlines()[0]}")
        self.unsent[item.key] = str(item.error)

    def _jobs(
        self, items: Mapping[str, Item], packed: list[Packed], drops: Mapping[str, Ranks], reads: Reads
    ) -> dict[int, Deliver]:
        needs = [item.found.needs if item.found else self.ledger.records[key].needs for key, item in items.items()]
        # Only the cells of what is sent now, but submodules for all the code that will run.
        context = Payload.of((), [each.item.found.needs for each in packed if each.item.found])
        imports = Payload.of((), [Needs(attributes=reads.attributes), *map(Needs.without_files, needs)]).imports
        imports = tuple(name for name in imports if name not in self._imported)
        jobs = {}
        for rank in self.ledger.everyone:
            entries = tuple(each.entry for each in packed if rank in each.ranks)
            drop = tuple(key for key, ranks in drops.items() if rank in ranks)
            if entries or drop or imports:
                jobs[rank] = Deliver(Payload(entries, context.sources, imports), drop, tuple(items))
        return jobs

    def _remember(
        self, items: Mapping[str, Item], packed: list[Packed], drops: Mapping[str, Ranks], epoch: object
    ) -> None:
        records = self.ledger.records
        for key, item in items.items():
            if item.found and key != CALL and self.ledger.is_followed(key):
                records[key].digest, records[key].checked = item.digest, epoch
        sent = {each.item.key for each in packed}
        for each in packed:
            key, found = each.item.key, each.item.found
            assert found and each.item.digest
            if key == CALL:
                self.ledger.classes.update(found.needs.classes)
                continue
            if is_resend(self.ledger, key, found):
                self._mark_left_behind(each, sent)
            self.ledger.set_original(key, found, each.item.digest, each.tokens)
            record = records[key]
            record.standing, record.blobs, record.checked = (record.standing.sent(each.ranks), each.blobs, epoch)
            if not record.standing.own:
                record.carried = frozenset()
        for key, ranks in drops.items():
            record = records[key]
            record.standing, record.blobs, record.outdated = record.standing.dropped(ranks), [], False

    def _mark_left_behind(self, each: Packed, sent: set[str]) -> None:
        """Other values in the ranks still hold the objects that this one has replaced. They count as edited."""
        assert each.item.found
        for at, (_, obj) in each.item.found.anchors.items():
            if (anchor := self.ledger.anchor(obj)) and anchor.token != each.tokens.get(at):
                for holder in anchor.holders - sent:
                    self.ledger.records[holder].digest, self.ledger.records[holder].checked = "", None

    def _tell(self, decisions: Mapping[str, Decision], packed: list[Packed], reads: Reads, view: View) -> None:
        def whose(ranks: Ranks) -> str:
            return "the ranks" if ranks == self.ledger.everyone else name_ranks(ranks)

        for key, decision in decisions.items():
            name = classes.name_in(key)
            if decision.replaced:
                view.note(
                    f"The kernel's `{name}` replaced the one that {whose(decision.replaced)} had assigned or changed."
                )
            if decision.kept:
                view.note(
                    f"`{name}` changed in the kernel and also in {whose(decision.kept)}; the ranks keep theirs. "
                    f"`%ddp push {name}` replaces it."
                )
        if len(self.ledger.everyone) < 2:
            return
        fixed = {"This cell": reads.gpu_literals} if self._gpus > 1 else {}
        for each in packed:
            needs = each.item.found.needs if each.item.found else Needs()
            where = "An argument" if each.item.key == CALL else f"`{classes.name_in(each.item.key)}`"
            fixed[where] = needs.gpu_values | (needs.gpu_literals if self._gpus > 1 else set())
        for where, strings in fixed.items():
            if strings and where not in self._warned:
                self._warned.add(where)
                quoted = listing(f'"{text}"' for text in sorted(strings))
                view.note(f'{where} has {quoted}, which is the same GPU on every rank. Use nbddp.device() or "cuda".')


class _Meter:
    """Shows what a send is busy with, once it has taken a second."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._due = time.monotonic() + 1
        self._what, self._bytes = "", 0

    def begin(self, key: str) -> None:
        self._what, self._bytes = "the arguments" if key == CALL else f"`{classes.name_in(key)}`", 0

    def tick(self, nbytes: int) -> None:
        self._bytes += nbytes
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 0.25
            self._view.status(f"Sending {self._what}" + (f": {size(self._bytes)}" if self._bytes else ""))


def _union(old: frozenset[str], new: frozenset[str]) -> frozenset[str]:
    # Most names of a cell then share one set.
    return new if old <= new else old | new
