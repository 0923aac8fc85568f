"""Start and end a group's ranks, on this machine or on others."""
