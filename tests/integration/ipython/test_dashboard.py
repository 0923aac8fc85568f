"""What the dashboard shows of real ranks, and of the kernel's own loops."""

import html
import os
import pty
import re
import subprocess
import sys

import pytest
from harness import PATIENCE, run_python, started

WIDGET = "application/vnd.jupyter.widget-view+json"
GATE = """
import os, time
from torch.utils.data import *
def gate(name="go"):
    while not os.path.exists(name): time.sleep(0.01)
"""
LOOP = """
loader = LOADER(range(8), num_workers=2)
for index, _ in enumerate(loader):
    if index == 2: gate()
"""
FINAL = [
    *(f"rank {rank}: loader, epoch 1, 8/8 batches (by worker: 4, 4)" for rank in (0, 1)),
    "loader: 8 samples: 8 read, 8 twice, 0 missed; 8 batches on each rank",
]


@pytest.fixture
def desk(notebook):
    notebook.run(GATE)
    return notebook


def rows(markup, kind):
    """The words in each row of that kind."""
    found = re.findall(rf'<div class="nbddp-{kind}"[^>]*>(.*?)(?=<div class="nbddp-|$)', markup, re.DOTALL)
    return [" ".join(html.unescape(re.sub("<[^>]*>", " ", row)).split()) for row in found]


def live(cell, kind, wanted):
    """Wait until the widget's rows of that kind are as wanted."""
    cell.wait_until(lambda result: result.widget_values and wanted(rows(result.widget_values[-1], kind)))
    return rows(cell.result.widget_values[-1], kind)


def summary(result):
    (shown,) = filter(None, result.displays)
    return shown["text/plain"].splitlines()


def finish(desk, cell):
    (desk.folder / "go").touch()
    return cell.finish()


def test_a_widget_moves_while_the_cell_runs_and_a_static_copy_stays(desk):
    cell = desk.start(f"%%ddp -n 2\nprint('line of', nbddp.rank()){LOOP.replace('LOADER', 'DataLoader')}")
    for rank, row in enumerate(live(cell, "rank", lambda found: "".join(found).count("3/8") == 2)):
        assert re.match(rf"rank {rank} epoch 1 · 3/8 batches [\d.,]+ samples/s 0:\d\d left \d+% data wait", row)
    for rank, row in enumerate(live(cell, "process", lambda found: all("running" in row for row in found))):
        assert re.match(rf"rank {rank} . running RAM \d+ MiB line of {rank}", row)
    assert WIDGET in cell.result.displays[-1]
    final = finish(desk, cell)
    assert summary(final) == FINAL and not any(WIDGET in each for each in final.displays)
    assert "8/8" in rows(final.displays[0]["text/html"], "rank")[1]
    assert desk.run("%%ddp\nprint('no loop')").displays == []


@pytest.mark.parametrize("where", ["%%ddp -n 1", ""], ids=["rank", "kernel"])
@pytest.mark.parametrize("loader", ["DataLoader", "nbddp.DataLoader"])
def test_each_worker_shows_its_state_and_its_use_of_the_machine(desk, where, loader):
    desk.run("""
        class Gated(Dataset):
            def __len__(self): return 3
            def __getitem__(self, index):
                if index == 1:
                    while not os.path.exists("go"): pass
                return index
    """)
    # With a sampler that it does not know, our loader starts no second epoch ahead of time.
    options = "sampler={0, 1, 2}, num_workers=2, worker_init_fn=lambda _: gate('start')"
    cell = desk.start(f"{where}\nlist(nbddp.progress({loader}(Gated(), {options}), 'mine'));")
    live(cell, "worker", lambda found: [row.count("starting") for row in found] == [1, 1])
    (desk.folder / "start").touch()

    def settled(found):
        busy, idle = (next((row for row in found if word in row), "") for word in ("working", "idle"))
        return re.search(r"CPU [1-9]\d+%", busy) and "CPU 0%" in idle

    for row in live(cell, "worker", settled):
        assert re.match(r"worker \d \d batch.* start [\d.]+ s CPU \d+% [\d.]+ [MG]iB", row)
    assert re.fullmatch(r"(rank 0: )?mine, epoch 1, 3/3 batches \(by worker: \d, \d\)", summary(finish(desk, cell))[0])


@pytest.mark.parametrize("loader", ["DataLoader", "nbddp.DataLoader"])
def test_a_dead_worker_shows_as_such(desk, loader):
    result = desk.fail(f"""
        %%ddp -n 1
        list({loader}(range(4), num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), 9)))
    """)
    markup = result.displays[0]["text/html"]
    assert "dead" in rows(markup, "worker")[0] and "failed" in rows(markup, "process")[0]


@pytest.mark.parametrize("loader", ["DataLoader", "nbddp.DataLoader"])
def test_workers_are_not_done_after_an_error(desk, loader):
    for loop in ("loader: 1 / 0", "loader: pass"):
        result = desk.fail(f"""
            %%ddp -n 1
            loader = {loader}(range(20), num_workers=2, collate_fn=lambda batch: 1 / (batch[0] - 3))
            for _ in {loop}
        """)
        assert [row.split()[-1] for row in rows(result.displays[0]["text/html"], "worker")] == ["stopped"] * 2


def test_four_reads_are_not_called_two_and_a_finding_stays_a_box_above_the_prints(desk):
    cell = """
        %%ddp -n 2
        loader = DataLoader(range(8), sampler=[*range(8)] * 2); list(loader)
        list(DataLoader(range(40), sampler=DistributedSampler(range(40), 1, 0))); print("end")
    """
    result = desk.run(cell)
    assert (
        "loader: 8 samples: 8 read, 8 more than once (32 reads in all), 0 missed; 16 batches on each rank"
        in summary(result)
    )
    assert "<code>num_replicas</code>" in result.displays[0]["text/html"] and "`" not in result.displays[0]["text/html"]
    assert summary(result)[-2].startswith("nbddp doctor, unsharded: ") and result.stderr == ""
    desk.run("%env NBDDP_PROGRESS=off")
    result = desk.run(cell)
    desk.run("del os.environ['NBDDP_PROGRESS']")
    assert result.stderr.count("nbddp doctor, unsharded: ") == 1


def test_what_a_resumed_epoch_skips_is_not_called_missed(desk):
    result = desk.run("""
        %%ddp -n 1
        import accelerate
        loader = accelerate.skip_first_batches(DataLoader(range(8), 2), 3); list(loader);
    """)
    assert summary(result)[-1] == "loader: 8 samples: 2 read, 0 twice; resumed, then 1 batch"


def test_a_straggler_stands_out_though_the_ranks_are_in_step(desk):
    cell = desk.start("""
        %%ddp -n 2
        model = nbddp.wrap(torch.nn.Linear(1, 1))
        for x in nbddp.DataLoader(torch.ones(100_000, 1)):
            time.sleep(0.05 * nbddp.rank())
            model(x).sum().backward()
            if nbddp.reduce(int(os.path.exists("go"))): break
    """)
    found = live(cell, "process", lambda found: "straggler" in "".join(found))
    assert ["straggler" in row for row in found] == [False, True]
    assert "straggler" not in finish(desk, cell).displays[0]["text/html"]


def test_training_validation_nested_and_endless_loops_each_have_their_place(desk):
    result = desk.run("""
        %%ddp -n 1
        class Endless(IterableDataset):
            def __iter__(self): return iter(int, 1)
        def main():
            stream, valid = iter(DataLoader(Endless())), DataLoader(range(5), 2)
            next(iter(valid))
            for _ in nbddp.progress(range(3), "epochs"):
                next(stream)
                for _ in valid:
                    for _ in nbddp.progress(iter("ab")): pass
        main()
    """)
    assert [line for line in summary(result) if line.startswith("rank")] == [
        "rank 0: Endless, epoch 1, 3 batches",
        "rank 0: valid, epoch 3, 3/3 batches",
        "rank 0: epochs, 3/3",
        "rank 0: main, line 10, 2",
    ]


def test_loaders_in_a_dict_go_by_their_keys(desk):
    result = desk.run("""
        %%ddp -n 1
        loaders = {phase: DataLoader(range(2)) for phase in ("train", "valid")}
        for phase in loaders: list(loaders[phase])
    """)
    assert summary(result)[::2] == [f"rank 0: loaders['{phase}'], epoch 1, 2/2 batches" for phase in ("train", "valid")]


def test_a_pass_goes_on_in_a_later_cell(desk):
    desk.run("%%ddp -n 1\nbatches = iter(DataLoader(range(5))); next(batches), next(batches);")
    assert summary(desk.run("%%ddp\nlist(batches);")) == ["rank 0: range, epoch 1, 5/5 batches"]


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_bars_become_ours(desk, module):
    desk.run(f"from {module} import tqdm, trange")
    cell = desk.start("""
        %%ddp -n 2
        for epoch in trange(2, desc="epochs"):
            bar = tqdm(DataLoader(range(4)), desc=f"pass {epoch}")
            for index, _ in enumerate(bar):
                bar.set_postfix(loss=index)
                if index == 2: gate()
            for _ in tqdm(range(3), leave=False): pass
            for _ in tqdm(range(3), disable=True): pass
        tqdm.write("written")
        with tqdm(total=10, unit="B", desc="by hand") as bar: bar.update(4)
        with tqdm(total=1, leave=False) as bar: bar.total = float("inf"); bar.refresh()
    """)
    live(cell, "rank", lambda found: "".join(found).count("3/4 batches") == 2)
    cell.wait_until(lambda result: "pass 0" in result.widget_values[-1] and "loss=2" in result.widget_values[-1])
    result = finish(desk, cell)
    assert (result.lines, result.stderr) == (["written", "[rank 1] written"], "")
    assert [line for line in summary(result) if line.startswith("rank 1")] == [
        "rank 1: epochs, 2/2",
        "rank 1: pass 1, epoch 2, 4/4 batches, loss=3",
        "rank 1: by hand, 4/10 B",
    ]


def test_a_tqdm_bar_that_was_left_open_stays_out_of_later_cells(desk):
    assert desk.run("%%ddp -n 1\nimport tqdm\nbar = tqdm.tqdm(total=3); bar.update(); bar.refresh()").displays
    assert desk.run("%%ddp\ntqdm.tqdm.write('a line'); bar.close()").displays == []


def test_a_tqdm_bar_for_a_file_stays_the_users(desk):
    result = desk.run("""
        %%ddp -n 1
        import io, tqdm
        list(tqdm.tqdm(range(3), file=(file := io.StringIO()))); print("3/3" in file.getvalue())
    """)
    assert (result.lines, result.displays) == (["True"], [])


def test_a_front_end_without_widgets_still_sees_progress(desk):
    cell = desk.start(f"%%ddp -n 2{LOOP.replace('LOADER', 'DataLoader')}")
    cell.wait_until(lambda result: result.displays and result.displays[0].get("text/plain", "").count("3/8") == 2)
    assert WIDGET not in cell.result.displays[0] and cell.result.displays[0]["text/html"].count("3/8") == 2
    finish(desk, cell)


def test_text_and_off_modes(desk):
    (desk.folder / "go").touch()
    cell = f"%%ddp -n 2{LOOP.replace('LOADER', 'DataLoader')}"
    desk.run("%env NBDDP_PROGRESS=text")
    result = desk.run(cell)
    assert (result.displays, result.widget_values) == ([{"text/plain": "\n".join(FINAL)}], [])
    desk.run("%env NBDDP_PROGRESS=off")
    assert desk.run(cell).displays == desk.run("list(nbddp.progress(range(3)));").displays == []
    desk.run("del os.environ['NBDDP_PROGRESS']")


def test_a_slow_pull_does_not_show_the_bars_again(desk):
    desk.run("class Slow:\n    def __reduce__(self): time.sleep(0.5); return int, ()")
    assert summary(desk.run("%%ddp -n 1 -o slow\nslow = Slow()\nlist(DataLoader(range(2)));"))


def test_the_dashboard_comes_back_after_clear_output(desk):
    result = desk.run("%%ddp -n 1\nfor _ in DataLoader(range(2)): __import__('IPython').display.clear_output()")
    last_clear = max(at for at, each in enumerate(result.messages) if each["msg_type"] == "clear_output")
    assert any(each["msg_type"] == "display_data" for each in result.messages[last_clear:])
    assert "2/2" in [each for each in result.displays if each][-1]["text/plain"]


def test_the_kernels_loaders_show_nothing_unless_asked(desk):
    assert desk.run("list(DataLoader(range(4), num_workers=1));").displays == []


def test_progress_passes_items_and_length_on_and_refuses_nonsense(desk):
    assert desk.value("(list(bar := nbddp.progress('abc')), list(bar), len(bar))") == (list("abc"), list("abc"), 3)
    assert desk.value("len(nbddp.progress(iter(()), total=7))") == 7
    assert "progress(range(5))" in desk.fail("nbddp.progress(5)", "TypeError").traceback
    assert "but is -1" in desk.fail("nbddp.progress([], total=-1)", "ValueError").traceback


def test_logged_values_draw_curves_and_feed_pandas(desk):
    cell = desk.start("""
        %%ddp -n 2
        total = torch.zeros((), requires_grad=True) + 0
        for index in range(3):
            total += 1 + nbddp.rank()
            nbddp.log(loss=total)
        if nbddp.rank() == 0: nbddp.log(accuracy=np.float32("nan"), epoch=1)
        gate(); print(len(nbddp.history()))
    """)
    for words in ("loss 4.5 at step 2", "accuracy NaN at step 2 ✕ NaN or inf at 2"):
        cell.wait_until(lambda result, words=words: words in "".join(rows("".join(result.widget_values), "curve")))
    result = finish(desk, cell)
    assert result.lines == ["4", "[rank 1] 3"] and summary(result)[0] == "loss 4.5 at step 2"
    desk.run("%%ddp\nprint('a run that logs nothing')")
    desk.run("import pandas; table = pandas.DataFrame(nbddp.history())")
    assert desk.value("nbddp.history()[:2]") == [{"rank": rank, "step": 0, "loss": 1 + rank} for rank in (0, 1)]
    assert desk.value("table.groupby('step').loss.mean().to_dict()") == {0: 1.5, 1: 3, 2: 4.5}
    assert desk.value("[repr(each) for each in nbddp.history() if 'epoch' in each]") == [
        "{'rank': 0, 'step': 2, 'accuracy': nan, 'epoch': 1}"
    ]


def test_the_history_survives_an_error_and_works_in_the_kernel(desk):
    desk.fail("%%ddp -n 1\nnbddp.log(step=7, loss=1); 1 / 0")
    assert desk.value("nbddp.history()") == [{"rank": 0, "step": 7, "loss": 1}]
    result = desk.run("for n in range(2): nbddp.log(loss=n / 2)\nprint(len(nbddp.history()))")
    assert (result.lines, summary(result)) == (["2"], ["loss 0.5 at step 1"])
    assert desk.value("[each['loss'] for each in nbddp.history()]") == [0, 0.5]


@pytest.mark.exhaustive
def test_a_million_steps_are_kept_and_shown_at_a_bounded_rate(desk):
    result = desk.run("%%ddp -n 1\nfor step in nbddp.progress(range(1_000_000)): nbddp.log(loss=step)")
    seconds = (result.messages[-1]["header"]["date"] - result.messages[0]["header"]["date"]).total_seconds()
    assert len(result.messages) < 60 + 8 * seconds and max(map(len, result.widget_values)) < 40_000
    assert desk.value("(len(kept := nbddp.history()), kept[-1]['loss'])") == (1_000_000, 999_999)


SCRIPT = """
import nbddp, torch
def job():
    for _ in torch.utils.data.DataLoader(range(4)): nbddp.log(loss=0.5)
    print("end")
if __name__ == "__main__":
    nbddp.launch(job, nprocs=1)
    print(len(nbddp.history()))
    for _ in nbddp.progress(torch.utils.data.DataLoader(range(4), num_workers=1), "own"): pass
"""


def test_a_script_gets_text(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True, timeout=PATIENCE
    )
    assert done.stdout == "end\n4\n" and "\r" not in done.stderr
    assert {
        "rank 0: range, epoch 1, 4/4 batches",
        "range: 4 samples: 4 read, 0 twice, 0 missed; 4 batches",
        "loss 0.5 at step 3",
        "own, epoch 1, 4/4 batches (by worker: 4)",
    } <= set(done.stderr.splitlines())


def test_terminal_ipython_redraws_one_line(tmp_path):
    cell = "%%ddp -n 1\nimport os, time, nbddp\nfor n in nbddp.progress(range(4), 'mine'):\n"
    cell += "    while n == 2 and not os.path.exists('go'): time.sleep(0.01)"
    code = f"get_ipython().run_cell('%load_ext nbddp'); get_ipython().run_cell({cell!r});"
    ours, theirs = pty.openpty()
    env = {**os.environ, "IPYTHONDIR": str(tmp_path), "COLUMNS": "100"}
    with started([sys.executable, "-m", "IPython", "-c", code], cwd=tmp_path, stderr=theirs, env=env) as ipython:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            seen = b""
            while b"mine, 2/4" not in seen:
                seen += terminal.read(1000)
            (tmp_path / "go").touch()
            while b"\r\x1b[Krank 0: mine, 4/4\r\n" not in seen:
                seen += terminal.read(1000)
        ipython.wait(PATIENCE)
    assert seen.count(b"\n") == 1


def test_log_and_progress_need_neither_torch_nor_ipython(tmp_path):
    code = """
        import sys, nbddp
        for n in nbddp.progress(range(2)): nbddp.log(n=n)
        print(nbddp.history()[-1], nbddp.findings(), {"torch", "IPython", "ipywidgets"} & sys.modules.keys())
    """
    assert run_python(tmp_path, code) == "{'rank': 0, 'step': 1, 'n': 1} [] set()\n"


def test_torch_is_watched_when_imported_later_and_left_as_it_was_after_unloading(new_kernel):
    kernel = new_kernel(NBDDP_PREWARM="0")
    kernel.run("%load_ext nbddp")
    cell = """
        import torch
        sampler = torch.utils.data.DistributedSampler(range(50), 1, 0)
        for _ in range(2): list(torch.utils.data.DataLoader(sampler.dataset, sampler=sampler))
    """
    assert "same-order" in kernel.run(cell).stderr
    kernel.run("%unload_ext nbddp")
    assert kernel.run(cell).stderr == ""
    assert kernel.value("hasattr(torch.utils.data.DataLoader.__iter__, '__wrapped__')") is False
    kernel.run("%load_ext nbddp")
    assert kernel.run(cell).stderr.count("same-order") == 1
