"""On another machine: join a group, have torchrun start its ranks, and be the kernel's hands there.

    kernel ── launcher ── agent ── torchrun ─┬─ keeper ── rank ── loader workers
                                             └─ keeper ── rank

The agent and each rank dial the kernel. Only torchrun and the ranks import torch.
"""
