"""In each process that runs on the simulated GPUs. torch imports it by itself, as it does any device's backend."""

import ctypes
from pathlib import Path

# In the order of `Counters` in device.h.
_COUNTERS = ("waits", "bytes_to_host", "contexts", "aborts", "cut_collectives", "blocking_communicators")


def load():
    ctypes.PyDLL(Path(__file__).with_name("libaten_kernels.so")).simulated_replace_kernels()


def count(name):
    """One of this process's counters. `waits` are the calls that block the host for as long as the device is busy."""
    counters = ctypes.CDLL(None).simulated_counters
    counters.restype = ctypes.POINTER(ctypes.c_long)
    return counters()[_COUNTERS.index(name)]
