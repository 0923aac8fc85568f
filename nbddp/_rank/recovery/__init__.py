"""Bring a rank's process groups and models back after a fault."""
