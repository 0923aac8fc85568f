"""The rules for names against a simple reference, without ranks."""

from hypothesis import given, settings
from hypothesis import strategies as st
from name_reference import RANKS, STEPS, Reference

from nbddp._controller.variables.name_rules import NameState

# The kernel's edits in place are for the merge.
KINDS = [kind for kind in STEPS if kind != "edit"]
steps = st.lists(st.tuples(st.sampled_from(KINDS), st.frozensets(st.sampled_from(RANKS), min_size=1)), max_size=25)


@settings(max_examples=500)
@given(steps)
def test_the_model_agrees_with_the_reference(sequence):
    expected = Reference()
    state = NameState(frozenset(RANKS)).kernel_assigned()
    kernel, ranks, arrived = [0], dict.fromkeys(RANKS), {}
    for now, (kind, some) in enumerate(sequence, 2):
        told = set()
        if kind == "assign":
            kernel, state = [now], state.kernel_assigned()
        elif kind == "rank assigns":
            ranks.update({rank: [now] for rank in some})
            state = state.ranks_assigned(some)
        elif kind == "pull":
            if ranks[0] is not None:
                kernel, changed = list(ranks[0]), frozenset(n for n in state.copies if ranks[n] != arrived[n])
                state = state.pulled(frozenset(rank for rank in RANKS if ranks[rank] is None), changed)
        else:
            state = state.kernel_assigned() if kind == "push" else state
            decision = state.decide(frozenset(rank for rank in state.to_ask() if ranks[rank] != arrived[rank]))
            told = {"replaced"} if any(ranks[rank] != kernel for rank in decision.replaced) else set()
            for rank in decision.send:
                ranks[rank], arrived[rank] = list(kernel), list(kernel)
            state = state.sent(decision.send)
            for rank in some if kind == "rank edits" else ():
                ranks[rank].append(now)
        assert told == expected.step(kind, some)
        assert (kernel, ranks) == (expected.kernel, expected.ranks)
