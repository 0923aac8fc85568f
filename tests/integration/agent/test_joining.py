"""The ways for a node to join, and to fail to. All of this stays on loopback, and only sshd needs root."""

import contextlib
import dataclasses
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import MARK, PATIENCE, ROOT, eventually, is_listening, need, our_processes, output_of, started
from node_networks import LOAD, TRAINING, script

import nbddp
from nbddp._controller.launch import rendezvous
from nbddp._protocol.ticket import Ticket

LOOPBACK = "127.0.0.1"
SSHD = "/usr/sbin/sshd"


def start(launcher, hosts="gpu1", **options):
    return nbddp.Group(1, hosts=hosts, launcher=f"{launcher} {{host}}", listen=LOOPBACK, **options)


def refusal(launcher, **options):
    with pytest.raises(nbddp.NbddpError) as caught:
        start(launcher, **options)
    return str(caught.value)


def launcher_with(folder, lines):
    """It runs its command here, after these lines."""
    return script(folder / "launcher", f'host=$1; shift\n{lines}\nexec "$@"\n')


def launcher_patching(folder, code):
    """Every Python that it starts runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return launcher_with(folder, f"export PYTHONPATH={folder}:$PYTHONPATH")


@pytest.mark.exhaustive
def test_two_nodes_on_loopback_train_like_local_ranks_and_survive_the_loss_of_one(notebook, tmp_path):
    """The second's clock is an hour behind, which must not make its later error the earlier one."""
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() - 3600")
    launcher = launcher_with(tmp_path, f"[ $host = one ] || export PYTHONPATH={tmp_path}/slow:$PYTHONPATH")
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/__init__.py").touch()
    (tmp_path / "beside/part.py").write_text("WORD = 'old'")
    notebook.run(f"{TRAINING}\nimport contextlib, os, time\nhosts = 'one,two'")
    line = f"%ddp start -n $each --hosts $hosts --launcher '{launcher} {{host}}' --listen {LOOPBACK}"
    notebook.run(f"def start(each):\n    {line}\nstart(1)")
    notebook.run("%%ddp -o model\nimport copy\nmodel = train(copy.deepcopy(untrained), data)")
    assert notebook.value("distance(model, nbddp.launch(train, (untrained, data), nprocs=2)[0])") < 1e-6

    # With a shared folder, a module is imported from where it is.
    assert notebook.by_rank("__import__('beside').__file__") == [str(tmp_path / "beside/__init__.py")] * 2

    cell = """
        %%ddp
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(600 * nbddp.rank())
        raise ValueError(nbddp.rank())
    """
    assert "rank 0 on one raised ValueError: 0\n" in notebook.fail(cell).traceback

    torchrun = psutil.Process(notebook.by_rank("os.getpid()")[1]).parent().parent()
    running = notebook.start("%%ddp\nprint('waiting')\ntime.sleep(600)").wait_for("waiting")
    torchrun.kill()
    text = running.finish().traceback
    assert "the node two was lost, and rank 1 with it.\ntorchrun was killed by SIGKILL" in text
    notebook.run("trained, model = model, None\n%ddp pull model")
    assert notebook.value("distance(model, trained)") == 0


def test_joining_by_hand_counts_the_nodes_and_refuses_a_wrong_key(new_kernel, tmp_path):
    notebook = new_kernel(HOME=str(tmp_path), NBDDP_PREWARM="0")
    notebook.run(LOAD)
    running = notebook.start(f"%ddp start -n 1 --nnodes 2 --listen {LOOPBACK}").wait_for_status("0 of 2 nodes joined")
    running.wait_for("pipe it in")
    *command, path = shlex.split(running.result.lines[1])
    path, ticket = Path(path), Ticket.decode(Path(path).read_text())
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    def refused(source, text=""):
        done = subprocess.run([*command, source], input=text, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    with started([*command, path]) as first, contextlib.ExitStack() as stack:
        running.wait_for_status(f"1 of 2 nodes joined: {socket.gethostname()}")
        assert "ticket was refused" in refused("-", dataclasses.replace(ticket, key=bytes(32)).encode())
        assert "is not a ticket" in refused("-", "hello")
        assert "copy the file here" in refused(tmp_path / "elsewhere")
        Path(shutil.copy(path, tmp_path / "public")).chmod(0o644)
        assert "chmod 600" in refused(tmp_path / "public")
        with open(path) as piped:
            second = stack.enter_context(started([*command, "-"], stdin=piped))
        running.wait_for_status("Starting the ranks")
        assert "all of its nodes already" in refused("-", ticket.encode())
        result = running.finish()
        name = socket.gethostname()
        assert result.lines[-1] == f"2 ranks on {name} and {name}#2, 1 each, on the CPU with gloo."
        assert notebook.by_rank("nbddp.reduce(1)") == [2, 2]

        visible = repr([result.messages, [(each.cmdline(), each.environ()) for each in our_processes()]])
        assert ticket.encode() not in visible and ticket.key.hex() not in visible and not path.parent.exists()
        notebook.run("%ddp stop")
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)

    running = notebook.start(f"%ddp start --nnodes 3 --listen {LOOPBACK}").wait_for_status("0 of 3 nodes joined")
    notebook.interrupt()
    assert "0 of 3 nodes joined" in running.finish().traceback and not list(tmp_path.glob(".nbddp-*"))


@pytest.fixture
def ssh(tmp_path, monkeypatch, no_process_left_behind):
    """An sshd with keys of its own, to which plain `ssh gpu1` and `ssh gpu2` lead. `ssh locked` has no key."""
    need(os.path.exists(SSHD) and shutil.which("ssh"), "openssh-server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for name in ("host", "user"):
        output_of(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name])
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "known").write_text(f"[{LOOPBACK}]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress {LOOPBACK}:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM yes\n"
        f"SetEnv PYTHONPATH={ROOT} {MARK}={os.environ[MARK]} CUDA_VISIBLE_DEVICES=\n"
    )
    (tmp_path / "ssh_config").write_text(
        f"Host gpu1 gpu2\nIdentityFile {tmp_path}/user\nHost locked\nIdentityFile {tmp_path}/host\n"
        f"Host *\nHostName {LOOPBACK}\nPort {port}\nUser {getpass.getuser()}\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {tmp_path}/known\n"
    )
    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin/ssh", f'exec {shutil.which("ssh")} -F {tmp_path}/ssh_config "$@"\n')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with started([SSHD, "-D", "-E", tmp_path / "log", "-f", tmp_path / "sshd_config"]) as server:
        assert eventually(lambda: is_listening(server.pid)), (tmp_path / "log").read_text()
        yield


def test_ssh_is_the_default_and_its_connection_is_not_needed_afterwards(ssh):
    with pytest.raises(nbddp.NbddpError, match=r"(?s)launcher for locked exited with code 255.*Permission denied"):
        nbddp.Group(1, hosts=["gpu1", "locked"], listen=LOOPBACK)
    with nbddp.Group(1, hosts=["gpu1", "gpu2"], listen=LOOPBACK) as group:
        assert repr(group) == "<nbddp.Group: 2 ranks on gpu1 and gpu2, 1 each, on the CPU with gloo>"
        assert group.run(lambda: ("SSH_CONNECTION" in os.environ, nbddp.reduce(1))) == [(True, 2)] * 2
        ranks = [psutil.Process(pid) for pid in group.pids]
        clients = [child for child in psutil.Process().children() if child.name() == "ssh"]
        assert sorted(client.cmdline()[-2:] for client in clients) == [["gpu1", "sh"], ["gpu2", "sh"]]
        clients[0].kill()
        group.push(word="kept")
        assert group.pull("word", rank=None) == ["kept"] * 2
    assert not any(rank.is_running() for rank in ranks)


def test_a_launcher_that_fails_is_named_with_its_output(tmp_path):
    text = refusal(launcher_with(tmp_path, "[ $host = good ] || { echo no route >&2; exit 3; }"), hosts="good,bad")
    assert text.splitlines()[:2] == [
        "The launcher for bad exited with code 3 before the node had joined.",
        "  no route",
    ]
    assert f"launcher for gpu1 could not be run: `{tmp_path}/absent`" in refusal(tmp_path / "absent")


def test_a_launcher_that_echoes_its_input_does_not_show_the_key(tmp_path):
    assert "\n  <ticket>\n" in refusal(launcher_with(tmp_path, "exec cat"))


def test_a_node_that_never_joins_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 1)
    text = refusal(launcher_with(tmp_path, "echo queued and waiting for resources; exec sleep 600"))
    assert text.startswith("gpu1 did not join within 1 s.") and "queued and waiting" in text


def test_a_host_without_nbddp_is_named_with_the_pythons_that_were_tried(tmp_path):
    text = refusal(launcher_patching(tmp_path, "import sys\nsys.modules['nbddp'] = None"))
    assert text.startswith("nbddp is not installed on gpu1.") and f"{sys.executable}: ModuleNotFoundError" in text


def test_a_host_with_other_nbddp_source_is_refused(tmp_path):
    shutil.copytree(ROOT / "nbddp", tmp_path / "nbddp")
    (tmp_path / "nbddp/_wording.py").write_text((ROOT / "nbddp/_wording.py").read_text() + "# Edited.\n")
    text = refusal(launcher_with(tmp_path, f"cd {tmp_path}"))
    assert text.startswith("gpu1 has nbddp ") and text.count("from source") == 2


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ("import platform\nplatform.python_implementation = lambda: 'PyPy'", "gpu1 has PyPy 3."),
        ("import sys\nsys.modules['torch'] = None", "The node gpu1 was lost.\ntorchrun exited with code 1."),
        (
            "import sys\nif 'torchrun' in sys.orig_argv[2]:\n    import torch\n    torch.__version__ = '1.13.0+cu117'",
            "gpu1 has torch 1.13.0+cu117, but the kernel has torch 2.",
        ),
    ],
    ids=["python", "no torch", "torch"],
)
def test_a_host_with_another_python_or_torch_is_refused(tmp_path, patch, expected):
    assert expected in refusal(launcher_patching(tmp_path, patch))


def test_a_host_without_the_gpus_is_named(tmp_path):
    assert "There is no GPU 1: gpu1 sees 0 GPUs" in refusal(launcher_with(tmp_path, ""), devices="1")


def test_a_port_that_is_taken_is_a_usage_error(notebook):
    with socket.create_server((LOOPBACK, 0)) as taken:
        address = f"{LOOPBACK}:{taken.getsockname()[1]}"
        assert f"cannot listen at {address}" in notebook.usage_error(f"%ddp start --nnodes 2 --listen {address}")
