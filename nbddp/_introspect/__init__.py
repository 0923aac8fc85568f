"""Look at users' objects, code and variables without running any of it."""
