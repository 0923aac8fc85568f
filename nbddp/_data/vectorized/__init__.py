"""Read and transform a batch at once, with the bits that reading it sample by sample would give.

    fast_path.py ── sources.py (which arrays hold these samples?) ── pipelines.py (torchvision's steps, on arrays)
                        └─ recognition.py: whether an object is as its library made it ─┘
    shuffling.py: the order of `shuffle=True`

A dataset is recognised anew for each batch, so there is no copy of it that could go stale. What is costly to find
out is kept under a key, which holds all that the answer depends on and none of the user's objects.
"""
