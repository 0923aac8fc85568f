"""Real kernels and real interpreters for the tests to run code in."""

import ast
import contextlib
import os
import queue
import re
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parents[1]
# In the environment of every process that this test process starts, however it is orphaned later.
MARK = "NBDDP_TEST_OWNER"
# Seconds for anything that should happen at once, even on a busy machine.
PATIENCE = 120
# Seconds for a whole cell or program. The benchmarks need that many; in a test, pytest's own limit comes first.
LONGEST_RUN = 1800
# With this, tests that cross several lists of cases run every combination of them.
EXHAUSTIVE = os.environ.get("EXHAUSTIVE") == "1"
# By the GPUs that they see.
SHARED_KERNELS = {}
_HELPERS = (
    "nbddp._process.orphan_reaper",
    "nbddp._process.fork_server",
    "resource_tracker",
    "multiprocessing.forkserver",
)

os.environ[MARK] = uuid.uuid4().hex
# Under `python -m tests.simulated_gpu`, torch finds its backend beside the preloaded library.
_SIMULATION = [Path(os.environ["LD_PRELOAD"]).parent] if "SIMULATED_GPU_MAIL" in os.environ else []
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, *_SIMULATION]))
# pytest-xdist's workers inherit the environment of a process that has already hidden the GPUs.
VISIBLE_GPUS = os.environ.setdefault("NBDDP_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))


@dataclass
class Result:
    """What a cell showed."""

    stdout: str = ""
    stderr: str = ""
    # The exception's class name, and the traceback as the user sees it.
    error: str | None = None
    traceback: str = ""
    # The last state of each rich output.
    displays: list = field(default_factory=list)
    messages: list = field(default_factory=list)

    @property
    def lines(self):
        return self.stdout.splitlines()

    @property
    def notes(self):
        return [line.removeprefix("nbddp: ") for line in self.stderr.splitlines() if line.startswith("nbddp: ")]

    @property
    def widget_values(self):
        data = (m["content"]["data"] for m in self.messages if m["msg_type"] in ("comm_open", "comm_msg"))
        return [each["state"]["value"] for each in data if each.get("state", {}).get("value")]


class Running:
    """A cell that has been sent to the kernel."""

    def __init__(self, client, code, keyboard=False):
        self._client = client
        self._id = client.execute(textwrap.dedent(code).strip("\n"), allow_stdin=keyboard, stop_on_error=False)
        self._by_display_id = {}
        self._over = False
        self._deadline = time.monotonic() + LONGEST_RUN
        self.result = Result()

    def wait_until(self, condition):
        while not condition(self.result):
            assert not self._over, f"the cell ended first:\n{self.result.stderr}\n{self.result.traceback}"
            self._take_message()
        return self

    def wait_for(self, text):
        return self.wait_until(lambda result: text in result.stdout + result.stderr)

    def wait_for_status(self, text):
        return self.wait_until(lambda result: any(text in each.get("text/plain", "") for each in result.displays))

    def prompt(self):
        """Wait until the cell asks for a line, and return the content of that request."""
        deadline = time.monotonic() + PATIENCE
        while not self._client.stdin_channel.msg_ready():
            assert not self.is_over_within(0.01), (
                f"the cell ended first:\n{self.result.stderr}\n{self.result.traceback}"
            )
            assert time.monotonic() < deadline, f"no prompt came:\n{self.result.stdout}"
        return self._client.get_stdin_msg()["content"]

    def type(self, *lines):
        """Answer a prompt with each, and return the prompts."""
        prompts = []
        for line in lines:
            prompts.append(self.prompt()["prompt"])
            self._client.input(line)
        return prompts

    def is_over_within(self, seconds):
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while not self._over:
                self._take_message(max(0, deadline - time.monotonic()))
        return self._over

    def finish(self):
        while not self._over:
            self._take_message()
        self._client.get_shell_msg(timeout=PATIENCE)
        return self.result

    def _take_message(self, seconds=PATIENCE):
        # A cell that hangs can still send status lines for ever.
        assert time.monotonic() < self._deadline, f"the cell did not end:\n{self.result.displays}"
        message = self._client.get_iopub_msg(timeout=seconds)
        if message["parent_header"].get("msg_id") != self._id:
            return
        kind, content, result = message["msg_type"], message["content"], self.result
        result.messages.append(message)
        display_id = content.get("transient", {}).get("display_id")
        if kind == "stream":
            setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
        elif kind == "error":
            result.error = content["ename"]
            result.traceback = without_colours("\n".join(content["traceback"]))
        elif kind in ("display_data", "execute_result"):
            self._by_display_id[display_id] = len(result.displays)
            result.displays.append(content["data"])
        elif kind == "update_display_data" and display_id in self._by_display_id:
            result.displays[self._by_display_id[display_id]] = content["data"]
        elif kind == "status":
            self._over = content["execution_state"] == "idle"


class Notebook:
    """A kernel that works in `folder`."""

    def __init__(self, folder, env=None):
        self.folder = folder
        # Jupyter picks free ports, and the kernel binds them a second later. It dies if one was taken in between.
        for tries_left in (2, 1, 0):
            self.manager = KernelManager()
            self.manager.start_kernel(cwd=str(folder), env={**os.environ, **(env or {})})
            self.client = self.manager.client()
            self.client.start_channels()
            try:
                self.client.wait_for_ready(timeout=PATIENCE)
                return
            except RuntimeError:
                died = not self.manager.is_alive()
                self.close()
                if not (died and tries_left):
                    raise

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, code, keyboard=False):
        return Running(self.client, code, keyboard)

    def complete(self, code):
        """The whole words that Tab offers at the end of `code`."""
        reply = self.client.complete(code, reply=True, timeout=PATIENCE)["content"]
        return [re.split(r"[\s.,'\"(]", code[: reply["cursor_start"]] + each)[-1] for each in reply["matches"]]

    def inspect(self, code, detail=0):
        """What Shift+Tab shows there."""
        reply = self.client.inspect(code, detail_level=detail, reply=True, timeout=PATIENCE)["content"]
        return without_colours(reply["data"].get("text/plain", ""))

    def run(self, code):
        result = self.start(code).finish()
        assert result.error is None and "UsageError" not in result.stderr, f"{result.stderr}\n{result.traceback}"
        return result

    def fail(self, code, error="RankError"):
        """Run a cell that must raise `error`."""
        result = self.start(code).finish()
        assert result.error == error, f"{result.stdout}\n{result.stderr}\n{result.traceback}"
        return result

    def usage_error(self, code):
        (line,) = self.start(code).finish().stderr.splitlines()
        assert line.startswith("UsageError: ")
        return line

    def value(self, expression):
        """The value of an expression in the kernel, which must have a literal's repr."""
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)

    def by_rank(self, expression):
        """The same on each rank."""
        lines = self.run(f"%%ddp\nprint(repr({expression}))").lines
        return [ast.literal_eval(re.sub(r"^\[rank \d+\] ", "", line)) for line in lines]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())


def without_colours(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def shown(result):
    """The lines of a cell's error, without the cells' numbers."""
    return re.sub(r"In\[\d+\]", "In[n]", result.traceback).splitlines()


def run_python(folder, code, *, env=None, python=sys.executable, name="script.py", prefix=()):
    """Run a script in a new interpreter, and return what it printed."""
    (folder / name).write_text(textwrap.dedent(code))
    return output_of([*prefix, str(python), name], cwd=folder, env={**os.environ, **(env or {})})


def output_of(command, **options):
    """Run a command that must succeed, and return what it printed."""
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        stdout, stderr = process.communicate(timeout=LONGEST_RUN)
    assert process.returncode == 0, f"{stdout}\n{stderr}"
    return stdout


@contextlib.contextmanager
def started(command, *, grace=10, **options):
    """In place of `with Popen(...)`, which waits without a limit at its end.

    A process that still runs then gets SIGTERM. After `grace` seconds it is killed, with all that it has started.
    """
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


def our_processes():
    """The live processes that descend from this one."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def has_ended(process):
    """It counts as a zombie once its first thread has ended, but its parent is told only after the last."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def is_listening(pid):
    return any(each.pid == pid and each.status == psutil.CONN_LISTEN for each in psutil.net_connections())


def is_spare(process):
    """Whether this child of a fork server is yet to become a rank, and so to have output of its own."""
    try:
        forked = any("nbddp._process.fork_server" in word for word in psutil.Process(process.ppid()).cmdline())
        return forked and any(each.fd == 1 and each.path.endswith("fork_server.log") for each in process.open_files())
    except (psutil.Error, OSError):
        return False


def strays():
    """End and return what a test has left running: all but the shared kernel and the lasting helpers."""

    def find():
        lasting = {os.getpid(), *(kernel.pid for kernel in SHARED_KERNELS.values())}
        found = {}
        for process in our_processes():
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                owner = (process.parent() or process if is_spare(process) else process).ppid()
                is_helper = owner in lasting and any(helper in command for helper in _HELPERS)
                if process.pid not in lasting and not is_helper:
                    found[process] = command[-200:]
        return found

    left = {} if eventually(lambda: not find()) else find()
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return list(left.values())


def eventually(condition, seconds=30):
    """Wait for something that gives no event, such as the end of a process that is not our child."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def need(present, what):
    """Skip where something is missing, except in CI, which must have it."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def small_mounts(tmp_path, **sizes):
    """A command prefix under which these folders are that small."""
    need(subprocess.run(["unshare", "--mount", "true"], capture_output=True, timeout=PATIENCE).returncode == 0, "root")
    places = {"shm": "/dev/shm", "temp": tmp_path / "temp"}
    (tmp_path / "temp").mkdir()
    mounts = "".join(f"mount -t tmpfs -o size={size} none {places[name]} && " for name, size in sizes.items())
    return ["unshare", "--mount", "sh", "-c", f'{mounts}TMPDIR={places["temp"]} exec "$@"', "sh"]
