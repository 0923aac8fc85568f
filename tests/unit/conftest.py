"""The tests in this folder start no process, which is what keeps `make quick` quick."""

import multiprocessing.process
import os
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def no_process_left_behind(monkeypatch):
    """Takes the place of the fixture that looks through all the machine's processes after each test."""

    def refuse(*_):
        pytest.fail("A test that starts a process or a kernel belongs in tests/integration.")

    def popen(self, args, *others, **options):
        # Libraries run programs such as ldconfig when they are first imported.
        if sys.executable in (args if isinstance(args, list | tuple) else [args]):
            refuse()
        stock_popen(self, args, *others, **options)

    stock_popen = subprocess.Popen.__init__
    monkeypatch.setattr(subprocess.Popen, "__init__", popen)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
    if hasattr(os, "fork"):
        monkeypatch.setattr(os, "fork", refuse)
