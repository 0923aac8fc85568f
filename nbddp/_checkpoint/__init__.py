"""nbddp.checkpoint, on torch.distributed.checkpoint.

    registration.py ── restoring.py <── checkpoint_files.py, the folder and its manifests
         │                                      ^
    saving.py (when?) ── object_states.py (a copy on the host) ──> a thread: writing.py ══ write_group.py ══ other ranks
         │
    step boundaries: a rank's, or local_boundaries.py

Registering and restoring use the default process group, where a rank that stays away shows as a deadlock. Writing uses
only its own group and the store, so it never mixes with the training's collectives.
"""
