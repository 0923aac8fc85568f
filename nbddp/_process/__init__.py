"""Processes and temp folders on one machine: start them, watch them, and leave none behind."""
