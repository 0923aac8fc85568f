"""Watch loaders, loops and optimizers without changing what they do, for the dashboard and the doctor.

In each process:  collect/hooks.py, api.py ──> collect/observation.py ──> a Report, twice a second
In the kernel:    Reports ──> aggregate/run.py ──> doctor/, and a RunSnapshot for the console or the dashboard
"""
