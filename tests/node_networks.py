"""Stand-ins for other machines: network namespaces with folders of their own, and launchers that stay on loopback."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
import uuid

import psutil
from harness import PATIENCE, Notebook, need, our_processes, output_of

LOAD = "%load_ext nbddp\nimport os, time, nbddp, torch, numpy as np"
TRAINING = """
class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(256, 8, generator=torch.Generator().manual_seed(1))
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return self.x[index], self.x[index].sum().sin()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    def forward(self, x):
        return self.layers(x).squeeze(1)

def train(model, data, epochs=3):
    model = nbddp.wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = nbddp.DataLoader(data, batch_size=16, shuffle=True, seed=0)
    for epoch in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return model

def distance(one, other):
    return max((a - b).abs().max().item() for a, b in zip(one.parameters(), other.parameters(), strict=True))

torch.manual_seed(0)
data, untrained = Points(), Net()
"""
ENDLESS = """
%%ddp
for step in range(10**9):
    model(torch.ones(4, 8)).sum().backward()
    if step == 3:
        print("training")
"""


def script(path, text):
    path.write_text("#!/bin/sh\n" + textwrap.dedent(text).lstrip("\n"))
    path.chmod(0o755)
    return path


def _ip(*words):
    return output_of(["ip", *words])


class Network:
    """A bridge in the kernel's namespace, and a namespace for each host. Nothing leads out of them."""

    KERNEL = "10.213.0.1"

    def __init__(self, folder):
        need(sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
        tag = uuid.uuid4().hex[:6]
        self.hub, self.hosts = f"hub-{tag}", [f"one-{tag}", f"two-{tag}"]
        self.addresses = {host: f"10.213.0.{number + 2}" for number, host in enumerate(self.hosts)}
        self.folder = folder
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in (self.hub, *self.hosts):
                made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True, timeout=PATIENCE)
                need(made.returncode == 0, f"network namespaces ({made.stderr.strip()})")
                stack.callback(_ip, "netns", "delete", name)
                _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", self.hub, "link", "add", "bridge", "address", "02:00:00:00:00:01", "up", "type", "bridge")
            _ip("-n", self.hub, "address", "add", f"{self.KERNEL}/24", "dev", "bridge")
            for host, address in self.addresses.items():
                _ip("-n", self.hub, "link", "add", host, "type", "veth", "peer", "name", "wire", "netns", host)
                _ip("-n", self.hub, "link", "set", host, "master", "bridge", "arp", "off", "up")
                _ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
                _ip("-n", host, "link", "set", "wire", "up")
                for name in ("work", "tmp", "shm"):
                    (self.folder / host / name).mkdir(parents=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def launcher(self):
        """`ip netns exec` gives its command mounts of its own, with which the kernel's files are hidden."""
        apart = script(
            self.folder / "apart",
            f"""
            set -e
            own={self.folder}/$(ip netns identify)
            mount -t tmpfs none {self.folder}/kernel
            mount --bind "$own/shm" /dev/shm
            cd "$own/work"
            exec env -u ONLY_IN_THE_KERNEL TMPDIR="$own/tmp" "$@"
            """,
        )
        return f"ip netns exec {{host}} {apart}"

    def start_line(self, ranks):
        return f"%ddp start -n {ranks} --hosts {','.join(self.hosts)} --launcher '{self.launcher}'"

    def kernel(self, **env):
        """Its main thread, and so all that it starts, is in the hub. Jupyter's own sockets stay outside."""
        for name in ("work", "tmp"):
            (self.folder / "kernel" / name).mkdir(parents=True, exist_ok=True)
        env = {"TMPDIR": str(self.folder / "kernel/tmp"), "NBDDP_PREWARM": "0", "ONLY_IN_THE_KERNEL": "1", **env}
        notebook = self._stack.enter_context(contextlib.closing(Notebook(self.folder / "kernel/work", env)))
        notebook.run(f"import ctypes\nhub = open('/run/netns/{self.hub}')")
        assert notebook.value("ctypes.CDLL(None).setns(hub.fileno(), 0)") == 0
        notebook.run(LOAD)
        return notebook

    def cut(self, host):
        """Packets vanish. Neither end sees its own link go down."""
        _ip("-n", self.hub, "link", "set", host, "nomaster")

    def mend(self, host):
        _ip("-n", self.hub, "link", "set", host, "master", "bridge")

    def isolate(self, state="on"):
        """Each host still reaches the kernel, but not the other."""
        for host in self.hosts:
            _ip("-n", self.hub, "link", "set", host, "type", "bridge_slave", "isolated", state)

    def received(self, host):
        """The bytes that have come to a host."""
        return int(_ip("netns", "exec", host, "cat", "/sys/class/net/wire/statistics/rx_bytes"))

    def processes(self, host):
        """Those of this test's that run on a host."""
        inside = os.stat(f"/run/netns/{host}").st_ino
        found = []
        for process in our_processes():
            with contextlib.suppress(OSError):
                found += [process] if os.stat(f"/proc/{process.pid}/ns/net").st_ino == inside else []
        return found

    def leftovers(self, host):
        return [path for name in ("tmp", "shm") for path in (self.folder / host / name).glob("nbddp-*")]


def kill(processes):
    """All at once, as a power cut would: none gets to report on another."""
    for signal in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                signal(process)
