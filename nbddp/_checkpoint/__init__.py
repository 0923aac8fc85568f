"""nbddp.checkpoint, on torch.distributed.checkpoint.

    registration.py ── restoring.py <── checkpoint_files.py, the folder and its manifests
         │                                      ^
    folder_saver.py (when?) ── staging.py (a copy) ──> a thread: writing.py ══ write_group.py ══ other ranks
         │
    saving.py, which listens to the step boundaries: a rank's, or local_boundaries.py

Registering and restoring use the default process group, where a rank that stays away shows as a deadlock. Writing uses
only its own group and the store, so it never mixes with the training's collectives.
"""
