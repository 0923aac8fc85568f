"""The process that runs the stages, one for each name on its standard input."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from .._controller.launch.placement import Placement, parse_devices
from .._controller.launch.start import choose_where
from .._wording import listing, size
from ..errors import NbddpError, OptionError, RankError
from ..group import Group
from .fixes import GpuSetup
from .watchdog import RESULT_MARK

_STEPS = 5


class Stages:
    """Each stage returns the text of its line, or raises."""

    placement: Placement
    gpus = GpuSetup()

    def __init__(self, nprocs: int | None, devices: str | None, backend: str | None) -> None:
        self._nprocs, self._devices, self._backend = nprocs, devices, backend
        self._group: Group | None = None
        self._lacks_gpus = False

    def versions(self) -> str:
        # The CPU always fits. This also starts the ranks' imports, which then run beside this process's.
        where = choose_where(self._nprocs, "cpu", None)
        import torch

        driver, driver_error = _nvidia_driver()
        declined = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or parse_devices(self._devices) == ()
        self._lacks_gpus = bool(driver or driver_error) and not declined and not torch.cuda.device_count()
        if not self._lacks_gpus:
            where = choose_where(self._nprocs, self._devices, self._backend)
        assert isinstance(where, Placement)
        self.placement = where
        wants_gpus = self._lacks_gpus or bool(where.gpus)
        self.gpus = GpuSetup(torch.version.cuda or "", driver, driver_error, where.backend, wants_gpus)
        found = {
            "nbddp": next((each.version for each in importlib.metadata.distributions(name="nbddp")), "(not installed)"),
            "Python": platform.python_version(),
            "torch": torch.__version__,
            "CUDA": torch.version.cuda,
            "NCCL": torch.distributed.is_nccl_available() and ".".join(map(str, torch.cuda.nccl.version())),
            "driver": driver,
            platform.system(): platform.machine(),
        }
        return ", ".join(f"{name} {version}" for name, version in found.items() if version)

    def devices(self) -> str:
        if self._lacks_gpus:
            raise NbddpError("nvidia-smi is installed, but torch sees no GPU.")
        # Under gloo, since NCCL can hang as it starts, and that is no fault of a device.
        names = Counter(dict(zip(self.placement.gpus, self._evaluate("use_device()", "gloo"), strict=False)).values())
        if self.placement.backend != "gloo":
            self.close()
        models = f" ({listing(f'{count} x {name}' for name, count in names.items())})" if names else ""
        return f"{self.placement}{models}"

    def collective(self) -> str:
        ranks, nbytes = self.placement.size, 2**25 if self.placement.backend == "nccl" else 2**24
        seconds = max(self._evaluate(f"time_all_reduce({nbytes})"))
        # As nccl-tests defines it, so that the figures compare.
        bandwidth = f"{2 * (ranks - 1) / ranks * nbytes / seconds / 1e9:.2f} GB/s of bus bandwidth"
        return f"all_reduce of {size(nbytes)} is exact, " + (f"at {bandwidth}" if ranks > 1 else "on one rank")

    def training(self) -> str:
        self._execute(f"training = Training()\ntraining.train({_STEPS})\ntraining.compare({_STEPS})")
        return f"after {_STEPS} DDP steps the replicas are equal, and match a single process"

    def workers(self) -> str:
        pinned = ", into pinned memory" if all(self._evaluate("use_workers()")) else ""
        nbytes = self._evaluate("load_images()")[0]
        return f"both loaders run a function from a cell{pinned}; a batch of {size(nbytes)} arrives"

    def error(self) -> str:
        last = self.placement.size - 1
        self._execute("training = Training()")
        try:
            self._execute(f"training.train({2 * _STEPS}, fail_at={_STEPS})")
        except RankError as error:
            if error.rank != last or not isinstance(error.__cause__, ZeroDivisionError):
                raise
        else:
            raise NbddpError(f"An error on rank {last} was not reported.")
        self._execute(f"training.compare({_STEPS})\ntraining.train_on({_STEPS})")
        return f"after an error on rank {last}, no step is lost and training goes on"

    def stop(self) -> str:
        from .cell import TRAINING

        self._execute("training = Training()")
        output = _InterruptOn(TRAINING)
        with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(output):
            self._execute("training.train(None)")
        if output.interrupted is None:
            raise NbddpError("The loop ended before it was interrupted.")
        seconds = time.monotonic() - output.interrupted
        self._execute(f"training.train_on({_STEPS})")
        return f"an interrupt stops the loop in {seconds:.1f} s, and training goes on"

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _execute(self, source: str, backend: str | None = None) -> Group:
        """Starts ranks if there are none."""
        if self._group is None:
            self._group = Group(self._nprocs, devices=self._devices, backend=backend or self.placement.backend)
            self._group.execute(Path(__file__).with_name("cell.py").read_text("utf-8"))
        self._group.execute(source)
        return self._group

    def _evaluate(self, expression: str, backend: str | None = None) -> list[Any]:
        return list(self._execute(f"result = {expression}", backend).pull("result", rank=None))


class _InterruptOn(io.StringIO):
    """Output that sends this process SIGINT, as the stop button does a kernel, once it has been given `text`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        self.interrupted: float | None = None

    def write(self, text: str) -> int:
        written = super().write(text)
        if self.interrupted is None and self._text in self.getvalue():
            self.interrupted = time.monotonic()
            signal.raise_signal(signal.SIGINT)
        return written


def main(options: str) -> None:
    # A job in a shell's background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.closing(Stages(*json.loads(options))) as stages:
        for name in sys.stdin:
            try:
                verdict, text = "ok", getattr(stages, name.strip())()
            except Exception as error:
                verdict, text = "bad options" if isinstance(error, OptionError) else "FAILED", _described(error)
            print(RESULT_MARK + json.dumps([verdict, text, dataclasses.astuple(stages.gpus)]), flush=True)
            if verdict != "ok":
                stages.close()  # The next stage gets ranks that this one has not damaged.


def _described(error: BaseException) -> str:
    # A RankError's own text has advice about ranks that the user never sees.
    if isinstance(error, RankError) and error.__cause__:
        return f"rank {error.rank}: {_described(error.__cause__)}"
    text = str(error) if isinstance(error, NbddpError | AssertionError) else f"{type(error).__name__}: {error}"
    # A worker's error quotes a whole traceback, whose frames are indented.
    return "\n".join(line for line in text.splitlines() if not line.startswith("  ")) if "Traceback" in text else text


def _nvidia_driver() -> tuple[str, str]:
    """The driver's version, or else nvidia-smi's error. Neither on a machine without NVIDIA GPUs."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:
        return "", ""
    line = (done.stdout + done.stderr).strip().partition("\n")[0]
    if line == "No devices were found":
        return "", ""
    return ("", line or f"exit code {done.returncode}") if done.returncode else (line, "")
