import collections
import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import pytest_timeout
import simulated_gpu
from harness import EXHAUSTIVE, PATIENCE, ROOT, SHARED_KERNELS, VISIBLE_GPUS, Notebook, need, strays
from hypothesis import settings
from packaging.version import Version

# Only the tests that ask for a GPU get one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "startup")

# For the loaders that tests run in this process, from Python 3.14 on.
multiprocessing.set_forkserver_preload(["nbddp._multiprocessing.preloaded"])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# By a part of the test's id: the first torch on which it can pass, and why.
NEWER_TORCH = {
    **dict.fromkeys(
        ("[FSDP]", "[fully_shard]", "test_sharded_fault_matrix", "test_sharded_recovery"),
        ("2.7", "fully_shard does not run on the CPU before"),
    ),
    **dict.fromkeys(
        ("[never wrapped, with a metric summed]", "[the wrapper was not kept, and predictions are gathered]"),
        ("2.8", "the sizes of gloo's collectives are not recorded before"),
    ),
}


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if EXHAUSTIVE or not item.get_closest_marker("exhaustive")]
    # Long files first and the unit tests last, so that the workers end together. Those with few tests have long ones.
    sizes = collections.Counter(item.path for item in items)
    short = {
        path for path, size in sizes.items() if 10 < size < 80 and path.suffix == ".py" and path.stem != "test_docs"
    }
    items.sort(key=lambda item: ("unit" in item.path.parts, item.path in short))
    installed = Version(Version(version("torch")).base_version)
    for part, (least, reason) in NEWER_TORCH.items():
        for item in items if installed < Version(least) else ():
            if part in item.nodeid:
                item.add_marker(pytest.mark.skip(f"{reason} torch {least}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """Give the fixtures' teardown a time limit of its own, since pytest-timeout drops that of a test that fails."""
    limit = pytest_timeout.get_env_settings(item.config)
    if limit.timeout:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        item.config.hook.pytest_timeout_set_timer(item=item, settings=limit)


@functools.cache
def _gpus():
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {} if VISIBLE_GPUS == "all" else {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}
    code = "import torch; print(torch.cuda.device_count())"
    count = int(subprocess.check_output([sys.executable, "-c", code], env=env, timeout=PATIENCE))
    return [str(gpu) for gpu in range(count)] if VISIBLE_GPUS == "all" else VISIBLE_GPUS.split(",")[:count]


@pytest.fixture(autouse=True)
def no_process_left_behind():
    yield
    assert not strays()


@pytest.fixture
def new_kernel(tmp_path, gpu_environment):
    """Starts kernels in which nothing has run, and shuts them down afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda **env: stack.enter_context(contextlib.closing(Notebook(tmp_path, gpu_environment | env)))


@pytest.fixture
def gpu_environment(request):
    """The variables with which a process sees as many GPUs as the test's `gpu` mark asks for, if it has one.

    They are real ones where the machine has enough, and else simulated, as they always are with `simulated=True`.
    """
    if not (mark := request.node.get_closest_marker("gpu")):
        return {}
    (count,) = mark.args
    if len(_gpus()) >= count and not mark.kwargs.get("simulated"):
        return {"CUDA_VISIBLE_DEVICES": ",".join(_gpus()[:count])}
    need(not simulated_gpu.lacking(), f"GPUs, or {simulated_gpu.lacking()} in order to simulate them")
    return simulated_gpu.environment() | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


@pytest.fixture(scope="session")
def _shared_kernels():
    yield SHARED_KERNELS
    for kernel in SHARED_KERNELS.values():
        kernel.close()


@pytest.fixture
def notebook(_shared_kernels, gpu_environment, tmp_path, request):
    """A kernel with the extension loaded, `nbddp`, `torch` and `np` imported, and no other variable.

    Tests share it, since a new one takes seconds. One that changes its modules must use `new_kernel`.
    """
    key = frozenset(gpu_environment.items())
    if key not in SHARED_KERNELS:
        SHARED_KERNELS[key] = Notebook(tmp_path, gpu_environment)
        SHARED_KERNELS[key].run("%load_ext nbddp")
    kernel = SHARED_KERNELS[key]
    kernel.folder = tmp_path
    failed_before, is_clean = request.session.testsfailed, False
    try:
        kernel.run(f"__import__('os').chdir({str(tmp_path)!r})\nimport nbddp, torch, numpy as np")
        yield kernel
        if request.session.testsfailed == failed_before:
            # %reset collects twice. Going through all of torch's objects each time took longer than most tests do.
            kernel.run("%ddp stop\n%reset -f\n__import__('gc').freeze()")
            is_clean = True
    finally:
        # After any failure, also one of the lines above, the next test gets a new kernel.
        if not is_clean:
            SHARED_KERNELS.pop(key).close()
