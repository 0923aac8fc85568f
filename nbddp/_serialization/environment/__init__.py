"""The kernel's state that is in no variable, and how other processes follow it."""
