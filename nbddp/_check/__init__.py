"""`%ddp check` and `python -m nbddp check`.

    kernel or command ── a stage's name ──> runner ── Group ── ranks, which run cell.py
       (watchdog)   <── its result ──────

The runner is a process of its own that takes a kernel's part. So the caller's state is never touched,
the runner can interrupt itself, and the watchdog can end a stage wherever it hangs.
"""
