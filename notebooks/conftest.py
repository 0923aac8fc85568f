"""The notebooks as tests: nbval runs each on the CPU and compares every output with the stored one."""

import os

import fashion
import pytest
from harness import need, strays

os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if "fashion" in item.path.name:
        need(fashion.FOLDER.exists(), "Debian's dataset-fashion-mnist")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    if nextitem is None or nextitem.parent is not item.parent:
        assert not strays()
