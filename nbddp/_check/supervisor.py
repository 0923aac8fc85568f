"""Have the runner run each stage within its time limit, and print the results. Imports no torch."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import shutil
import subprocess
import textwrap
import threading
import time

from .._controller.launch.placement import parse_devices, place
from .._process import crashes, temp_folders
from .._process.interpreter import start_python
from .._process.process_tree import SessionLeader, detached_descendants, end_gently, end_sessions
from .._wording import listing
from ..errors import OptionError
from .fixes import Setting, fix_for
from .results import BadOptions, Facts, Message, Result, decode

# In order, each with the stage that must have passed.
STAGES = {
    "versions": None,
    "devices": "versions",
    "collective": "devices",
    "training": "collective",
    "workers": "collective",
    "error": "training",
    "stop": "training",
}
# For each of the first two stages, which import torch, perhaps from a slow network disk.
START_SECONDS = 120.0
# For each later one. It also gets as long as those two took, since it may have to start ranks or workers.
STAGE_SECONDS = 30.0
_EXIT_SECONDS = 10.0
_INDENT = " " * 21


def check(nprocs: int | None, devices: str | None, backend: str | None, *, in_notebook: bool) -> bool:
    """Whether every stage passed."""
    # What is wrong on any machine is refused at once.
    place(nprocs, "cpu", None, gpu_count=0, visible=None)
    parse_devices(devices)
    started = time.monotonic()
    passed: list[str] = []
    failed: list[str] = []
    limit = START_SECONDS
    with contextlib.closing(_Runner(json.dumps([nprocs, devices, backend]))) as runner:
        for stage, needed in STAGES.items():
            if runner.is_lost or (needed and needed not in passed):
                print(f"{stage:<12}skipped  since {needed if needed in failed else failed[-1]} failed", flush=True)
                continue
            try:
                print(f"{stage:<12}", end="", flush=True)
                result = runner.run(stage, limit)
            except BaseException:
                print("not finished", flush=True)
                raise
            (passed if result.passed else failed).append(stage)
            if result.passed:
                print(f"ok       {result.text}", flush=True)
            else:
                problem = "\n".join([result.text.strip(), *runner.output])
                fix = fix_for(stage, problem, runner.facts, Setting(in_notebook, os.environ, _free_shared_memory()))
                lines = textwrap.indent(f"{problem}\nFix: {fix}", _INDENT).lstrip()
                print(f"FAILED   {lines}", flush=True)
            if stage == "devices":
                limit = STAGE_SECONDS + time.monotonic() - started
    verdict = f"Failed: {listing(failed)}." if failed else "All checks passed."
    print(f"{verdict} That took {time.monotonic() - started:.0f} s.", flush=True)
    return not failed


class _Runner:
    """The handle on the runner's process."""

    def __init__(self, options: str) -> None:
        self.facts = Facts()
        # The last lines that it or its ranks wrote in this stage.
        self.output: collections.deque[str] = collections.deque(maxlen=10)
        # It hung or crashed, and can run no more stages.
        self.is_lost = False
        self._is_busy = False
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._reaper = temp_folders.reaper()
        self._process = start_python(
            f"{__package__}.runner",
            options,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"NBDDP_PROGRESS": "off", "PYTHONIOENCODING": "utf-8"},
        )
        self._leader = SessionLeader.of(self._process.pid)
        self._reaper.watch(self._leader, gently=True)
        threading.Thread(target=self._read, name="nbddp-check", daemon=True).start()

    def run(self, stage: str, seconds: float) -> Result:
        assert self._process.stdin
        self.output.clear()
        self._is_busy = True
        with contextlib.suppress(OSError):
            os.write(self._process.stdin.fileno(), f"{stage}\n".encode())
        deadline = time.monotonic() + seconds
        try:
            while isinstance(message := self._messages.get(timeout=max(0, deadline - time.monotonic())), Facts):
                self.facts = message
        except queue.Empty:
            self.is_lost = True
            return Result(False, f"It hung: no result within {seconds:.0f} s.")
        if message is None:
            self.is_lost = True
            return Result(False, f"The check's process {crashes.ending(self._wait())}.")
        self._is_busy = False
        if isinstance(message, BadOptions):
            raise OptionError(message.text)
        return message

    def close(self) -> None:
        assert self._process.stdin
        descendants = [SessionLeader.of(process.pid) for process in detached_descendants([self._leader])]
        try:
            self._process.stdin.close()
            if not self._is_busy:
                self._wait()
        finally:
            # The runner alone, so that its janitor is left to end the ranks and remove their files.
            self._process.kill()
            end_gently(descendants, _EXIT_SECONDS)
            end_sessions([self._leader])
            self._wait()
            self._reaper.forget(self._leader)

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if not isinstance(item := decode(line.decode(errors="replace").rstrip()), str):
                    self._messages.put(item)
                elif item:
                    self.output.append(item)
        self._messages.put(None)


def _free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None
