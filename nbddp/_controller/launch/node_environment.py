"""Which of the kernel's environment variables ranks on other machines follow. Pure.

Those that the notebook has set are its settings. Those that the kernel started with describe its machine.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

# Settings of a run, also when they were made before Jupyter started.
_ALWAYS = re.compile(
    r"NBDDP_\w+|CUBLAS_WORKSPACE_CONFIG|CUDA_LAUNCH_BLOCKING|MPLBACKEND|NCCL_DEBUG|PYTHONHASHSEED|PYTORCH_\w*ALLOC_CONF"
)
# Of this machine or this login, whoever has set them. Importing OpenCV or torch._dynamo sets some.
_NEVER = re.compile(
    r"(CONDA|DYLD|JPY|LD|QT|SLURM|SSH|XDG)_\w+|\w*VISIBLE_DEVICES|DISPLAY|HOME|HOSTNAME|LOGNAME|(OLD)?PWD|PATH|SHELL"
    r"|PYTHON(HOME|PATH)|TE?MP|TMPDIR|GPU_DEVICE_ORDINAL|TORCHINDUCTOR_CACHE_DIR|USER|VIRTUAL_ENV"
)


def forwarded(now: Mapping[str, str], at_start: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str]:
    """`before` was forwarded already, and still is when it is set back to its value `at_start`."""
    return {
        name: value
        for name, value in now.items()
        if (_ALWAYS.fullmatch(name) or name in before or at_start.get(name) != value) and not _NEVER.fullmatch(name)
    }
