"""A rank behaves like a process under torchrun, follows the kernel, and feels like the notebook."""

import pytest


def test_a_rank_has_torchruns_environment_and_a_ready_group(notebook):
    notebook.run("import multiprocessing, os")
    for rank, env in enumerate(notebook.by_rank("dict(os.environ)")):
        assert [env[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")] == [str(rank), str(rank), "0"]
        assert [env[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")] == ["2", "2", "127.0.0.1"]
        assert int(env["MASTER_PORT"]) > 0 and env["TORCHELASTIC_RUN_ID"]
    share = max(1, notebook.value("len(os.sched_getaffinity(0))") // 2)
    assert notebook.by_rank("(int(os.environ['OMP_NUM_THREADS']), torch.get_num_threads())") == [(share, share)] * 2
    assert notebook.by_rank("str(torch.distributed.get_backend())") == ["gloo"] * 2
    assert (
        notebook.by_rank("multiprocessing.get_start_method()")
        == [notebook.value("multiprocessing.get_all_start_methods()[0]")] * 2
    )


def test_torchs_own_time_limits_are_lifted(notebook):
    days = "[g._get_backend(torch.device('cpu')).options._timeout.days for g in groups]"
    # In a cell of its own, since some builds of gloo announce every connection.
    notebook.run("%%ddp\nimport torch.distributed as dist\ngroups = dist.group.WORLD, dist.new_group()")
    assert notebook.by_rank(days) == [[3650, 3650]] * 2


def test_ranks_follow_the_kernels_changes_and_otherwise_keep_their_own(new_kernel, tmp_path):
    notebook = new_kernel()
    (tmp_path / "elsewhere").mkdir()
    notebook.run("""
        %load_ext nbddp
        import os, sys, torch
        os.environ["GOES"] = "1"
        def state():
            return [
                os.environ.get("COMES"), os.environ.get("GOES"), os.getcwd(), sys.path[0],
                str(torch.get_default_dtype()), torch.get_float32_matmul_precision(),
                torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32,
                torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled(),
            ]
    """)
    assert notebook.by_rank("state()") == [notebook.value("state()")] * 2
    notebook.run("""
        os.environ["COMES"] = os.environ.pop("GOES")
        os.environ["RANK"] = "7"
        os.chdir("elsewhere"); sys.path.insert(0, "/extra")
        torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        torch.use_deterministic_algorithms(True, warn_only=True)
    """)
    assert notebook.by_rank("state()") == [notebook.value("state()")] * 2
    assert notebook.by_rank("os.environ['RANK']") == ["0", "1"]
    notebook.run("%%ddp\nos.environ['COMES'] = 'own'\ntorch.set_default_dtype(torch.float16)")
    notebook.run("torch.set_default_dtype(torch.float32)")
    assert notebook.by_rank("(os.environ['COMES'], str(torch.get_default_dtype()))") == [("own", "torch.float32")] * 2

    notebook.run("""
        import logging, warnings
        logging.basicConfig(level="INFO", format="{levelname}! {message}", style="{")
        log = logging.getLogger("run")
        log.addHandler(logging.FileHandler("run.log"))
        warnings.filterwarnings("ignore", "dull")
    """)
    result = notebook.run("%%ddp\nlog.info('hello'); warnings.warn('dull')")
    assert result.stderr == "INFO! hello\n[rank 1] INFO! hello\n"
    assert (tmp_path / "elsewhere/run.log").read_text() == "hello\n" * 2

    notebook.run("%env ATEN_CPU_CAPABILITY=default\n%env TORCH_LOGS=dynamo\n%ddp restart -n 1")
    assert notebook.by_rank("__import__('logging').getLogger('torch._dynamo').level") == [20]


def test_each_rank_has_its_own_reproducible_random_streams(notebook):
    draws = "(torch.rand(1).item(), np.random.rand(), random.random())"
    notebook.run("import random\nfrom torch import manual_seed\nmanual_seed(0); torch.rand(3)")
    first, second = notebook.by_rank(draws), notebook.by_rank(draws)
    assert len({value for run in (first, second) for rank in run for value in rank}) == 12
    notebook.run("manual_seed(0); torch.rand(3)")
    assert notebook.by_rank(draws) == first
    notebook.run("%ddp restart\nmanual_seed(0)")
    assert notebook.by_rank(draws) == first
    notebook.run("manual_seed(1)")
    assert notebook.by_rank(draws) not in (first, second)


@pytest.mark.parametrize("how", ["importlib", "autoreload"])
def test_ranks_follow_a_module_beside_the_notebook(new_kernel, tmp_path, how):
    notebook = new_kernel()

    def write(name, word):
        (tmp_path / f"{name}.py").write_text(f"class Tool:\n    def word(self):\n        return {word!r}\n")

    write("tools", "old"), write("only_ranks", "old")
    notebook.run("%load_ext nbddp")
    if how == "autoreload":
        # What Colab's users do, since IPython 7's extension imports a module that Python 3.12 dropped.
        notebook.run("import importlib, sys\nsys.modules['imp'] = importlib\n%load_ext autoreload\n%autoreload 2")
    notebook.run("import importlib, tools\nfrom tools import Tool")
    notebook.run("%%ddp -n 2\nimport only_ranks\ntool = Tool()\ntools;")
    write("tools", "newer"), write("only_ranks", "newer")
    if how == "autoreload":
        assert notebook.by_rank("(tool.word(), Tool().word(), only_ranks.Tool().word())") == [("newer",) * 3] * 2
    else:
        assert notebook.by_rank("tools.Tool().word()") == ["old"] * 2
        notebook.run("importlib.reload(tools)\nfrom tools import Tool")
    assert notebook.by_rank("(tools.Tool().word(), Tool().word())") == [("newer", "newer")] * 2


def test_rank_0_streams_and_the_others_follow_in_order(notebook):
    cell = notebook.start("""
        %%ddp -n 3
        import os, time
        print("first", nbddp.rank())
        while not os.path.exists("go"): time.sleep(0.01)
        print("second", end="")
    """).wait_for("first 0")
    assert cell.result.stdout.strip() == "first 0"
    (notebook.folder / "go").touch()
    assert cell.finish().lines == [
        *("first 0", "second"),
        *("[rank 1] first 1", "[rank 1] second", "[rank 2] first 2", "[rank 2] second"),
    ]


def test_the_other_output_modes(notebook):
    assert notebook.run("%%ddp -n 2 --output rank0\nprint(nbddp.rank())").lines == ["0"]
    cell = notebook.start("""
        %%ddp --output live
        import os, time
        print("here")
        while not os.path.exists("go"): time.sleep(0.01)
    """).wait_for("[rank 1] here")
    (notebook.folder / "go").touch()
    assert sorted(cell.finish().lines) == ["[rank 1] here", "here"]


def test_output_of_c_code_workers_warnings_and_logging_is_included(notebook):
    result = notebook.run("""
        %%ddp -n 2 --ranks 1
        import ctypes, logging, warnings
        list(torch.utils.data.DataLoader([0], num_workers=1, worker_init_fn=lambda _: print("worker é")))
        ctypes.CDLL(None).puts(b"from C")
        warnings.warn("careful")
        logging.basicConfig(level="INFO"); logging.info("logged")
    """)
    assert result.lines == ["[rank 1] worker é", "[rank 1] from C"]
    assert "UserWarning: careful" in result.stderr and "[rank 1] INFO:root:logged" in result.stderr


def test_figures_displays_and_the_last_expression_show_inline(notebook):
    result = notebook.run("""
        %%ddp -n 2
        import matplotlib.pyplot as plt
        from IPython.display import HTML
        display(HTML("<b>old</b>"), display_id=True).update(HTML(f"<b>{nbddp.rank()}</b>"))
        plt.plot([1, 2])
        HTML("<i>last</i>")
    """)
    shown = [each.get("text/html") or ("image/png" in each and "figure") for each in result.displays]
    assert shown == [item for rank in (0, 1) for item in (f"<b>{rank}</b>", "<i>last</i>", "figure")]
    result = notebook.run("%%ddp\nnbddp.rank() + 40")
    assert (result.displays, result.lines) == ([{"text/plain": "40"}], ["[rank 1] 41"])
    assert notebook.run("%%ddp\n40;").displays == []


def test_magics_shell_commands_and_await(notebook):
    result = notebook.run("""
        %%ddp -n 1
        import asyncio
        %time word = "timed"
        lines = !echo {word}
        def shout(local):
            !echo {local} | awk '{{print toupper($$1)}}'
        shout(await asyncio.sleep(0, lines[0]))
    """)
    assert "Wall time" in result.stdout and result.lines[-1] == "TIMED"
    assert "Wall time" in notebook.run("%%ddp\n%%time\nword;").stdout
    assert "ZeroDivisionError" in notebook.fail("%%ddp\n%time 1 / 0").traceback


def test_commands_in_functions_and_help_have_the_kernels_variables(notebook):
    notebook.run("""
        folder, name, count, layer = "runs", "model", 3, torch.nn.Identity()
        def from_kernel():
            !echo {name}.pt
    """)
    result = notebook.run("""
        %%ddp -n 1
        def save():
            !echo $folder/
            %time print(count)
        save()
        from_kernel()
        layer?
    """)
    assert {"runs/", "3", "model.pt"} <= set(result.lines) and "placeholder identity operator" in result.stdout
    assert notebook.run("nbddp.launch(from_kernel, nprocs=1);").lines == ["model.pt"]


def test_an_error_after_a_continued_command_names_its_own_line(notebook):
    result = notebook.fail("%%ddp -n 1\nfound = !echo a \\\n b\n%time y = 1 + \\\n 2\n1 / 0")
    assert "line 6" in result.traceback and "1 / 0" in result.traceback


def test_a_flood_of_output_keeps_its_head_and_tail(notebook):
    result = notebook.run("%%ddp -n 2\nfor n in range(300_000): print('line', n)")
    assert len(result.stdout) < 2_000_000 and len(result.messages) < 300
    for mark in ("", "[rank 1] "):
        assert {f"{mark}line 0", f"{mark}line 299999"} <= set(result.lines)
    assert result.stdout.count("characters cut here") == 2
    result = notebook.run("%%ddp --ranks 0\nfor n in range(510): display(n)")
    assert len(result.displays) == 500 and "10 more rich outputs cut" in result.stderr
