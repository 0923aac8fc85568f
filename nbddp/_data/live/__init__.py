"""Carry changes to a dataset to running workers."""
