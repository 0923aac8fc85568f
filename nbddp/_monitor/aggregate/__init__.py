"""In the kernel: put the ranks' reports together."""
