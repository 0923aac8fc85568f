"""The doctor's rules: pure functions from what the ranks have seen to findings.

evidence.py ── case.py (all ranks' side by side) ── coverage.py ── sharding.py, randomness.py, workers.py, models.py
"""
