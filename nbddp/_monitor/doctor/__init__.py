"""The doctor: rules that are pure functions from the ranks' evidence to findings. doctor.py lists them."""
