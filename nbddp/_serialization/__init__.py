"""Values to bytes and back.

    value ── pickler.py, reducers.py ──> Serialized: a pickle, its large buffers, and what it depends on
          ── payload.py ───────────────> Entry: the same, with the buffers in blobs.py's files

Entries reach ranks through `_controller/variables`, the children of multiprocessing through
`_multiprocessing/temp_modules.py`, and the kernel through `return_values.py`.
"""
