"""A node's copies of the kernel's data. Their temp folder comes with a reaper process."""

import pytest

from nbddp._agent.files import BlobCopies
from nbddp._serialization import blobs


def test_a_node_refuses_data_that_is_damaged_or_has_no_room():
    copies, digest = BlobCopies(), blobs.digest_of([memoryview(b"abcd")])
    assert copies.add("file", 4, digest, b"ab") is None
    with pytest.raises(OSError, match="damaged"):
        copies.add("file", 4, digest, b"xx")
    copies.discard("file")
    with pytest.raises(OSError, match="no room for"):
        copies.add("file", 2**60, digest, b"ab")
