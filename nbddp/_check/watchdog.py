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
from typing import Any

from .._controller.launch.placement import check_rank_count, parse_devices
from .._process import crashes, temp_folders
from .._process.interpreter import start_python
from .._process.process_tree import SessionLeader, detached_descendants, end_gently, end_sessions
from .._wording import listing
from ..errors import OptionError
from .fixes import GpuSetup, Setting, fix_for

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
# In the runner's output, a stage's result follows this as JSON: "ok", "FAILED" or "bad options", a text, a GpuSetup.
RESULT_MARK = "nbddp-check-result:"


def check(nprocs: int | None, devices: str | None, backend: str | None, *, in_notebook: bool) -> bool:
    """Whether every stage passed."""
    # What is wrong on any machine is refused at once.
    check_rank_count(nprocs)
    parse_devices(devices)
    started = time.monotonic()
    verdicts: dict[str | None, str] = {None: "ok"}
    failed: list[str] = []
    limit = START_SECONDS
    with contextlib.closing(_Runner(json.dumps([nprocs, devices, backend]))) as runner:
        for stage, needed in STAGES.items():
            if not runner.is_ready or verdicts.get(needed) != "ok":
                print(f"{stage:<12}skipped  since {needed if needed in failed else failed[-1]} failed", flush=True)
                continue
            try:
                print(f"{stage:<12}", end="", flush=True)
                verdicts[stage], text = runner.run(stage, limit)
            except BaseException:
                print("not finished", flush=True)
                raise
            if verdicts[stage] != "ok":
                failed.append(stage)
                problem = "\n".join([text.strip(), *runner.output])
                free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None
                fix = fix_for(stage, problem, runner.gpus, Setting(in_notebook, os.environ, free))
                text = textwrap.indent(f"{problem}\nFix: {fix}", _INDENT).lstrip()
            print(f"{verdicts[stage]:<9}{text}", flush=True)
            if stage == "devices":
                limit = STAGE_SECONDS + time.monotonic() - started
    verdict = f"Failed: {listing(failed)}." if failed else "All checks passed."
    print(f"{verdict} That took {time.monotonic() - started:.0f} s.", flush=True)
    return not failed


class _Runner:
    """The handle on the runner's process."""

    def __init__(self, options: str) -> None:
        self.gpus = GpuSetup()
        # The last lines that it or its ranks wrote in this stage.
        self.output: collections.deque[str] = collections.deque(maxlen=10)
        # False during a stage, and for good once it has hung or crashed in one.
        self.is_ready = True
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reaper = temp_folders.reaper()
        self._process: Any = start_python(
            f"{__package__}.runner",
            options,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"NBDDP_PROGRESS": "off", "PYTHONIOENCODING": "utf-8"},
        )
        self._leader = self._reaper.watch(self._process.pid, gently=True)
        threading.Thread(target=self._read, name="nbddp-check", daemon=True).start()

    def run(self, stage: str, seconds: float) -> tuple[str, str]:
        """The verdict, and the text that goes with it."""
        self.output.clear()
        self.is_ready = False
        with contextlib.suppress(OSError):  # It has ended, which the reading thread reports.
            os.write(self._process.stdin.fileno(), f"{stage}\n".encode())
        try:
            result = self._results.get(timeout=seconds)
        except queue.Empty:
            return "FAILED", f"It hung: no result within {seconds:.0f} s."
        if result is None:
            return "FAILED", f"The check's process {crashes.ending(self._wait())}."
        verdict, text, gpus = result
        self.is_ready, self.gpus = True, GpuSetup(*gpus)
        if verdict == "bad options":
            raise OptionError(text)
        return verdict, text

    def close(self) -> None:
        descendants = [SessionLeader.of(process.pid) for process in detached_descendants([self._leader])]
        try:
            self._process.stdin.close()
            if self.is_ready:
                self._wait()
        finally:
            # The runner alone, so that its reaper is left to end the ranks and remove their files.
            self._process.kill()
            end_gently(descendants, _EXIT_SECONDS)
            end_sessions([self._leader])
            self._wait()
            self._reaper.forget(self._leader)

    def _wait(self) -> Any:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_SECONDS)

    def _read(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                text, mark, result = line.decode(errors="replace").rstrip().partition(RESULT_MARK)
                if mark:
                    # Another thread's output can follow on the same line.
                    self._results.put(json.JSONDecoder().raw_decode(result)[0])
                elif text:
                    self.output.append(text)
        self._results.put(None)
