"""The messages between the kernel, the fork server, nodes and ranks, and the channel that carries them."""
