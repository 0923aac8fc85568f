"""Which parts of an object count as changed, and which changes conflict."""

from nbddp._serialization.merging import paths
from nbddp._serialization.merging.paths import ARGUMENTS, CONTENTS, DATA, DEVICE, WRITES, KeyOrder

GROUPS, FIRST, LR = ("var", "param_groups"), ("member", 0), ("item", "lr")


def test_a_container_that_is_replaced_covers_its_items():
    base = {(GROUPS,): None}
    now = {(GROUPS,): 1, (GROUPS, CONTENTS): (2,), (GROUPS, FIRST, LR): b"0.1"}
    assert paths.changed(base, now) == paths.changed(now, base) == [(GROUPS,)]


def test_the_order_of_keys_changes_only_when_one_moves():
    def order_changes(old, new):
        return paths.changed({(CONTENTS,): KeyOrder(tuple(old))}, {(CONTENTS,): KeyOrder(tuple(new))}) != []

    assert [order_changes("ab", new) for new in ("abc", "b", "ba", "cab")] == [False, False, True, True]


def test_a_write_counts_as_new_data_unless_the_tensor_has_moved():
    base = {(DATA,): "same", (DEVICE,): b"cpu", (WRITES,): 0}
    assert paths.changed(base, base | {(WRITES,): 1}) == [(DATA,)]
    assert paths.changed(base, base | {(WRITES,): 1, (DEVICE,): b"cuda"}) == [(DEVICE,)]


def test_a_change_conflicts_with_those_around_it_and_inside_it_only():
    theirs = [(GROUPS,), (GROUPS, CONTENTS), (ARGUMENTS,), (GROUPS, FIRST, ("item", "eps")), (("var", "state"),)]
    assert [paths.overlaps((GROUPS, FIRST, LR), [each]) for each in theirs] == [True, True, True, False, False]
    assert not paths.overlaps((CONTENTS,), [(("var", "name"),)])
