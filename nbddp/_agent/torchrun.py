"""torchrun's process. It starts early, so that one import of torch serves to count the GPUs and to run torchrun."""

from __future__ import annotations

import os
import socket
import warnings
from pathlib import Path

import torch
import torch.distributed.run

from .._compat import torch_store
from .._process.interpreter import python_command
from .._protocol import node_messages as n
from .._protocol.channel import Channel, open_port
from ..distributed import visible_gpus


def main(descriptor: str, ticket: str) -> None:
    agent = Channel(socket.socket(fileno=int(descriptor)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gpus = torch.cuda.device_count()
    visible = visible_gpus(os.environ, bool(torch.version.hip))
    agent.send(n.Hardware(str(torch.__version__), gpus, torch.distributed.is_nccl_available(), *visible))
    listener = None
    while isinstance(message := agent.receive(), n.NodeQuery):  # Which is always OPEN_STORE.
        try:
            listener = open_port((message.args[0], 0))
            agent.send(n.NodeAnswer(message.serial, listener.getsockname()[1]))
        except OSError as error:
            agent.send(n.NodeAnswer(message.serial, error=error.strerror))
    assert isinstance(message, n.Start)
    os.environ.update(message.defaults | dict(os.environ) | message.environment)
    # torchrun's own server would listen on every interface, at a port that may have been taken by then.
    store = listener and torch_store.serve(listener)
    torch.distributed.run.main([*_arguments(message, ticket), *python_command("nbddp._agent.shim", ticket)])
    del store


def _arguments(start: n.Start, ticket: str) -> list[str]:
    address, port = start.master
    return [
        f"--nnodes={start.nodes}",
        f"--node-rank={start.node_rank}",
        f"--nproc-per-node={len(start.own)}",
        "--rdzv-backend=static",
        f"--rdzv-id={start.run_id}",
        f"--rdzv-endpoint={f'[{address}]' if ':' in address else address}:{port}",
        "--max-restarts=0",
        f"--log-dir={Path(ticket).with_name('torchrun')}",
        "--no-python",
    ]
