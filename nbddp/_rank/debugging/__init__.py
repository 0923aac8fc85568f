"""input(), breakpoints and %debug in a rank. The kernel's part is `_controller/prompts.py`."""
