"""A rank that has no free descriptors still reports its progress."""

import errno
import os
from unittest import mock

from nbddp._monitor.collect import stock_workers, vitals

EXHAUSTED = OSError(errno.EMFILE, "Too many open files")


def test_a_process_that_cannot_be_measured_has_no_reading():
    with mock.patch("psutil.Process.cpu_times", side_effect=EXHAUSTED):
        assert vitals.UsageMeter().read(os.getpid()) == (None, None)


def test_a_worker_whose_status_cannot_be_read_has_the_default(tmp_path):
    with mock.patch("pathlib.Path.read_bytes", side_effect=EXHAUSTED):
        assert stock_workers.read_status(tmp_path, 1) == stock_workers.WorkerStatus()
