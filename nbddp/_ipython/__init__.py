"""The magics and the live display."""
