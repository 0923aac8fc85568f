"""Ranks that were forked ahead of need are as good as new ones, and never in the way."""

import mmap
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from harness import eventually, has_ended, is_spare

import nbddp
from nbddp._controller.launch import fork_client


def template():
    return psutil.Process(fork_client.warm().server.process.pid)


def spares(count=2):
    """Waits until there are that many."""
    assert eventually(lambda: sum(map(is_spare, template().children())) >= count, seconds=120)
    return list(filter(is_spare, template().children()))


def gone(processes):
    return eventually(lambda: all(map(has_ended, processes)))


@pytest.fixture(autouse=True)
def _from_the_template(monkeypatch):
    monkeypatch.setenv("NBDDP_START", "template")
    # So that no later launch has the template import a package, after which it forks new spares.
    nbddp.launch(os.getpid)


def test_a_spare_has_the_state_of_its_launch_and_not_of_its_fork(tmp_path, monkeypatch):
    def look():
        import threadpoolctl
        import torch
        import written_late

        blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}
        state = os.environ.get("COMES"), "HOME" in os.environ, os.getcwd(), written_late.WORD, os.getsid(0)
        return os.getpid(), state, blas == {torch.get_num_threads()}, torch.rand(1).item()

    waiting = {spare.pid for spare in spares(4)}
    (tmp_path / "written_late.py").write_text("WORD = 'new'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMES", "late")
    monkeypatch.delenv("HOME")
    results = nbddp.launch(look)
    assert {pid for pid, *_ in results} <= waiting
    assert all(state == ("late", False, str(tmp_path), "new", pid) and fair for pid, state, fair, _ in results)
    assert results[0][-1] != results[1][-1]


def test_a_variable_that_tqdm_reads_on_import_reaches_later_ranks(monkeypatch):
    def is_disabled():
        return bool(__import__("tqdm").tqdm(total=1, file=open(os.devnull, "w")).disable)

    assert nbddp.launch(is_disabled, nprocs=1) == [False]
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert nbddp.launch(is_disabled, nprocs=1) == [True]


def test_numpy_gets_its_share_of_threads_in_a_lone_rank():
    def threads():
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    ((found,),) = nbddp.launch(threads, nprocs=1)
    assert found > 1 or len(os.sched_getaffinity(0)) == 1 or "OMP_NUM_THREADS" in os.environ


def test_only_gloos_threads_are_given_slack():
    def slack():
        return open("/proc/self/timerslack_ns").read()

    assert nbddp.launch(slack) == [slack()] * 2


def test_spares_that_were_killed_are_done_without():
    waiting = spares(4)
    for spare in waiting:
        spare.kill()
    assert gone(waiting)
    assert nbddp.launch(nbddp.reduce, (1,), nprocs=3) == [3, 3, 3]
    assert len(spares(3)) >= 3


def test_a_spare_takes_the_page_faults_of_earlier_ranks_while_it_waits():
    def copied(process):
        return process.memory_full_info().uss > 8 * 2**20

    nbddp.launch(os.getpid, nprocs=len(spares()))
    assert eventually(lambda: all(map(copied, spares())))


def test_two_launches_in_a_row_after_a_pause_both_find_spares():
    waiting = {spare.pid for spare in spares(4)}
    assert {*nbddp.launch(os.getpid), *nbddp.launch(os.getpid)} <= waiting


def test_an_idle_fork_server_moves_into_huge_pages_where_the_system_gives_them():
    def huge_bytes(pid):
        return 1024 * int(re.search(r"AnonHugePages: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])

    with mmap.mmap(-1, 2**23, mmap.MAP_PRIVATE) as memory:
        memory.write(b"1" * len(memory))
        try:
            memory.madvise(25)
        except OSError:
            expected = 0
        else:
            expected = 2**26
    fork_client.retire()
    assert all(huge_bytes(spare.pid) >= expected for spare in spares())
    assert nbddp.launch(nbddp.reduce, (1,)) == [2, 2]


@pytest.mark.parametrize("ending", ["retired", "killed"])
def test_spares_end_with_the_template_and_running_ranks_do_not(ending):
    with nbddp.Group(2) as group:
        waiting = spares()
        fork_client.retire() if ending == "retired" else template().send_signal(signal.SIGKILL)
        assert gone(waiting)
        assert group.run(nbddp.reduce, (1,)) == [2, 2]
