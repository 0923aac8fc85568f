"""The messages between the kernel, the template, nodes and ranks, and the channel that carries them."""
