"""Inside a rank: serve the kernel's requests, capture output, and recover from a fault."""
