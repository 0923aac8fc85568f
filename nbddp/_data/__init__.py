"""nbddp.DataLoader.

    loader.py ── epochs.py (which pass is this?) ── samplers.py, plans.py ──> each batch's indices and seed
        │
    passes.py ── feeder.py ── pool.py ══ protocol.py, batches.py ══ worker.py ── reading.py, streams.py
                     └─ graph.py, changes.py, patches.py, parcels.py: what the dataset holds, and what changed in it

A job holds its indices and its seed, so any process can do it, at any time, with the same result.
Without workers, passes.py hands the same jobs to reading.py directly.
"""
