"""Inside the kernel: start, watch and stop ranks, and keep their names in step with the notebook's."""
