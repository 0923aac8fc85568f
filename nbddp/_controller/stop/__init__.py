"""End a request early: find deadlocks, pause at a step boundary, and decide whether to abort collectives."""
