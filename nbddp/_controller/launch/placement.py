"""Which device and backend each rank gets, and the environment that says so. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..._protocol.channel import LOOPBACK
from ..._wording import counted, on_hosts
from ...distributed import DEVICE_VARIABLE
from ...errors import OptionError

# On each machine.
MOST_RANKS = 256
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_KERNEL = "this kernel"
_FOR_NCCL = {
    # The flight recorder must hold a GPU's whole queue, and tell a collective that has started from one that is queued.
    "TORCH_FR_BUFFER_SIZE": "1024",
    "TORCH_NCCL_ENABLE_TIMING": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # Or the watchdog kills the process when it meets a fatal CUDA error.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
# Sent to other machines as settings of a run, also when they were made before Jupyter started.
_ALWAYS = re.compile(
    r"NBDDP_\w+|CUBLAS_WORKSPACE_CONFIG|CUDA_LAUNCH_BLOCKING|MPLBACKEND|NCCL_DEBUG|PYTORCH_\w*ALLOC_CONF"
)
# Never sent, whoever has set them: they describe this machine or login. Importing OpenCV or torch._dynamo sets some.
_NEVER = re.compile(
    r"(CONDA|DYLD|JPY|LD|QT|SLURM|SSH|XDG)_\w+|\w*VISIBLE_DEVICES|DISPLAY|HOME|HOSTNAME|LOGNAME|(OLD)?PWD|PATH|SHELL"
    r"|PYTHON(HOME|PATH)|TE?MP|TMPDIR|GPU_DEVICE_ORDINAL|TORCHINDUCTOR_CACHE_DIR|USER|VIRTUAL_ENV"
)

Devices = str | int | Iterable[object] | None


@dataclass(frozen=True)
class Placement:
    size: int
    backend: str
    # For each rank, its GPU as its machine numbers them. Empty on the CPU.
    gpus: tuple[int, ...]
    # The ranks' CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES.
    visible: str
    # The other machines that the ranks are on, as many on each.
    hosts: tuple[str, ...] = ()

    @property
    def on_each_host(self) -> Placement:
        size = self.size // (len(self.hosts) or 1)
        return Placement(size, self.backend, self.gpus[:size], self.visible)

    def device(self, rank: int) -> str:
        """As the rank itself names it."""
        return f"cuda:{list(dict.fromkeys(self.gpus)).index(self.gpus[rank])}" if self.gpus else "cpu"

    def __str__(self) -> str:
        each = self.on_each_host
        where = f"GPU {','.join(map(str, each.gpus))}" if self.gpus else "the CPU"
        hosts = on_hosts(self.hosts) + (f", {each.size} each," if len(self.hosts) > 1 else ",") if self.hosts else ""
        return f"{counted(self.size, 'rank')}{hosts} on {where} with {self.backend}"


def place(
    nprocs: int | None,
    devices: Devices,
    backend: str | None,
    *,
    gpu_count: int,
    visible: str | None,
    has_nccl: bool = True,
    who: str = _KERNEL,
    variable: str = "CUDA_VISIBLE_DEVICES",
) -> Placement:
    """Choose for one machine, given how many GPUs `who` sees there, and what its `variable` makes `visible`."""
    check_rank_count(nprocs)
    if backend not in (None, "nccl", "gloo"):
        raise OptionError(f"The backend must be nccl or gloo, but is {backend!r}.")
    names = [name.strip() for name in visible.split(",")] if visible is not None else None
    gpu_count = gpu_count if names is None else min(gpu_count, len([name for name in names if name]))
    have = f"{who} sees {counted(gpu_count, 'GPU')}"
    have += "" if visible is None else f" ({variable}={visible})"

    gpus = parse_devices(devices)
    if gpus is None:
        if gpu_count and nprocs and nprocs > gpu_count:
            raise OptionError(
                f"{nprocs} ranks need {nprocs} GPUs, but {have}. To share a GPU, repeat it, "
                "as in `--devices 0,0`; or use `--devices cpu`."
            )
        gpus = tuple(range(nprocs or gpu_count)) if gpu_count else ()
    elif gpus and max(gpus) >= gpu_count:
        raise OptionError(f"There is no GPU {max(gpus)}: {have}.")
    elif gpus and nprocs not in (None, len(gpus)):
        raise OptionError(f"{counted(nprocs or 0, 'rank')} need as many devices, but {len(gpus)} were given.")
    check_rank_count(len(gpus) or None)

    distinct = list(dict.fromkeys(gpus))
    nccl_fits = bool(gpus) and len(distinct) == len(gpus)
    if backend == "nccl" and not (nccl_fits and has_nccl):
        reason = "this torch was built without it" if nccl_fits else "it needs a separate GPU for each rank"
        where = "here" if who == _KERNEL else f"on {who}"
        raise OptionError(f"NCCL cannot be used {where}: {reason}. Use gloo.")
    return Placement(
        size=len(gpus) or nprocs or 2,
        backend=backend or ("nccl" if nccl_fits and has_nccl else "gloo"),
        gpus=gpus,
        visible=",".join(names[gpu] if names else str(gpu) for gpu in distinct),
    )


def check_rank_count(nprocs: int | None) -> None:
    if nprocs is not None and (type(nprocs) is not int or not 1 <= nprocs <= MOST_RANKS):
        raise OptionError(f"The number of ranks must be from 1 to {MOST_RANKS}, but is {nprocs!r}.")


def parse_devices(devices: Devices) -> tuple[int, ...] | None:
    """GPU numbers, none at all for the CPU, or None if the choice is left to us."""
    if devices is None:
        return None
    items = devices if isinstance(devices, Iterable) and not isinstance(devices, str) else str(devices).split(",")
    words = [str(item).strip() for item in items]
    if words == ["cpu"]:
        return ()
    found = [re.fullmatch(r"(?:cuda:)?([0-9]+)", word) for word in words]
    if not found or not all(found):
        raise OptionError(f"Devices must be `cpu` or GPU numbers such as `0,1`, but are {devices!r}.")
    return tuple(int(match[1]) for match in found if match)


def own_environment(placement: Placement, rank: int, run_id: str, interface: str | None = None) -> dict[str, str]:
    """The variables in which a rank never follows the kernel: torchrun's, and those that we rely on.

    With an `interface`, the backends use no other.
    """
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(placement.size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        # Set once the store has a port.
        "MASTER_PORT": "0",
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        **rank_environment(placement, rank),
        **(dict.fromkeys(INTERFACE_VARIABLES, interface) if interface else {}),
    }


def rank_environment(placement: Placement, local_rank: int) -> dict[str, str]:
    """The variables that we rely on, given the placement of one machine's ranks."""
    return {
        "CUDA_VISIBLE_DEVICES": placement.visible,
        # ROCm prefers this one.
        "HIP_VISIBLE_DEVICES": placement.visible,
        DEVICE_VARIABLE: placement.device(local_rank),
        # Otherwise NCCL's watchdog kills a rank, and its model, over an error or a long wait.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        **(_FOR_NCCL if placement.backend == "nccl" else {}),
    }


def default_environment(placement: Placement, cpus: int, kernel: Mapping[str, str]) -> dict[str, str]:
    """The variables that a rank gets unless the user has set them."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cpus // placement.size)),
        "PYTHONUNBUFFERED": "1",
        # The flight recorder names pending collectives. Reading it takes longer the more it holds.
        "TORCH_FR_BUFFER_SIZE": "128",
    }
    if not placement.gpus:
        # Without it, accelerate trains each rank by itself.
        defaults["ACCELERATE_USE_CPU"] = "true"
    return {name: value for name, value in defaults.items() if name not in kernel}


def forwarded(now: Mapping[str, str], at_start: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str]:
    """The kernel's variables that ranks on other machines follow: those that the notebook has set.

    Those that it started with describe its machine. `before` was forwarded already, and still is when it is set back.
    """
    chosen = (name for name in now if now[name] != at_start.get(name) or name in before or _ALWAYS.fullmatch(name))
    return {name: now[name] for name in chosen if not _NEVER.fullmatch(name)}
