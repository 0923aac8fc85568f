"""Give new ranks the variables of earlier ones: in the place of lost ranks, or in another group.

    useless ranks ── Survey, Export ──> kernel          before they are ended
    new processes ── Join, Follow; all ranks ── Recover
    survivors ── Survey, Export ──> kernel ── Import ──> new ranks

Survivors are only read, and the kernel's records change only at the very end. So a replacement can be cut off
anywhere: the next one ends the new processes and starts from the top, with what was read of the useless ranks.
`replacement_plan.py` applies the rules of `variables/inheritance.py`, and the ranks' part is in `_rank/replacement/`.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch

from .._data.cell_state import CellSeeds
from .._protocol import event_loop
from .._protocol import messages as m
from .._serialization import blobs, payload
from .._serialization.pickler import Dependencies, Hasher, Serialized
from .._wording import name_ranks
from ..errors import NbddpError, RankDied, RankError, RankTimeout
from . import error_report, health, recovery_request, stop_button
from .launch import start
from .outcome import Outcome
from .rank_group import RankGroup
from .replacement_plan import (
    Inheritance,
    RankExport,
    Saved,
    common_positions,
    divide,
    names_to_export,
    note_in_records,
    quoted,
    report,
    sharded_names,
)
from .states import GroupState, RankState
from .variables.name_rules import Ranks
from .variables.sync import VariableSync, any_change
from .view import View

_AGAIN = "The other ranks keep their variables, and the next %%ddp cell tries again to replace {}."


class Asker(Protocol):
    """The controller."""

    def ask(self, jobs: Mapping[int, Any], shown: View, **options: Any) -> dict[int, m.Done]: ...

    def next_cell(self) -> CellSeeds: ...

    def catch_up(self, ranks: Ranks, shown: View) -> dict[int, m.Job]: ...


class Replacement:
    def __init__(self, group: RankGroup, variables: VariableSync, asker: Asker) -> None:
        self._group, self._variables, self._asker = group, variables, asker
        # Of the ranks that are being replaced. It lasts until they have been.
        self._saved = Saved()

    @property
    def has_saved(self) -> bool:
        return bool(self._saved.exports)

    def run(self, shown: View) -> None:
        """Replace the ranks that are dead or of no use."""
        group, ranks = self._group, self._group.to_replace
        survivors = self._by_health(self._variables.table.everyone - ranks)
        self._save_useless(ranks - group.newcomers, survivors, shown)
        try:
            start.respawn(group, ranks, shown)
            lines = self._ask(dict.fromkeys(ranks, self._join_job()), shown, "Connecting the new ranks")[min(ranks)]
            self._ask(self._asker.catch_up(ranks, shown), shown, "Setting up the new ranks")
            histories = {each.rank: each.digests for each in group.ranks} | self._saved.histories
            saved = Saved(dict(self._saved.holdings), dict(self._saved.exports), histories)
            saved.holdings |= self._survey(survivors, shown)
            saved.sources = survivors or self._saved.sources
            lines += self._reconnect(saved.subgroups, shown)
            if len(survivors) > 1 and lines:  # A resync may have changed what they hold.
                saved.holdings |= self._survey(survivors, shown)
            self._export(saved, self._wanted(saved, ranks), len(group.ranks), shown)
            try:
                self._import(saved, self._variables, ranks, shown, lines)
            except RankError as error:
                if isinstance(error, RankDied | RankTimeout | MemoryError | torch.OutOfMemoryError):
                    raise
                self._leave_out_unloadable(saved, ranks, error.rank, shown)
                self._import(saved, self._variables, ranks, shown, lines)
        except KeyboardInterrupt:
            raise stop_button.interrupt(*[_AGAIN.format(name_ranks(ranks))] * bool(group.newcomers)) from None
        except NbddpError as error:
            if "next %%ddp cell" not in str(error):
                error.args = (f"{error}\n{_AGAIN.format(name_ranks(group.to_replace))}",)
            raise

    def export_all(self, size: int, shown: View) -> Saved:
        """For another group, of that size. Raises if weights would be left behind."""
        group = self._group
        readable = self._by_health(each.rank for each in group.ranks if health.can_be_read(group, each.rank))
        histories = {each.rank: each.digests for each in group.ranks} | self._saved.histories
        saved = Saved(self._saved.holdings | self._survey(readable, shown), dict(self._saved.exports), histories)
        saved.sources = readable or self._saved.sources
        if not saved.sources:
            raise NbddpError("No rank can be read now. `%ddp restart` starts new ones without the variables.")
        # Otherwise the replicas may be a step apart, and all new ranks get the same one.
        is_sound = group.is_whole and group.state is GroupState.READY
        sharded = sharded_names(saved.holdings[rank] for rank in readable)
        if sharded and not is_sound:
            raise NbddpError(
                f"`{sharded[0]}` is sharded, and cannot be gathered from ranks that cannot run code.\n"
                "Run any %%ddp cell first, which replaces the lost ranks."
            )
        has_one_source = bool(sharded) or not is_sound
        wanted = {
            r: names_to_export(saved.holdings[r], with_training=r == readable[0] or not has_one_source)
            for r in readable
        }
        if sharded:
            self._export(saved, wanted, size, shown, sharded)
        for rank in readable:
            if rank not in saved.exports and (rank < size or rank == readable[0]):
                self._export(saved, {rank: wanted[rank]}, size, shown)
        saved.sources = [rank for rank in saved.sources if rank in saved.exports][: 1 if has_one_source else None]
        for rank in set(saved.sources).intersection(readable):
            if not group.ranks[rank].has_lost_device and (
                names := sorted((answer := saved.exports[rank].answer).with_weights)
            ):
                raise NbddpError(
                    f"`{names[0]}` cannot be carried over: {answer.refused[names[0]]}.\n"
                    f"Save or pull what you need of it, and run `del {', '.join(names)}` in a %%ddp cell first."
                )
        return saved

    def park(self, shown: View) -> None:
        """Have the ranks keep their tensors on the host until their next job."""
        self._ask(
            {each.rank: m.Park() for each in self._group.ranks if each.is_usable}, shown, "Making room on the GPUs"
        )

    def import_all(self, saved: Saved, earlier: VariableSync, shown: View) -> None:
        everyone = self._group.newcomers = self._variables.table.everyone
        self._reconnect(saved.subgroups if len(everyone) == len(saved.histories) else (), shown)
        self._import(saved, earlier, everyone, shown, [])

    # --- Requests ---

    def _ask(self, jobs: Mapping[int, m.Job], shown: View, doing: str) -> dict[int, Any]:
        """No rank's failure stops the others, which would cost a recovery."""
        answers = self._asker.ask(jobs, shown, independent=True, doing=doing) if jobs else {}
        for rank in jobs.keys() - answers.keys():
            health.require_reachable(self._group, rank)
        if failed := {rank: done for rank, done in answers.items() if done.failure}:
            raise error_report.error_for(Outcome(0, failed), self._group.name)
        return {rank: done.value for rank, done in answers.items()}

    def _join_job(self) -> m.Join:
        return m.Join(self._group.hosts.store_port, self._group.hosts.placement.backend, is_late=True)

    def _reconnect(self, subgroups: tuple[m.Subgroup, ...], shown: View) -> list[str]:
        group = self._group
        with group.updates.uninterrupted():
            future = event_loop.submit(recovery_request.reconnect(group, subgroups))
            outcome = group.updates.wait(future, shown, group.interrupt)
            if not outcome.ok:
                raise error_report.error_for(outcome, group.name)
        return outcome.aftermath

    def _survey(self, ranks: Iterable[int], shown: View) -> dict[int, m.Holdings]:
        table = self._variables.table
        table.notice()
        compare = {key: any_change(each) for key, each in table.records.items() if each.root and each.state.copies}
        return self._ask(dict.fromkeys(ranks, m.Survey(compare)), shown, "Looking at the ranks' variables")

    def _export(
        self, saved: Saved, wanted: Mapping[int, Iterable[str]], size: int, shown: View, gathered: tuple[str, ...] = ()
    ) -> None:
        if not wanted:
            return
        holders = [each.blobs for each in self._variables.table.records.values()]
        held = {
            blob.file.digest: blob for each in (*holders, *(e.held for e in saved.exports.values())) for blob in each
        }
        jobs = {rank: m.Export(tuple(sorted(names)), frozenset(held), size, gathered) for rank, names in wanted.items()}
        doing = f"Reading the variables of {name_ranks(jobs)}"
        if gathered:  # A rank that fails must not leave the others waiting.
            answers = {rank: done.value for rank, done in self._asker.ask(jobs, shown, doing=doing).items()}
        else:
            answers = self._ask(jobs, shown, doing)
        for rank, answer in answers.items():
            pickled, *buffers = (blobs.load(held[p].file) if type(p) is str else memoryview(p) for p in answer.parts)
            (hasher := Hasher()).trust_mappings()
            entry, files = payload.pack("", "", Serialized(None, bytes(pickled), buffers, {}, Dependencies()), hasher)
            saved.exports[rank] = RankExport(replace(answer, parts=()), entry, files)

    # --- The steps ---

    def _by_health(self, ranks: Iterable[int]) -> list[int]:
        handles = [self._group.ranks[rank] for rank in sorted(ranks)]
        handles.sort(key=lambda each: (each.has_lost_device, not each.is_usable, bool(each.answer.damage.spoiled)))
        return [each.rank for each in handles]

    def _save_useless(self, ranks: Ranks, survivors: list[int], shown: View) -> None:
        """Before they are ended. Raises if that would end the only copy of a model, which may yet come back."""
        group, size = self._group, len(self._group.ranks)
        readable = self._by_health(rank for rank in ranks if health.can_be_read(group, rank))
        saved = Saved(self._survey(readable, shown), sources=[] if survivors else self._saved.sources or readable[:1])
        for rank in readable:
            self._export(
                saved, {rank: names_to_export(saved.holdings[rank], with_training=rank in saved.sources)}, size, shown
            )
        source = (self._saved.exports | saved.exports)[saved.sources[0]].answer if saved.sources else None
        is_stuck = any(group.ranks[rank].state is RankState.STUCK for rank in ranks)
        if is_stuck and not survivors and (source is None or source.with_weights):
            raise NbddpError(
                f"No rank can be stopped, and ending {group.name(ranks)} would lose what cannot be read there.\n"
                "If that changes, the ranks will work again. `%ddp restart` starts new ones without the variables."
            )
        self._saved = Saved(
            self._saved.holdings | saved.holdings,
            self._saved.exports | saved.exports,
            {rank: group.ranks[rank].digests for rank in ranks} | self._saved.histories,
            saved.sources,
        )

    def _wanted(self, saved: Saved, heirs: Ranks) -> dict[int, set[str]]:
        """What each survivor is to export."""
        wanted = collections.defaultdict(set)
        for each in divide(saved, self._variables, heirs, len(self._group.ranks)).values():
            for name, giver in each.givers.items():
                wanted[giver].add(name)
        return {giver: names for giver, names in wanted.items() if giver not in heirs}

    def _leave_out_unloadable(self, saved: Saved, heirs: Ranks, tester: int, shown: View) -> None:
        """One value that fails to load must not keep the ranks from ever running a cell again."""
        size = len(self._group.ranks)

        def refusals(export: RankExport, names: frozenset[str] = frozenset()) -> dict[str, str]:
            job = m.Import(replace(export.answer.payload, entries=(export.entry,)), (names,))
            jobs = self._group.hosts.supply({tester: job}, shown)
            failure = self._asker.ask(jobs, shown, independent=True)[tester].failure
            why = failure and f"loading it raised {failure.headline.splitlines()[0]}"
            return export.answer.refused | (dict.fromkeys(export.answer.keys, why) if why else {})

        def leave_out(giver: int, refused: dict[str, str]) -> None:
            answer = (export := saved.exports[giver]).answer
            answer = replace(answer, keys=answer.keys - refused.keys(), refused=answer.refused | refused)
            saved.exports[giver] = replace(export, answer=answer)

        saved.exports = {rank: export for rank, export in saved.exports.items() if rank in heirs}
        # These ranks have ended, so their values can no longer be told apart.
        for giver, export in list(saved.exports.items()):
            leave_out(giver, refusals(export))
        for giver, names in self._wanted(saved, heirs).items():
            refused, trial, before = dict.fromkeys(names, ""), Saved(), None
            while len(refused) != before:  # Loading one may need another, which then stays bound.
                before = len(refused)
                for name in list(refused):
                    self._export(trial, {giver: [name]}, size, shown)
                    refused[name] = refusals(trial.exports[giver], frozenset([name])).get(name, "")
                refused = {name: why for name, why in refused.items() if why}
            self._export(saved, {giver: names - refused.keys()}, size, shown)
            leave_out(giver, refused)

    def _import(self, saved: Saved, earlier: VariableSync, heirs: Ranks, shown: View, lines: list[str]) -> None:
        group, jobs = self._group, {}
        divided = dict.fromkeys(heirs, Inheritance()) | divide(saved, earlier, heirs, len(group.ranks))
        for heir, each in divided.items():
            # Its own come last, since where both have an object, that is the one which its variables hold.
            givers = sorted(set(each.givers.values()), key=lambda giver: giver == heir)
            needs = [saved.exports[giver].answer.payload for giver in givers]
            sources, imports = (sum((getattr(p, part) for p in needs), ()) for part in ("sources", "imports"))
            names = tuple(frozenset(name for name, its in each.givers.items() if its == giver) for giver in givers)
            entries = tuple(saved.exports[giver].entry for giver in givers)
            jobs[heir] = m.Import(payload.Payload(entries, sources, imports), names)
            for giver in givers:
                answer = saved.exports[giver].answer
                lines += answer.lines
                if answer.numbered and giver != heir:
                    lines.append(
                        f"On rank {heir}, {quoted(answer.numbered)} is still {giver}, as on the rank that it was "
                        "copied from. If that is a rank's number, assign it again."
                    )
        supplied = group.hosts.supply(jobs, shown)
        with group.updates.uninterrupted():
            for rank, digests in self._ask(supplied, shown, "Loading the variables in the new ranks").items():
                group.ranks[rank].digests.hear(digests)
            is_restart = earlier is not self._variables
            lost_shards = not is_restart and bool(sharded_names(saved.holdings.values()))
            checkpoints = next(filter(None, (each.checkpoints for each in saved.holdings.values())), b"")
            if (positions := common_positions(saved, divided)) or lost_shards or checkpoints:
                job = m.Resume(positions, self._asker.next_cell(), lost_shards, checkpoints)
                lines += self._ask(dict.fromkeys(range(len(group.ranks)), job), shown, "Resuming")[0]
            self._variables.take_over(earlier)
            note_in_records(self._variables, saved, divided)
            group.newcomers, self._saved = frozenset(), Saved()
            for line in dict.fromkeys([*report(saved, divided, len(group.ranks), is_restart), *lines]):
                shown.note(line)
