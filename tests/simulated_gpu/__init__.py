"""Four simulated GPUs, on which torch's CUDA wheel runs on a machine that has none.

Three things are replaced: the CUDA runtime (runtime.cpp), NCCL (nccl.cpp) and aten's CUDA kernels (kernels.cpp).
All above them is torch's own: the caching allocator, streams and events, autograd's device threads, autocast,
ProcessGroupNCCL with its watchdog and flight recorder, and DistributedDataParallel.
docs/contributing.md says what the simulation cannot show.
"""

import atexit
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[1] / "build" / "simulated_gpu"
_PACKAGES = next((Path(each) for each in sys.path if Path(each, "torch").is_dir()), Path(sysconfig.get_path("purelib")))
_TORCH = _PACKAGES / "torch"
# triton has the headers of nvcc's that CUDA's own include.
_INCLUDES = [_PACKAGES / each / "include" for each in ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia", "torch")]
# nccl.h includes CUDA's headers of number types, which need nvcc. These are their include guards.
_SKIPPED_HEADERS = [f"-D__CUDA_{kind}_H__" for kind in ("FP16", "BF16", "FP8", "FP4")]


def lacking():
    """What this machine would need in order to run the simulation, or None."""
    if sys.platform != "linux" or not all(map(shutil.which, ("g++", "nm"))):
        return "Linux with g++"
    return None if all(folder.is_dir() for folder in _INCLUDES) else "torch's wheel for CUDA 13"


@functools.cache
def environment():
    """The variables with which a process, and all that it starts, sees the simulated GPUs. Builds them if need be."""
    built = _built()
    mail = tempfile.mkdtemp(prefix="simulated-gpu-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    atexit.register(shutil.rmtree, mail, ignore_errors=True)
    return {
        "LD_PRELOAD": str(built / "libcuda.so.1"),
        "SIMULATED_GPU_MAIL": mail,
        **{
            name: os.pathsep.join(filter(None, [os.environ.get(name), str(built)]))
            for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
        },
    }


def _built():
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.*")))
    folder = _BUILDS / hashlib.sha256(sources + f"{version('torch')} {_TORCH}".encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock", timeout=1800):
        if not (folder / "finished").exists():
            _build(folder)
            (folder / "finished").touch()
    return folder


def _build(folder):
    def link(name, *arguments):
        flags = ["-std=c++20", "-shared", "-fPIC", *_SKIPPED_HEADERS, *(f"-isystem{each}" for each in _INCLUDES)]
        subprocess.run(
            ["g++", *flags, "-o", name, f"-Wl,-soname,{name}", *arguments], cwd=folder, check=True, timeout=600
        )

    (folder / "unsupported.cpp").write_text(_unsupported())
    link("libcuda.so.1", "-O2", _HERE / "runtime.cpp", _HERE / "nccl.cpp", "unsupported.cpp")
    (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    link(
        "libaten_kernels.so", "-O1", _HERE / "kernels.cpp", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10_cuda", "-lc10"
    )
    shutil.copy(_HERE / "simulated_gpu_backend.py", folder)
    (metadata := folder / "simulated_gpu_backend-0.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated_gpu_backend\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nsimulated_gpu = simulated_gpu_backend:load\n")


def _unsupported():
    """A failing stand-in for each function that torch may call. Those that the sources define take their place."""
    libraries = [_TORCH / f"lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")]
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True, timeout=600)
    names = re.findall(r" U ((?:cuda|nccl)[A-Z]\w+|__cudaLaunchKernel|__cudaGetKernel)\b", imports)
    # NVML's are looked up by name.
    names += re.findall(r"(?<=\0)nvml[A-Z]\w+(?=\0)", libraries[0].read_text("latin-1"), re.ASCII)
    lines = [f'__attribute__((weak)) int {name}() {{ return simulated_unsupported("{name}"); }}' for name in set(names)]
    return "\n".join(['extern "C" {', "int simulated_unsupported(const char*);", *sorted(lines), "}", ""])
