"""The decisions about other machines, without any."""

import sys

import pytest

from nbddp import NbddpError
from nbddp._agent.files import ModuleMirror
from nbddp._controller.launch.host_options import choose_hosts, distinct, parse_listen, place_on_nodes, version_mismatch
from nbddp._controller.launch.placement import Placement, forwarded
from nbddp._introspect import user_modules
from nbddp._ipython import options
from nbddp._process import temp_folders
from nbddp._protocol.node_messages import Hardware, NodeResources
from nbddp._serialization.environment import module_mirror

NONE = dict.fromkeys(options.START_OPTIONS)


def machines(nprocs=None, devices=None, backend=None, **others):
    given = dict.fromkeys(("hosts", "launcher", "nnodes", "listen")) | others
    return choose_hosts(nprocs, devices, backend, **given)


def having(gpus, visible=None):
    return NodeResources(Hardware("2", gpus, True, visible=visible), 8, (), "", (), "")


def test_a_host_is_one_argument_of_the_launcher():
    assert machines(hosts="me@gpu1, gpu2").prefix("me@gpu1") == ["ssh", "me@gpu1"]
    chosen = machines(hosts=["a"], launcher="srun --nodelist={host} --job-name 'two words {x}'")
    assert chosen.prefix("a") == ["srun", "--nodelist=a", "--job-name", "two words {x}"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(({"hosts": name}, "not the name of a host") for name in ("-oProxyCommand=x", "a;b", "$(a)", "a b", "a,")),
        ({"hosts": "gpu[1-4]"}, "scontrol show hostnames"),
        ({"hosts": []}, "Hosts must be names"),
        ({"hosts": 3}, "Hosts must be names"),
        ({"hosts": "a", "nnodes": 1}, "either"),
        ({"hosts": "a", "launcher": "ssh"}, "with {host} in it"),
        ({"hosts": "a", "launcher": "ssh '{host}"}, "no closing quotation"),
        ({"launcher": "ssh {host}"}, "needs hosts"),
        ({"listen": "127.0.0.1"}, "Only a group with"),
        ({"nnodes": 0}, "1 or more"),
        *(({"nnodes": 1, "listen": text}, "ADDRESS:PORT") for text in ("", "8000", "a:70000", "a b")),
        ({"nnodes": 1, "nprocs": 0}, "from 1 to 256"),
        ({"nnodes": 1, "nprocs": 3, "devices": "0,1"}, "as many devices"),
        ({"nnodes": 1, "devices": "cpu", "backend": "nccl"}, "NCCL cannot be used"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_anything_starts(given, words):
    with pytest.raises(ValueError) as caught:
        machines(**given)
    assert words in str(caught.value)


def test_an_address_may_have_a_port():
    texts = (None, "0.0.0.0", ":80", "login1", "10.0.0.1:80", "::1", "[::1]:80")
    expected = [("", 0), ("", 0), ("", 80), ("login1", 0), ("10.0.0.1", 80), ("::1", 0), ("::1", 80)]
    assert list(map(parse_listen, texts)) == expected


def test_each_node_chooses_among_its_own_gpus():
    a, b = place_on_nodes(machines(hosts="a,b"), {"a": having(2), "b": having(2, "6,7")}, ["a", "b"])
    assert (a, b) == (Placement(2, "nccl", (0, 1), "0,1"), Placement(2, "nccl", (0, 1), "6,7"))
    assert str(Placement(4, "nccl", (0, 1, 0, 1), "", ("a", "b"))) == "4 ranks on a and b, 2 each, on GPU 0,1 with nccl"
    assert place_on_nodes(machines(hosts="a,a"), {"a": having(1), "a#2": having(1)}, ["a", "a"])[0].backend == "gloo"
    with pytest.raises(NbddpError, match="a has 4 and b has 0"):
        place_on_nodes(machines(2, hosts="a,b"), {"a": having(4), "b": having(0)}, ["a", "b"])
    with pytest.raises(NbddpError, match="but b sees 2 GPUs"):
        place_on_nodes(machines(4, hosts="a,b"), {"a": having(4), "b": having(2)}, ["a", "b"])


def test_builds_of_one_torch_fit_each_other_and_hosts_get_distinct_names():
    assert version_mismatch("a", {"torch": "2.10.0+cu128"}, {"torch": "2.10.0+cpu"}) is None
    assert "a has nbddp 0.2, but the kernel has nbddp 0.1" in version_mismatch("a", {"nbddp": "0.2"}, {"nbddp": "0.1"})
    assert distinct("abab") == ["a", "b", "a#2", "b#2"]


def test_only_the_notebooks_own_variables_travel():
    at_start = {"TOKEN": "t", "LANG": "C", "MODE": "a", "NBDDP_DOCTOR": "0", "PATH": "/bin"}
    now = at_start | {"LANG": "en", "NEW": "1", "PATH": "/opt", "CUDA_VISIBLE_DEVICES": ""}
    assert forwarded(now, at_start, {"MODE": "b"}) == {"LANG": "en", "NEW": "1", "MODE": "a", "NBDDP_DOCTOR": "0"}


def test_restart_keeps_the_machines_unless_others_are_given():
    old = NONE | {"hosts": "a,b", "launcher": "rsh {host}", "listen": "x", "nprocs": 2}
    assert options.for_restart(NONE | {"nprocs": 4}, old) == old | {"nprocs": 4}
    assert options.for_restart(NONE | {"nnodes": 3}, old) == NONE | {"nnodes": 3, "listen": "x", "nprocs": 2}


def test_only_the_launchers_placeholder_is_kept_from_expansion():
    line = "start --hosts {host} --launcher 'ssh -p {port} {host}' -n {n}"
    expanded = options.expand_around_placeholder(line, lambda text: text.format(host="a", port=22, n=2))
    assert expanded == "start --hosts a --launcher 'ssh -p 22 {host}' -n 2"


def test_imports_are_found_in_cells_that_are_not_python():
    cell = "%time import a.b as c, d\nfrom e.f import g, h\nfrom . import i\n!ls\nimportlib.import_module('j.k')"
    assert module_mirror.imported_by(cell) == {"a", "d", "e", "j"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes files in the only folder of the user's."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(user_modules, "imported_files", dict)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_code_is_collected_and_datasets_are_not(project):
    project({"top.py": "import kit, fast", "kit/a.py": "", "kit/conf/b.yaml": "", "kit/weights.pt": ""})
    project({"kit/data/train/cats/c.txt": "", "unnamed/d.py": "", "fast/e.py": "", "fast/f.so": ""})
    collector = module_mirror.Collector()
    found = {name: [file.relative for file in files] for name, files in collector.collect().items()}
    assert found == {"top": ["top.py"], "kit": ["kit/a.py", "kit/conf/b.yaml"]}
    assert collector.unfit == {"fast": "it has compiled parts"}
    assert collector.hear(["import unnamed.d"]) and "unnamed" in collector.collect()


def test_a_node_uses_its_own_files_only_while_they_equal_the_kernels(project, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(temp_folders, "current", lambda: temp_folders.TempFolders(tmp_path / "scratch", None))
    project({"top.py": "import kit", "kit/a.py": "same", "kit/b.py": "same"})
    copies, source = ModuleMirror(), module_mirror.Collector().collect()["kit"]

    def after(source, contents):
        copies.update({"kit": source}, contents, [str(tmp_path)])
        return {path.name: path.read_text() for path in copies.folder.rglob("*.py")}

    assert after(source, {file.path: b"same" for file in source}) == {}
    assert after(source, {source[0].path: b"edited"}) == {"a.py": "edited", "b.py": "same"}
    assert after(source[:1], {}) == {"a.py": "edited"}
    assert after(None, {}) == {}
