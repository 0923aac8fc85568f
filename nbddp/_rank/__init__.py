"""Inside a rank: do the kernel's jobs, capture output, and recover from a fault."""
