"""A dataset may keep its files open: each worker reads them at a position of its own."""

import contextlib
import os
import tempfile
import zipfile

import numpy as np
import pytest
from loader_data import FORK, Calls, flat

from nbddp import DataLoader

RECORD, COUNT = 2**14, 8


def record(index):
    return bytes([index]) * RECORD


@pytest.mark.parametrize("kind", ["read only", "deleted and writable", "among many", "zip"])
def test_forked_workers_do_not_move_each_others_position(kind, tmp_path):
    """Both workers find their place, and only then does either read on."""
    (tmp_path / "plain").write_bytes(b"".join(map(record, range(COUNT))))
    with zipfile.ZipFile(tmp_path / "zip", "w") as zipped:
        zipped.write(tmp_path / "plain", "plain")
    both = FORK.Barrier(2)

    def read(self, index):
        source = self.sources[-1]
        file = source.open("plain") if kind == "zip" else source
        file.seek(index * RECORD)
        start = file.read(1)
        both.wait(60)
        return start + file.read(RECORD - 1) == record(index)

    with contextlib.ExitStack() as stack:
        if kind == "deleted and writable":
            source = stack.enter_context(tempfile.TemporaryFile())
            source.write((tmp_path / "plain").read_bytes())
            source.flush()
        elif kind == "zip":
            source = stack.enter_context(zipfile.ZipFile(tmp_path / kind))
        else:
            source = stack.enter_context(open(tmp_path / "plain", "rb"))
        dataset = Calls(read, COUNT, sources=[None] * (2000 if kind == "among many" else 0) + [source])
        assert flat(DataLoader(dataset, num_workers=2, multiprocessing_context=FORK)) == [True] * COUNT


def test_workers_go_on_from_the_parents_position_and_share_a_log(tmp_path):
    (tmp_path / "data").write_bytes(b"abc")

    def read(self, index):
        print(index, file=self.log, flush=True)
        return self.file.read(1)[0] if self.file.tell() == 1 else ord("b")

    with open(tmp_path / "data", "rb", 0) as file, open(tmp_path / "log", "w+") as log:
        file.read(1)
        dataset = Calls(read, 2, file=file, log=log)
        assert flat(DataLoader(dataset, num_workers=2, multiprocessing_context=FORK)) == list(b"bb")
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 1
    assert {"0", "1"} <= set((tmp_path / "log").read_text())


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "multiprocessing_context": FORK}])
def test_an_npz_archive_can_be_replaced_during_training(options, tmp_path, capfd):
    for name, value in [("old", 1), ("new", 2)]:
        np.savez(tmp_path / name, x=np.full(4, value))
    with np.load(tmp_path / "old.npz") as old, np.load(tmp_path / "new.npz") as new:
        dataset = Calls(lambda self, index: self.arrays["x"][index], 4, arrays=old)
        batches = iter(DataLoader(dataset, 2, **options))
        assert next(batches).tolist() == [1, 1]
        dataset.arrays = new
        assert next(batches).tolist() == [2, 2]
    assert not capfd.readouterr().err
