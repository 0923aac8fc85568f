"""The messages between the kernel, the template and the ranks, and the channel that carries them."""
