"""What a rank's start, shell and error reports rely on in Python, IPython and torch."""

import multiprocessing.util

import pytest

from nbddp._compat import ipython, stdlib_process, torch_distributed


@pytest.mark.parametrize(
    "feature", [stdlib_process.SOCKET_FOLDER, ipython.RANK_SHELL, torch_distributed.COLLECTIVE_GUARD]
)
def test_the_probe_passes(feature):
    assert feature.probe() == []


def test_multiprocessing_takes_its_folder_from_the_config(monkeypatch, tmp_path):
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", None)
    stdlib_process.set_multiprocessing_folder(str(tmp_path))
    assert multiprocessing.util.get_temp_dir() == str(tmp_path)


def test_the_guard_refuses_collectives_in_its_own_thread_only(notebook):
    notebook.run("""
        %%ddp -n 2
        import concurrent.futures, contextlib, torch.distributed as dist
        from nbddp._compat.torch_distributed import refusing_collectives
        value = torch.ones(1)
        with refusing_collectives() as refused, concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(dist.all_reduce, value).result()
            for call in (dist.all_reduce, lambda value: dist.send(value, 1 - nbddp.rank())):
                with contextlib.suppress(RuntimeError):
                    call(value + 1)
        dist.all_reduce(value)
    """)
    assert notebook.by_rank("(len(refused), value.item())") == [(2, 4)] * 2


def test_a_ranks_shell_keeps_no_output(notebook):
    notebook.run("%%ddp -n 1\nprint('shown')")
    assert notebook.by_rank("dict(getattr(get_ipython().history_manager, 'outputs', {}))") == [{}]
