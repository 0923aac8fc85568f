"""Nothing outlives the kernel, and a lack of space is met or refused."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from harness import EXHAUSTIVE, eventually, run_python, small_mounts

BUSY = """
import ctypes, multiprocessing, multiprocessing.shared_memory, os, signal, subprocess
context = multiprocessing.get_context("spawn")
pool, lock = context.Pool(1), context.Lock()
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=10)
batches = iter(torch.utils.data.DataLoader(big, num_workers=1))
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
litter = [f"/dev/shm/sem.{lock._semlock.name[1:]}", f"/dev/shm/{memory.name}"]
pool.apply(lambda: len(big)), next(batches);
"""


@pytest.mark.parametrize("ending", ["sigkill", *["stop", "unload", "restart", "sigkill of spawned"] * EXHAUSTIVE])
def test_nothing_is_left_behind(new_kernel, tmp_path_factory, ending):
    temp = tmp_path_factory.mktemp("t")
    notebook = new_kernel(TMPDIR=str(temp), NBDDP_START="spawn" if "spawned" in ending else "template")
    notebook.run("%load_ext nbddp\nimport nbddp, torch\nbig = torch.rand(2**19)")
    notebook.run(f"%%ddp -n 2{BUSY}")
    litter = [Path(path) for paths in notebook.by_rank("litter") for path in paths]
    folders = [Path(path) for path in notebook.value("list(map(str, nbddp._process.temp_folders.current().folders))")]
    assert all(path.exists() for path in litter) and all(path.stat().st_mode & 0o777 == 0o700 for path in folders)
    ranks = [psutil.Process(pid) for pid in notebook.by_rank("os.getpid()")]
    processes = ranks + [child for rank in ranks for child in rank.children(recursive=True)]

    if ending == "stop":
        notebook.run("%ddp stop")
        litter += [path for folder in folders for path in folder.glob("*") if path.name != "fork_server.log"]
    else:
        processes, litter = psutil.Process(notebook.pid).children(recursive=True), litter + folders
    if ending == "unload":
        notebook.run("%unload_ext nbddp")
    elif ending != "stop":
        # Deaf to signals, and holding the GIL.
        notebook.start("""
            %%ddp
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            open(f"blocked{nbddp.rank()}", "w").close()
            ctypes.PyDLL(None).sleep(600)
        """)
        assert eventually(lambda: len(list(notebook.folder.glob("blocked*"))) == 2)
        notebook.manager.restart_kernel(now=False) if ending == "restart" else os.kill(notebook.pid, signal.SIGKILL)

    def left():
        running = [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        return running + [path for path in litter if path.exists()] + list(temp.glob("pymp*"))

    assert eventually(lambda: not left()), left()


def test_small_shared_memory_falls_back_to_disk_and_a_full_disk_is_refused(tmp_path):
    code = """
        import nbddp, numpy as np
        with nbddp.Group(2) as group:
            print(group.run(len, (np.ones(2**21),)))
            try:
                group.run(len, (np.ones(2**23),))
            except nbddp.SendError as error:
                print(error)
            print(group.run(len, (np.zeros(2**21),)))
    """
    lines = run_python(tmp_path, code, prefix=small_mounts(tmp_path, shm="4m", temp="40m")).splitlines()
    assert lines[0] == lines[-1] == "[2097152, 2097152]"
    assert lines[1].startswith("There is no room for 64 MiB of data in /dev/shm or ") and "TMPDIR" in lines[2]
