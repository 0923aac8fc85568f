"""The two ways to start a rank: as a fork of the template, or as a fresh interpreter."""

from __future__ import annotations

import collections
import os
import socket
import subprocess
import sys
import threading
from typing import Protocol

from ..._process import crashes, temp_folders
from ..._process.fork_hooks import in_each_fork
from ..._process.interpreter import start_python, start_rank
from ..._process.process_tree import SessionLeader, end_sessions
from ..._protocol.channel import Channel
from ..._protocol.messages import Exited, Fork, Forked, RankSpec, Retire
from ..connection import Link

# Variables that libraries read as they are imported. A template that had other values is of no use.
_READ_AT_IMPORT = (
    *("ATEN_", "CUDA_MODULE", "DNNL_", "GLIBC_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "NPY_", "NUMPY_"),
    *("OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_"),
    "TRITON_",
)
# Known to touch neither CUDA nor threads on import. The template follows the kernel in importing them.
_FORK_SAFE = ("torchvision",)


class Parent(Protocol):
    """Hears of one rank's process, from another thread."""

    def born(self, pid: int) -> None: ...
    def exited(self, exitcode: int | None) -> None: ...
    def stillborn(self, reason: str) -> None: ...


def spawn(spec: RankSpec, parent: Parent) -> None:
    def tend() -> None:
        try:
            process = start_rank(spec, spec.environment, spec.file("stderr"))
        except OSError as error:
            parent.stillborn(str(error))
            return
        parent.born(process.pid)
        parent.exited(process.wait())

    threading.Thread(target=tend, name="nbddp-spawn", daemon=True).start()


def fork(spec: RankSpec, parent: Parent) -> None:
    warm().fork(spec, parent)


class Template:
    """The kernel's handle on a template."""

    def __init__(self, frozen: dict[str, str]) -> None:
        self.frozen = frozen
        self.alive = True
        self._lock = threading.Lock()
        self._expected: collections.deque[Parent] = collections.deque()
        self._children: dict[int, Parent] = {}
        self._ended = threading.Event()
        self._reaper = temp_folders.reaper()
        self._log = temp_folders.current().disk / "template.log"
        ours, theirs = socket.socketpair()
        with theirs, open(self._log, "wb") as log:
            self._process = start_python(
                "nbddp._process.fork_server",
                str(theirs.fileno()),
                "nbddp._rank.startup",
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._leader = SessionLeader.of(self._process.pid)
        self._reaper.watch(self._leader)
        self._link = Link(Channel(ours), self._on_message)

    def fork(self, spec: RankSpec, parent: Parent) -> None:
        with self._lock:
            if self.alive:
                self._expected.append(parent)
                self._link.post(Fork(spec, tuple(name for name in _FORK_SAFE if name in sys.modules)))
                return
        parent.stillborn(self._last_words())

    def retire(self) -> None:
        """End now if no rank needs the template to report its exit, and otherwise when none does."""
        with self._lock:
            idle = not self._children and not self._expected
        if idle:
            end_sessions([self._leader])
            self._ended.wait()
        else:
            self._link.post(Retire())

    def _on_message(self, _: Link, message: object) -> None:
        if isinstance(message, Forked):
            with self._lock:
                parent = self._expected.popleft()
                self._children.update({message.pid: parent} if message.pid else {})
            parent.born(message.pid) if message.pid else parent.stillborn(message.error)
        elif isinstance(message, Exited):
            self._children.pop(message.pid).exited(message.exitcode)
        else:
            with self._lock:
                self.alive = False
            self._process.wait()
            self._reaper.forget(self._leader)
            self._ended.set()
            while self._expected:
                self._expected.popleft().stillborn(self._last_words())

    def _last_words(self) -> str:
        return f"the template {crashes.ending(self._process.returncode)}.\n{crashes.read_end(self._log, 4000)}"


_template: Template | None = None
_template_lock = threading.Lock()


def warm() -> Template:
    """The template, started if there is none that fits. Does not wait for its imports."""
    global _template
    frozen = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
    # torch itself sets this one, to its default, when the kernel first imports torch._dynamo.
    if os.path.basename(frozen.get("TORCHINDUCTOR_CACHE_DIR", "")).startswith("torchinductor_"):
        del frozen["TORCHINDUCTOR_CACHE_DIR"]
    # And scikit-learn these, which only Intel's OpenMP reads.
    frozen = {name: value for name, value in frozen.items() if name not in ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")}
    with _template_lock:
        if _template is None or not _template.alive or _template.frozen != frozen:
            if _template:
                _template.retire()
            _template = Template(frozen)
        return _template


def retire_template() -> None:
    global _template
    with _template_lock:
        if _template:
            _template.retire()
        _template = None


def _after_fork() -> None:
    global _template, _template_lock
    _template, _template_lock = None, threading.Lock()


in_each_fork(_after_fork)
