"""The tests' own tools must not hang."""

import signal
import subprocess
import sys

import psutil
from harness import eventually, has_ended, started

DEAF = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""


def test_a_process_that_ignores_sigterm_is_killed_with_its_children():
    with started([sys.executable, "-c", DEAF], grace=0.1, stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
    assert process.returncode == -signal.SIGKILL and eventually(lambda: has_ended(child))
