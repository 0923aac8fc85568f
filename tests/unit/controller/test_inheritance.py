"""Which values a new rank may take from another."""

import pytest

from nbddp._controller.variables.inheritance import DIFFERS, OF_OTHER_RANKS, DigestHistory, Estate
from nbddp._controller.variables.name_rules import NameState
from nbddp._protocol.messages import Holding, Role


def objection(holding, *reports):
    """Rank 0 holds `x` and rank 1 is lost. Each report has both ranks' digests after one more step."""
    histories = {0: DigestHistory(), 1: DigestHistory()}
    for steps, digests in enumerate(reports):
        for rank, digest in enumerate(digests):
            histories[rank].hear({"x": digest}, steps)
    both = frozenset(histories)
    return Estate({0: {"x": holding}}, histories, {"x": NameState(both, own=both)}).objection("x", 1, 0, 2)


@pytest.mark.parametrize(
    ("holding", "reports", "expected"),
    [
        (Holding(Role.VALUE, "a"), [("a", "a")], None),
        (Holding(Role.VALUE, "b"), [("a", "a")], DIFFERS),
        (Holding(Role.VALUE, ""), [("", "")], DIFFERS),
        (Holding(Role.VALUE, "a"), [], DIFFERS),
        (Holding(Role.VALUE, "#9"), [("#0", "#0"), ("#1", "#1")], None),
        (Holding(Role.VALUE, "#9"), [("#0", "#0"), ("#0", "#0")], DIFFERS),
        (Holding(Role.VALUE, "#9"), [("#0", "#0"), ("#1", "#2"), ("#3", "#3")], DIFFERS),
        (Holding(Role.VALUE, "c"), [("a", "a"), ("b", "b")], DIFFERS),
        (Holding(Role.VALUE, "c", was_saved_alike=True), [("a", "a")], None),
        (Holding(Role.VALUE, "c", was_saved_alike=True), [("a", "b")], DIFFERS),
        (Holding(Role.VALUE, "c", was_saved_alike=True), [], DIFFERS),
        (Holding(Role.VALUE, "", was_saved_alike=True), [], None),
        (Holding(Role.VALUE, "a", is_restored=True), [("a", "b")], None),
        (Holding(Role.DEFINITION, "a"), [], None),
        (Holding(Role.DEFINITION, "a"), [("a", "b")], DIFFERS),
        (Holding(Role.REPLICA), [], None),
        (Holding(Role.REPLICA, among=frozenset([0])), [], OF_OTHER_RANKS),
    ],
)
def test_a_value_is_copied_only_on_evidence(holding, reports, expected):
    assert objection(holding, *reports) == expected
