"""Observe loaders, without changing what they yield, into plain snapshots."""
