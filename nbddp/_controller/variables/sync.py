"""Keep the ranks' variables in step with the notebook's.

    plan.py finds what is needed ─┬─> name_rules.py decides on whole values ─┬─> plan.py packs ─> delivered.py records
                                  └─> merge.py decides on edits in place ────┘

Nothing is remembered until every rank has loaded its share, so a send that fails or is interrupted
changes nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any, Protocol

import torch

from ... import _log
from ..._compat import torch_training
from ..._introspect import bytecode, cell_sources, heap, notebook
from ..._introspect.cell_reads import Reads
from ..._protocol.messages import CALL, EDITS, Compare, Deliver, Done, Inspect, Inspection, LoadWeights, Request, Settle
from ..._serialization import classes, explain, object_ids, tensors
from ..._serialization.merging.shared_objects import closure
from ..._serialization.merging.summaries import summary
from ..._serialization.object_ids import ObjectId
from ..._serialization.payload import Payload
from ..._wording import listing, name_ranks
from ...errors import SendError
from ..rank_group import RankGroup
from ..view import View
from . import during_run, superseded
from .delivered import record_delivery
from .merge import Merge, variables_holding
from .name_rules import Decision, Ranks
from .plan import Item, Packed, Plan
from .records import Record, VariableTable
from .stale_copies import dropped_weights

LOADING = "Loading values in the ranks"
_SMALL = 2**10


class Sender(Protocol):
    """Takes jobs to the ranks, and raises if they fail."""

    group: RankGroup
    # Whether the ranks get more than one call.
    lasting: bool

    def ask(self, jobs: Mapping[int, Any], shown: View, **options: Any) -> dict[int, Done]: ...


class VariableSync:
    def __init__(self, size: int, gpus: int, sender: Sender) -> None:
        self.table = VariableTable(size)
        self._gpus, self._sender = gpus, sender
        self._warned: set[str] = set()
        self._hooked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._imported: set[str] = set()
        # Goes up when a push has replaced objects, so that the other values that hold them count as edited.
        self._pushes = 0
        # Why names that a request could do without were not sent.
        self.unsent: dict[str, str] = {}
        # Names of classes that came from the ranks, and that the ranks have defined again.
        self.reassigned_since_pull: set[str] = set()

    def own_epoch(self, epoch: object) -> object:
        """There is none during a background run, when edits that were found are not all sent."""
        return None if epoch is None or self.table.run_began else (epoch, self._pushes)

    @heap.without_collections()  # Each would go through all that was made for the names so far.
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
        if pushed and self.table.run_began:
            pushed = {key: value for key, value in pushed.items() if not self._loads_into_run(key, value, view)}
        if pushed and reads and reads.names:
            # Apart, since the values that the cell reads may hold objects that the push replaces.
            return self.send(view, pushed=pushed, ranks=ranks) | self.send(view, reads=reads, epoch=epoch)
        self.table.notice()
        if not (pushed or (reads and reads.names) or any(record.outdated for record in self.table.records.values())):
            return frozenset()
        reads, plan = reads or Reads(), Plan(self.table, self.own_epoch(epoch), view)
        plan.push(pushed or {}, ranks or self.table.everyone)
        plan.read(reads)
        inspect = functools.partial(self._inspect, view)
        items, merge = plan.items, Merge(self.table, plan, plan.finder, inspect)
        merge.follow_holders()
        held_back = during_run.hold_back(self.table, plan, reads, inspect) if self.table.run_began else []
        merge.decide_pushes()
        drops = self._decide(plan, view)
        edits = merge.decide()

        def find_lost(ids: set[ObjectId], among: Ranks) -> set[ObjectId]:
            answers = inspect(Inspect(object_ids=tuple(ids)), among)
            return {object_id for answer in answers.values() for object_id in answer.missing}

        packed = {key: plan.pack(key, item, find_lost) for key, item in items.items() if item.decision.send}
        packed |= {EDITS: plan.pack_edits(edits, find_lost)} if edits else {}
        if packed or drops:
            _log.debug("sending %s, dropping %s", list(packed), list(drops))
        in_place = {key: key in merge.pushed_in_place for key in pushed or ()}
        job = Deliver(Payload(()), (), tuple(items), plan.aliases, in_place, is_final=not self._sender.lasting)
        jobs = self._sender.group.hosts.supply(self._jobs(job, items, packed, drops, reads), view)
        with self._sender.group.updates.uninterrupted():
            remarks = self._deliver(jobs, view) if jobs else []
            self._imported.update(*(job.payload.imports for job in jobs.values()))
            lines = [
                *held_back,
                *self._conflicts(plan, merge),
                *self._fixed_gpus(items, packed, reads),
                *self._hooks(plan),
                *_superseded_weights(items, packed),
                *remarks,
            ]
            self._forget_digests(plan, packed, bool(edits))
            record_delivery(self.table, plan, merge, packed, drops, job.is_final)
            self._carry(frozenset(plan.needed_by_edits), self.table.records)
            self._pushes += bool(plan.copied_anew)
            view.status("")
            for line in lines:
                view.note(line)
        return frozenset(plan.reachable)

    def _loads_into_run(self, name: str, value: object, view: View) -> bool:
        """Another object under that name would have no wrapper, and no optimizer would train it."""
        if name not in self.table.in_use or not tensors.is_model(value):
            return False
        self.send(view, pushed={CALL: during_run.weights_of(value)})
        answers = self._sender.ask(dict.fromkeys(self.table.everyone, LoadWeights(name)), view, doing="Loading weights")
        if is_loaded := any(done.value for done in answers.values()):
            during_run.note_loaded(self.table, name)
            view.note(f"The run's `{name}` now has these weights. It keeps its wrapper, its modes and its optimizer.")
        return is_loaded

    def take_over(self, earlier: VariableSync) -> None:
        """New ranks have got values from the `earlier` ones, which may be this group's own."""
        vars(self.table).update(vars(earlier.table) | {"everyone": self.table.everyone})
        # The earlier ranks stay if the restart is given up after all.
        self.table.records = {key: replace(record) for key, record in earlier.table.records.items()}
        self.reassigned_since_pull, self._imported = earlier.reassigned_since_pull, set()

    def about_to_run(self, reads: Reads, reachable: frozenset[str]) -> None:
        """A value that is only read may be handed a function too, as in `hooks.append(lambda: ...)`."""
        self.table.runs += 1
        everything = reachable.union(*reads.deferred.values())
        self._carry(everything, reads.names.keys() & self.table.records.keys())

    def assigned(
        self, rank: int, names: Mapping[str, bool], reads: Reads, reachable: frozenset[str], in_background: bool
    ) -> None:
        """Note what a rank has assigned, and which globals those values may go on to read."""
        everything = reachable.union(*reads.deferred.values())
        for name, may_hold_code in names.items():
            record = self.table.record(name)
            # A cell that ran meanwhile comes after the background run's, as it would have without the option.
            is_earlier = in_background and record.rebound_at >= self.table.run_began and rank in record.state.behind
            record.state = record.state.ranks_assigned(frozenset([rank]), is_earlier)
            record.newer |= frozenset() if is_earlier else {rank}
            record.assignments += 1
            record.absent.pop(rank, None)
            if may_hold_code:
                own = reachable | reads.deferred[name] if name in reads.deferred else everything
                record.carried = _union(record.carried, own)
            if not record.state.copies:
                record.blobs = []
            if classes.was_received(notebook.lookup(name)):
                self.reassigned_since_pull.add(name)

    def _forget_digests(self, plan: Plan, packed: Mapping[str, Packed], has_edits: bool) -> None:
        """What the ranks said of values that the kernel has now replaced or edited no longer holds."""
        roots = {key: record.root for key, record in self.table.records.items() if has_edits and record.root}
        edited = [key for key, root in roots.items() if not plan.finder.edits.keys().isdisjoint(closure([root]))]
        for handle in self._sender.group.ranks if packed else ():
            sent = (key for key in packed if key != EDITS and handle.rank in plan.items[key].decision.send)
            handle.digests.hear(dict.fromkeys([*sent, *edited]))

    def _carry(self, keys: frozenset[str], names: Iterable[str]) -> None:
        for name in names if keys else ():
            value = notebook.lookup(name)
            if object_ids.may_hold_code(value) and not issubclass(type(value), type | FunctionType):
                record = self.table.records[name]
                record.carried = _union(record.carried, keys)

    def _inspect(self, view: View, job: Inspect, ranks: Ranks) -> dict[int, Inspection]:
        splits = self.table.splits[:]
        jobs = dict.fromkeys(self.table.everyone if splits and ranks else (), Inspect(splits=tuple(splits)))
        jobs |= dict.fromkeys(ranks, replace(job, splits=tuple(splits)))
        if not jobs:
            return {}
        answers = self._sender.ask(jobs, view, doing="Comparing values with the ranks'")
        del self.table.splits[: len(splits)]
        return {rank: answers[rank].value for rank in ranks}

    def _deliver(self, jobs: Mapping[int, Deliver], view: View) -> list[str]:
        """Returns the ranks' lines for the user. Unless it reaches all ranks, each undoes its part."""
        answers = None
        try:
            answers = self._sender.ask(jobs, view, doing=LOADING)
            return list(dict.fromkeys(line for rank in sorted(answers) for line in answers[rank].value))
        finally:
            for rank, job in jobs.items():
                if not job.is_final:
                    self._sender.group.ranks[rank].post(Request(0, Settle(keep=answers is not None)))

    def _decide(self, plan: Plan, view: View) -> dict[str, Ranks]:
        """Set each item's decision. Returns which ranks are to drop which outdated copies."""
        records, items = self.table.records, plan.items
        states = {
            key: item.record.state.kernel_assigned() if item.forced else item.record.state
            for key, item in items.items()
            if key != CALL and (item.serialized or item.error)
        }
        # A small outdated copy can wait until it is read, and until then it can still be pulled.
        outdated = {key for key, record in records.items() if record.outdated and (record.blobs or key in items)}
        outdated -= states.keys() | self.table.in_use
        # A new value that holds the old one loses nothing of the ranks'.
        lost = [key for key in states if items[key].forced or records[key].root not in items[key].objects]
        ask = {key: states[key].to_ask() for key in lost} | {key: records[key].state.copies for key in outdated}
        ask = {key: ranks for key, ranks in ask.items() if ranks and records[key].root}
        # Nor does replacing a value with an equal one, as a repeated import does. Small ones are compared.
        small = {
            key: summary(whole.value)
            for key, state in states.items()
            if (whole := items[key].serialized) and len(whole.pickled) < _SMALL and not whole.buffers
            if key in ask or state.own & state.behind
        }
        job = Inspect(names=tuple(small), compare={key: any_change(records[key]) for key in ask})
        answers = self._inspect(view, job, self.table.everyone if ask or small else frozenset())
        changed = {key: frozenset(rank for rank in ask[key] if answers[rank].changes[key]) for key in ask}
        for key, item in items.items():
            decision = states[key].decide(changed.get(key, frozenset())) if key in states else Decision(item.forced)
            if item.error:
                self._refuse(key, item.error, item.required, view)
                continue
            self.unsent.pop(key, None)
            equal = {rank for rank, each in answers.items() if small.get(key) and each.summaries.get(key) == small[key]}
            item.decision = replace(decision, replaced=decision.replaced - equal)
        self._refuse_unsendable(plan, view)
        return {key: records[key].state.copies - changed.get(key, frozenset()) for key in outdated}

    def _refuse_unsendable(self, plan: Plan, view: View) -> None:
        """For edits to objects that only the ranks' own values lead to."""
        explained = {each for item in plan.items.values() if item.error for each in item.objects}
        for shared in plan.unsendable.keys() - explained:
            problem = plan.unsendable[shared]
            for name in list(variables_holding(self.table, [shared]))[:1]:
                problem.root, key = classes.value_of(name), self.table.record(name).key
                self._refuse(key, explain.send_error(problem, classes.name_in(name), to="ranks"), False, view)

    def _refuse(self, key: str, error: SendError, required: bool, view: View) -> None:
        if required or classes.is_key(key):
            raise error
        state = self.table.records[key].state
        if (state.copies or state.own) and key not in self.unsent:
            view.note(f"The ranks keep their older `{key}`. {str(error).splitlines()[0]}")
        self.unsent[key] = str(error)

    def _jobs(
        self,
        job: Deliver,
        items: Mapping[str, Item],
        packed: Mapping[str, Packed],
        drops: Mapping[str, Ranks],
        reads: Reads,
    ) -> dict[int, Deliver]:
        # Only the cells of what is sent now, but submodules for all the code that will run.
        sources = cell_sources.collect({name for each in packed.values() for name in each.dependencies.files})
        dependencies = [each.dependencies for each in items.values()] + [each.dependencies for each in packed.values()]
        modules = {name for each in dependencies for name in each.modules}
        attributes = reads.attributes.union(*(each.attributes for each in dependencies))
        imports = tuple(name for name in bytecode.submodules(modules, attributes) if name not in self._imported)
        jobs = {}
        for rank in self.table.everyone:
            own = tuple(each.entry for key, each in packed.items() if key == EDITS or rank in items[key].decision.send)
            drop = tuple(key for key, ranks in drops.items() if rank in ranks)
            if own or drop or imports:
                jobs[rank] = replace(job, payload=Payload(own, sources, imports), drop=drop)
        return jobs

    def _conflicts(self, plan: Plan, merge: Merge) -> Iterator[str]:
        items, replaced_ids = plan.items, set(plan.aliases.values())

        def whose(ranks: Ranks) -> str:
            return "the ranks" if ranks == self.table.everyone else name_ranks(ranks)

        for key, item in items.items():
            if replaced := item.decision.replaced:
                name = classes.name_in(key)
                yield f"The kernel's `{name}` replaced the one that {whose(replaced)} had assigned or changed."
        for key, item in items.items():
            lost = (each for each in item.objects if each.object_id in replaced_ids)
            is_unasked = item.decision.send and not (item.forced or item.decision.replaced)
            if is_unasked and any(each.is_a(torch.nn.Parameter) for each in lost):
                yield dropped_weights(key)
        for holder, kept in merge.conflicts():
            name = classes.name_in(holder or "")
            what, cure = (f"`{name}`", f" `%ddp push {name}` replaces it.") if name else ("An object", "")
            yield f"{what} changed in the kernel and also in {whose(kept)}; the ranks keep theirs.{cure}"

    def _hooks(self, plan: Plan) -> Iterator[str]:
        """torch's own pickling leaves them out."""
        objects = [each.handle.get() for each in plan.finder.readings]
        objects += [
            obj for item in plan.items.values() if item.serialized for _, obj in item.serialized.shareable.values()
        ]
        hooked = [obj for obj in objects if issubclass(type(obj), torch.Tensor) and torch_training.has_hooks(obj)]
        if any(id(tensor) not in self._hooked for tensor in hooked):
            self._hooked.update({id(tensor): tensor for tensor in hooked})
            yield "A hook from a tensor's `register_hook` is not sent to the ranks. Register it in a %%ddp cell."

    def _fixed_gpus(self, items: Mapping[str, Item], packed: Mapping[str, Packed], reads: Reads) -> Iterator[str]:
        fixed = {"This cell": reads.gpu_literals} if self._gpus > 1 else {}
        for key, item in items.items():
            where, needs = "An argument" if key == CALL else f"`{classes.name_in(key)}`", item.dependencies
            if key in packed or item.edited:
                fixed[where] = needs.gpu_values | (needs.gpu_literals if self._gpus > 1 else set())
        for where, strings in fixed.items():
            if strings and len(self.table.everyone) > 1 and where not in self._warned:
                self._warned.add(where)
                quoted = listing(f'"{text}"' for text in sorted(strings))
                yield f'{where} has {quoted}, which is the same GPU on every rank. Use nbddp.device() or "cuda".'


def _superseded_weights(items: Mapping[str, Item], packed: Mapping[str, Packed]) -> Iterator[str]:
    for key in packed.keys() & items.keys() - {CALL}:
        whole = items[key].serialized
        # A push overwrites also what it only refers to.
        copied = [obj for _, obj in whole.shareable.values()] if whole and items[key].forced else []
        yield from superseded.lines(classes.name_in(key), copied or packed[key].brought.values())


def any_change(record: Record) -> Compare:
    """Asks whether a rank has changed what it last got or gave under that key."""
    ids = tuple(each.object_id for each in closure(filter(None, [record.root])))
    return Compare(ids, frozenset(ids), any_will_do=True)


def _union(old: frozenset[str], new: frozenset[str]) -> frozenset[str]:
    # Most names of a cell then share one set.
    return new if old <= new else old | new
