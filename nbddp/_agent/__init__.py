"""On another machine: join a group, have torchrun start its ranks, and supervise them for the kernel.

    kernel ── launcher ── agent ── torchrun ─┬─ shim ── rank ── loader workers
                                             └─ shim ── rank

The agent and each rank dial the kernel. Only torchrun and the ranks import torch.
"""
