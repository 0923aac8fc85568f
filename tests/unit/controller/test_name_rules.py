"""The rules for names against a simple reference: first the pure model, then real ranks."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbddp._controller.variables.name_rules import Standing

RANKS = (0, 1, 2)
STEPS = ("assign", "edit", "rank assigns", "rank edits", "read", "push", "pull")


class Reference:
    """One name, by clocks: each side remembers when it last did what."""

    def __init__(self):
        self.clock = self.assigned_at = 1
        self.kernel = [0]
        # None until a value has crossed, since there is nothing yet that it could differ from.
        self.edited = None
        self.ranks = dict.fromkeys(RANKS)
        self.set_at = dict.fromkeys(RANKS, 0)
        self.theirs = set()

    def step(self, kind, ranks):
        """Returns what the user is told: "replaced", "kept", or both."""
        self.clock += 1
        told = set()
        if kind == "assign":
            self.kernel, self.assigned_at, self.edited = [self.clock], self.clock, None
        elif kind == "edit":
            self.kernel.append(self.clock)
            self.edited = None if self.edited is None else True
        elif kind == "rank assigns":
            for rank in ranks:
                self.ranks[rank], self.set_at[rank] = [self.clock], self.clock
            self.theirs |= ranks
        elif kind == "pull":
            if self.ranks[0] is not None:
                self.kernel, self.edited = list(self.ranks[0]), False
                self.set_at.update({rank: self.clock for rank in RANKS if self.ranks[rank] is not None})
        else:
            stale = {rank for rank in RANKS if kind == "push" or self.set_at[rank] < self.assigned_at}
            if self.edited and self.theirs - stale:
                told.add("kept")
            elif self.edited:
                stale = set(RANKS)
            told |= {"replaced"} if any(self.ranks[rank] != self.kernel for rank in stale & self.theirs) else set()
            for rank in stale:
                self.ranks[rank], self.set_at[rank] = list(self.kernel), self.clock
            self.theirs -= stale
            self.edited = False if stale or self.edited else self.edited
            for rank in ranks if kind == "rank edits" else ():
                self.ranks[rank].append(self.clock)
                self.theirs.add(rank)
        return told


steps = st.lists(st.tuples(st.sampled_from(STEPS), st.frozensets(st.sampled_from(RANKS), min_size=1)), max_size=25)


@settings(max_examples=500)
@given(steps)
def test_the_model_agrees_with_the_reference(sequence):
    expected = Reference()
    standing = Standing(frozenset(RANKS)).kernel_assigned()
    kernel, crossed, ranks, arrived = [0], None, dict.fromkeys(RANKS), {}
    for now, (kind, some) in enumerate(sequence, 2):
        told = set()
        if kind == "assign":
            kernel, crossed, standing = [now], None, standing.kernel_assigned()
        elif kind == "edit":
            kernel.append(now)
        elif kind == "rank assigns":
            ranks.update({rank: [now] for rank in some})
            standing = standing.ranks_assigned(some)
        elif kind == "pull":
            if ranks[0] is not None:
                kernel, crossed = list(ranks[0]), list(ranks[0])
                standing = standing.pulled(frozenset(rank for rank in RANKS if ranks[rank] is None))
        else:
            standing = standing.kernel_assigned() if kind == "push" else standing
            edited = crossed not in (None, kernel)
            changed = frozenset(rank for rank in standing.to_ask(edited) if ranks[rank] != arrived[rank])
            decision = standing.decide(edited, changed)
            told = {"kept"} if decision.kept else set()
            told |= {"replaced"} if any(ranks[rank] != kernel for rank in decision.replaced) else set()
            for rank in decision.send:
                ranks[rank], arrived[rank] = list(kernel), list(kernel)
            crossed = list(kernel) if decision.send or edited else crossed
            standing = standing.sent(decision.send)
            for rank in some if kind == "rank edits" else ():
                ranks[rank].append(now)
        assert told == expected.step(kind, some)
        assert (kernel, ranks) == (expected.kernel, expected.ranks)


@pytest.mark.parametrize("seed", range(3))
def test_real_ranks_agree_with_the_reference(notebook, seed):
    rng = random.Random(seed)
    models = {name: Reference() for name in "xy"}
    notebook.run("x, y = [0], [0]\n%ddp start -n 3")
    for _ in range(80):
        name, kind = rng.choice("xy"), rng.choice(STEPS)
        some = frozenset(rng.sample(RANKS, rng.choice([1, 2, 3, 3])))
        model = models[name]
        if kind == "pull" and model.ranks[0] is None:
            continue
        expected = model.step(kind, some)
        only = f"%%ddp\nif nbddp.rank() in {set(some)}:"
        result = notebook.run(
            {
                "assign": f"{name} = [{model.clock}]",
                "edit": f"{name}.append({model.clock})",
                "rank assigns": f"{only} {name} = [{model.clock}]",
                "rank edits": f"{only} {name}.append({model.clock})",
                "read": f"%%ddp\n{name};",
                "push": f"%ddp push {name}",
                "pull": f"%ddp pull {name}",
            }[kind]
        )
        assert {"kept" if "keep theirs" in note else "replaced" for note in result.notes} == expected
        assert notebook.by_rank(f"globals().get('{name}')") == list(model.ranks.values())
        assert notebook.value(name) == model.kernel
