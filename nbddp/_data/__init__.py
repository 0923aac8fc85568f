"""nbddp.DataLoader, and nbddp.gather.

    loader.py ── epochs.py (which epoch is this?) ── samplers.py, epoch_plans.py ──> each batch's indices and seed
        │
    iterators.py ─── executors.py ── workers/pool.py ══ pipe ══ workers/worker.py ── reading.py, random_streams.py
                        └─ live/: what the dataset holds, and what has changed in it      └─ vectorized/: whole batches

    gathering.py ── shares.py (who read what?) ── epoch_records.py, which the iterators keep
        └─ joining.py

A job holds its indices and its seed, so any process can do it, at any time, with the same result.
Without workers, executors.py hands the same jobs to reading.py directly.
"""
