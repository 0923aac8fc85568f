import contextlib
import functools
import os
import subprocess
import sys
import uuid

import psutil
import pytest
from harness import MARK, ROOT, Notebook, eventually, our_processes
from hypothesis import settings

# pytest-xdist's workers inherit the environment of a process that has already been here.
VISIBLE_GPUS = os.environ.setdefault("NBDDP_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ[MARK] = uuid.uuid4().hex
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTHONPATH"] = str(ROOT)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_HELPERS = ("nbddp._host.janitor", "nbddp._rank.template", "resource_tracker", "multiprocessing.forkserver")
_shared = []


@functools.cache
def _gpus():
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {} if VISIBLE_GPUS == "all" else {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}
    code = "import torch; print(torch.cuda.device_count())"
    count = int(subprocess.check_output([sys.executable, "-c", code], env=env))
    return [str(gpu) for gpu in range(count)] if VISIBLE_GPUS == "all" else VISIBLE_GPUS.split(",")[:count]


def _leftovers():
    """All but the shared kernel, and the helpers that last as long as it or this process does."""
    lasting = {os.getpid(), *(kernel.pid for kernel in _shared)}
    found = []
    for process in our_processes():
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if process.pid not in lasting and not (process.ppid() in lasting and any(h in command for h in _HELPERS)):
                found.append((process.pid, command[-200:]))
    return found


@pytest.fixture(autouse=True)
def no_process_left_behind():
    yield
    eventually(lambda: not _leftovers())
    left = _leftovers()
    for pid, _ in left:
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).kill()
    assert not left


@pytest.fixture
def new_kernel(tmp_path):
    """Starts kernels in which nothing has run, and shuts them down afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda **env: stack.enter_context(contextlib.closing(Notebook(tmp_path, env)))


@pytest.fixture(scope="session")
def _shared_kernels():
    yield _shared
    for kernel in _shared:
        kernel.close()


@pytest.fixture
def notebook(_shared_kernels, tmp_path, request):
    """A kernel with the extension loaded, `nbddp`, `torch` and `np` imported, and no other variable.

    Tests share it, since a new one takes seconds. One that changes its modules must use `new_kernel`.
    """
    if not _shared:
        _shared.append(Notebook(tmp_path))
        _shared[0].run("%load_ext nbddp")
    kernel = _shared[0]
    kernel.folder = tmp_path
    kernel.run(f"__import__('os').chdir({str(tmp_path)!r})\nimport nbddp, torch, numpy as np")
    failed_before = request.session.testsfailed
    yield kernel
    if request.session.testsfailed > failed_before:
        _shared.pop().close()
    else:
        kernel.run("%ddp stop\n%reset -f")


@pytest.fixture
def gpu_notebook(request, new_kernel):
    """A new kernel that sees as many GPUs as the test's `gpu` mark asks for."""
    (count,) = request.node.get_closest_marker("gpu").args
    if len(_gpus()) < count:
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")
    kernel = new_kernel(CUDA_VISIBLE_DEVICES=",".join(_gpus()[:count]))
    kernel.run("%load_ext nbddp\nimport nbddp, torch, numpy as np")
    return kernel
