"""A rank's listening thread looks at the main one's frames at any moment, and must outlive whatever it sees."""

import pytest

import nbddp

WITHOUT_LINES = """
import time
def idle():
    while True:
        time.sleep(0.01)
exec(idle.__code__.replace(co_linetable=b""), {"time": time, "__name__": None})
"""


def test_code_without_a_line_or_a_module_can_be_located_and_stopped():
    with nbddp.Group(1) as group:
        with pytest.raises(nbddp.RankTimeout, match=r"(?s)running at <source>, line 5: exec.*keep their variables"):
            group.execute(WITHOUT_LINES, timeout=1)
        assert group.run(nbddp.rank) == [0]
