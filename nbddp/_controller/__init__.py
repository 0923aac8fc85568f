"""In the kernel: start, watch and stop ranks, and keep their variables in step with the notebook's."""
