"""Which fix to name for a failure. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._wording import size

# The oldest driver for each major version of CUDA, from NVIDIA's release notes.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_REPORT = "Please report this output to nbddp."


@dataclass(frozen=True)
class GpuSetup:
    # The CUDA version that torch was built for, if any.
    cuda: str = ""
    # NVIDIA's driver version, or why nvidia-smi cannot give it.
    driver: str = ""
    driver_error: str = ""
    backend: str = ""
    wants_gpus: bool = False


@dataclass(frozen=True)
class Setting:
    """Where the check was started."""

    in_notebook: bool
    environment: Mapping[str, str]
    # In bytes. None where there is no /dev/shm.
    free_shared_memory: int | None

    def assign(self, name: str, value: object = 1) -> str:
        return f"`{'%env' if self.in_notebook else 'export'} {name}={value}`"


def fix_for(stage: str, problem: str, gpus: GpuSetup, setting: Setting) -> str:
    if stage == "versions":
        return 'See that `python -c "import torch"` works, and `nvidia-smi` if there is one. Reinstall what does not.'
    if gpus.wants_gpus and ("out of memory" in problem or "busy or unavailable" in problem):
        ours = ", and `%ddp stop` ends this notebook's ranks" if setting.in_notebook else ""
        return f"Free the GPUs, or choose others with `--devices`. `nvidia-smi` shows what uses them{ours}."
    if stage == "devices":
        return _for_devices(problem, gpus, setting)
    is_nccl = gpus.backend == "nccl" and stage in ("collective", "training")
    free = setting.free_shared_memory
    if free is not None and free < 2**28 and (stage == "workers" or (is_nccl and "/dev/shm" in problem)):
        other = f"run {setting.assign('NCCL_SHM_DISABLE')}" if is_nccl else "use nbddp.DataLoader, which can do without"
        return f"/dev/shm has {size(free)} free. Enlarge it, as with `docker run --shm-size=8g`, or {other}."
    if is_nccl:
        return _for_nccl(setting)
    if stage == "workers":
        return f"Load with `num_workers=0`. {_REPORT}"
    if stage in ("error", "stop"):
        return f"Save checkpoints, and use `%ddp restart` after an error or a stop. {_REPORT}"
    return f"Try fewer ranks with `-n`, in case memory or cores are short. {_REPORT}"


def _for_devices(problem: str, gpus: GpuSetup, setting: Setting) -> str:
    if gpus.wants_gpus:
        without = "Without GPUs, use `--devices cpu`."
        then = ", and restart the kernel" if setting.in_notebook else ""
        if gpus.driver_error:
            action = "Reboot, to load the updated driver" if "mismatch" in gpus.driver_error else "Install the driver"
            return f'nvidia-smi says "{gpus.driver_error}". {action}; a container also needs `--gpus all`. {without}'
        driver = int(major) if (major := gpus.driver.partition(".")[0]).isdigit() else None
        supported = max((cuda for cuda, oldest in _OLDEST_DRIVER.items() if driver and driver >= oldest), default=None)
        install = f"Install a build of torch for CUDA{f' {supported}' if supported else ''}{then}"
        if not gpus.cuda:
            return f"This torch was built for the CPU only. {install}."
        oldest = _OLDEST_DRIVER.get(int(gpus.cuda.partition(".")[0]))
        if driver and oldest and driver < oldest:
            other = f" {install}, if the driver has to stay." if supported else ""
            return f"Update the driver from {gpus.driver} to {oldest} or later, as CUDA {gpus.cuda} needs.{other}"
        if "no kernel image" in problem:
            return f"This torch has no code for this GPU. Install a build that supports its compute capability{then}."
        if "sees no GPU" in problem and (visible := setting.environment.get("CUDA_VISIBLE_DEVICES")):
            return f"CUDA_VISIBLE_DEVICES={visible} names no GPU. Run {setting.assign('CUDA_VISIBLE_DEVICES', 0)}."
    if setting.environment.get("NBDDP_START") != "spawn":
        return f"Run {setting.assign('NBDDP_START', 'spawn')}, in case a library does not survive a fork."
    return f"Try other devices or fewer ranks, with `--devices` or `-n`. {_REPORT}"


def _for_nccl(setting: Setting) -> str:
    then = "check again" + (". Running ranks need `%ddp restart`" if setting.in_notebook else "")
    if setting.environment.get("NCCL_P2P_DISABLE") != "1":
        return f"Peer-to-peer between the GPUs may be broken. Run {setting.assign('NCCL_P2P_DISABLE')} and {then}."
    return f"Use `--backend gloo`, which is slower. For NCCL's log, run {setting.assign('NCCL_DEBUG', 'INFO')} first."
