"""The rules for names against a simple reference, without ranks."""

from hypothesis import given, settings
from hypothesis import strategies as st
from name_reference import RANKS, STEPS, Reference

from nbddp._controller.variables.name_rules import NameState

steps = st.lists(st.tuples(st.sampled_from(STEPS), st.frozensets(st.sampled_from(RANKS), min_size=1)), max_size=25)


@settings(max_examples=500)
@given(steps)
def test_the_model_agrees_with_the_reference(sequence):
    expected = Reference()
    state = NameState(frozenset(RANKS)).kernel_assigned()
    kernel, crossed, ranks, arrived = [0], None, dict.fromkeys(RANKS), {}
    for now, (kind, some) in enumerate(sequence, 2):
        told = set()
        if kind == "assign":
            kernel, crossed, state = [now], None, state.kernel_assigned()
        elif kind == "edit":
            kernel.append(now)
        elif kind == "rank assigns":
            ranks.update({rank: [now] for rank in some})
            state = state.ranks_assigned(some)
        elif kind == "pull":
            if ranks[0] is not None:
                kernel, crossed = list(ranks[0]), list(ranks[0])
                state = state.pulled(frozenset(rank for rank in RANKS if ranks[rank] is None))
        else:
            state = state.kernel_assigned() if kind == "push" else state
            edited = crossed not in (None, kernel)
            changed = frozenset(rank for rank in state.to_ask(edited) if ranks[rank] != arrived[rank])
            decision = state.decide(edited, changed)
            told = {"kept"} if decision.kept else set()
            told |= {"replaced"} if any(ranks[rank] != kernel for rank in decision.replaced) else set()
            for rank in decision.send:
                ranks[rank], arrived[rank] = list(kernel), list(kernel)
            crossed = list(kernel) if decision.send or edited else crossed
            state = state.sent(decision.send)
            for rank in some if kind == "rank edits" else ():
                ranks[rank].append(now)
        assert told == expected.step(kind, some)
        assert (kernel, ranks) == (expected.kernel, expected.ranks)
