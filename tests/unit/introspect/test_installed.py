"""Which files are an installed package's, wherever it was installed."""

import pytest

from nbddp._introspect.user_modules import is_own_file

FILES = {
    "deps/big-1.0.dist-info/RECORD": "big/__init__.py,sha256=a,1\nsingle.py,,\n../../bin/big,,\n",
    "deps/old-1.0.egg-info/installed-files.txt": "../old/core.py\nPKG-INFO\n",
    "deps/editable-1.0.dist-info/RECORD": "_editable.pth,,\n",
    "project/editable.egg-info/top_level.txt": "editable\n",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "project" / "linked").symlink_to(tmp_path / "deps" / "big")
    return tmp_path


@pytest.mark.parametrize(
    "path", ["deps/big/nn/a.py", "deps/single.py", "deps/old/core.py", "project/linked/a.py", "x/dist-packages/a.py"]
)
def test_what_an_installer_wrote_is_not_the_users(folder, path):
    assert not is_own_file(str(folder / path))


@pytest.mark.parametrize("path", ["deps/mine.py", "deps/bigger/a.py", "project/editable/a.py", "project/big/a.py"])
def test_modules_beside_them_and_editable_installs_are(folder, path):
    assert is_own_file(str(folder / path))


def test_a_package_that_is_installed_later_is_noticed(folder):
    assert is_own_file(str(folder / "project" / "a.py"))
    (folder / "project" / "new-1.dist-info").mkdir()
    (folder / "project" / "new-1.dist-info" / "RECORD").write_text("new/a.py,,\n")
    assert not is_own_file(str(folder / "project" / "new" / "a.py"))
