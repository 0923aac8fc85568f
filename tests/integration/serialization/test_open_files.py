"""What the table of kinds leaves out: files that cannot be sent, that have moved, or that the receiver lacks."""

import io
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

from nbddp._serialization import explain, receivers
from nbddp._serialization.pickler import serialize


def sent(value):
    return pickle.loads(serialize(value).pickled)


def refusal(file):
    with pytest.raises(explain.Unpicklable) as problem:
        serialize({"file": file})
    return str(explain.send_error(problem.value, "held", to="ranks"))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "lines").write_bytes(b"one\r\ntwo\r\n")
    return tmp_path / "lines"


@pytest.mark.parametrize("mode", ["w", "a", "r+", "wb", "r+b"])
def test_a_file_that_can_be_written_is_refused(path, mode):
    with open(path, mode) as file:
        assert refusal(file).startswith("`held['file']` is a _io.")


def test_a_closed_file_a_pipe_and_an_unfinished_archive_are_refused(path):
    with open(path) as closed, zipfile.ZipFile(io.BytesIO(), "w") as archive:
        assert "Open it on first use" in refusal(archive)
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "w"):
        assert all("Open it on first use" in refusal(each) for each in (closed, pipe, archive))


def test_standard_error_stands_for_the_receivers(monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    assert sent(sys.stderr) is sys.stderr


def test_a_position_that_python_has_lost_is_refused_with_a_fix_that_works(path):
    with open(path) as file:
        next(file)
        assert "Use readline(), or seek() first" in refusal(file)
        file.seek(0), file.readline()
        with sent(file) as copy:
            assert copy.read() == file.read() == "two\n"


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("lines", [0, 1, 9])
def test_line_ends_are_read_as_they_were(path, newline, lines):
    with open(path, newline=newline) as file:
        [file.readline() for _ in range(lines)]
        with sent(file) as copy:
            assert (copy.read(), copy.seek(0), list(copy)) == (file.read(), file.seek(0), list(file))


def test_it_is_the_same_file_after_a_change_of_folder_and_of_name(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with open("lines", "rb") as file:
        monkeypatch.chdir("/")
        path.rename(path.with_name("moved"))
        path.write_text("another")
        with sent(file) as copy:
            assert os.path.sameopenfile(copy.fileno(), file.fileno())


def test_another_machine_gets_the_bytes(path):
    np.savez(path, x=np.arange(2))
    with open(path) as file, np.load(f"{path}.npz") as arrays, receivers.towards(receivers.RemoteReceivers()):
        file.readline()
        pickled = serialize((file, arrays)).pickled
        assert file.read() == "two\n"
    os.unlink(path), os.unlink(f"{path}.npz")
    file, arrays = sent(pickle.loads(pickled))
    assert (file.read(), arrays["x"].tolist()) == ("two\n", [0, 1])


def test_reading_from_an_archive_is_no_change(path):
    np.savez(path, x=np.arange(2), y=np.arange(2**12))
    with np.load(f"{path}.npz") as arrays:
        before = serialize(arrays).pickled
        arrays["x"]
        assert serialize(arrays).pickled == before
