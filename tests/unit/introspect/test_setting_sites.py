"""Which statements may be settings on modules."""

import pytest

from nbddp._introspect import objects, setting_sites


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("a.b.C = 1; x = 2; a.f().D = 3; a.E[i] = 4", ["a.b.C"]),
        ("a.X, (a.Y['k'], z) = values", ["a.X", "a.Y['k']"]),
        ("try:\n    a.X += 1\nexcept E:\n    setattr(a, 'Y', 2)\nfinally:\n    a.Z: int = 3", ["a.X", "a.Y", "a.Z"]),
        ("get_ipython().run_cell_magic('time', '', 'a.X = 1')", ["a.X"]),
        ("get_ipython().run_cell_magic('ddp', '', 'a.X = 1')", []),
        ("a.X = = 1", []),
    ],
)
def test_assignments_are_found(code, expected):
    sites = setting_sites.find(setting_sites.parse(code)).assignments
    assert [site.root + objects.in_words(site.path) for site in sites] == expected


def test_a_modules_state_is_not_among_its_defaults():
    code = """
SCALE: int = 1
LEVEL = 0
ready = False
FAST = False
PID = os.getpid()
if has_gpu():
    FAST = True
def set_level(level):
    global LEVEL
    LEVEL = level
class Connection:
    def open(self):
        global ready
        ready, SCALE = True, 2
"""
    assert setting_sites.defaults(setting_sites.parse(code)) == {"SCALE": 1, "LEVEL": 0}
