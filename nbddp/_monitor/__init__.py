"""Observe loaders and loops, without changing what they do, into plain reports.

In each process:  hooks.py, bars.py, api.py ──> observation.py ──> Report
                                                   ├─ passes.py ── sources.py, stock.py; audits.py
                                                   └─ training.py, journal.py
In the kernel:    Reports ──> run.py ──> the doctor, and a Picture for board.py or the dashboard
"""
