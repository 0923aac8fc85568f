"""Values to bytes and back.

    value ── pickler.py ──> Serialized (bytes, large buffers, digest, what it needs)
          ── parcel.py ───> Entry, with its buffers in blobs.py's files and its identity in anchors.py

Entries reach ranks over the channel (`_group/sync.py`), children of multiprocessing through temp
modules (`stock.py`), and the kernel through `returning.py`.
"""
