"""nbddp.checkpoint in the kernel alone. It stays on in a kernel, so these share one of their own."""

import contextlib
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_cells import DEFINITIONS
from harness import ROOT, SHARED_KERNELS, Notebook, run_python, small_mounts
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

SET_UP = "run = make()\nnbddp.checkpoint('run', every=10, **run)\n"


@pytest.fixture(scope="module")
def _own_kernel(tmp_path_factory):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("kernel"))) as kernel:
        SHARED_KERNELS[__name__] = kernel
        kernel.run(DEFINITIONS + "fit(**(unbroken := make()))")
        yield kernel
        del SHARED_KERNELS[__name__]


@pytest.fixture
def kernel(_own_kernel, tmp_path):
    _own_kernel.run(f"os.chdir({str(tmp_path)!r})")
    return _own_kernel


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_stop_button_waits_for_a_boundary_and_the_run_goes_on_exactly(kernel, tmp_path):
    running = kernel.start(SET_UP + "fit(**run, after_step=wait_at(13))").wait_for("waiting")
    kernel.interrupt()
    (tmp_path / "go").touch()
    assert running.finish().error == "KeyboardInterrupt"
    assert kernel.value("saved_steps('run')") == [10, kernel.value("run['counts']['steps']")]
    kernel.run(SET_UP + "fit(**run)")
    assert kernel.value("(weights(run) == weights(unbroken), saved_steps('run')[-1])") == (True, 30)


def test_a_cell_that_leaves_its_loop_in_mid_step_saves_nothing(kernel):
    result = kernel.run(
        SET_UP
        + """
fit(**run, epochs=1)
for x in run["loader"]:
    run["model"](x).sum().backward()
    break
"""
    )
    assert "did not end at a step boundary" in result.notes[-1]


def test_a_loop_without_a_loader_resumes_exactly(kernel):
    kernel.run("""
        def by_hand(folder, until):
            run = make()
            model, optimizer, counts = run["model"], run["optimizer"], run["counts"]
            nbddp.checkpoint(folder, every=12, model=model, optimizer=optimizer, counts=counts)
            while counts["steps"] < 20:
                optimizer.zero_grad(); model(torch.rand(4, 4)).square().mean().backward(); optimizer.step()
                counts["steps"] += 1
                fail_at(until)(counts["steps"])
            return weights(run)
    """)
    kernel.fail("by_hand('run', 15)", "ZeroDivisionError")
    assert kernel.value("(saved_steps('run'), by_hand('run', 0) == by_hand('other', 0))") == ([12], True)
    assert kernel.value("saved_steps('run')") == [12, 20]


def test_running_the_cell_again_keeps_weights_and_an_edited_learning_rate(kernel):
    kernel.run(SET_UP + "fit(**run, epochs=1)")
    kernel.fail("fit(**run, after_step=fail_at(13))", "ZeroDivisionError")
    kernel.run("before = weights(run)\nrun['optimizer'].param_groups[0]['lr'] = 7\nnbddp.checkpoint('run', **run)")
    assert kernel.value("(weights(run) == before, run['optimizer'].param_groups[0]['lr'])") == (True, 7)
    cell = """
        run["optimizer"] = torch.optim.AdamW(run["model"].parameters(), lr=0.04)
        run["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(run["optimizer"], 0.25)
        nbddp.checkpoint("run", **run)
    """
    for _ in range(2):
        assert "Restored `optimizer` and `scheduler` from step 10" in kernel.run(cell).notes[0]
        found = "(weights(run) == before, run['scheduler'].gamma, run['optimizer'].param_groups[0]['lr'])"
        assert kernel.value(found) == (True, 0.25, 0.02)
        assert kernel.value("len(run['optimizer'].state)") == 6


def test_damage_costs_one_checkpoint_and_nothing_of_others_is_deleted(kernel, tmp_path):
    folder = tmp_path / "run"
    kernel.run(SET_UP + "fit(**run, epochs=2)")
    older, newest = sorted(folder.iterdir())
    whole = contents(newest)
    for path, data in whole.items():
        for damaged in (data[:-9], data[:200] + bytes([data[200] ^ 1]) + data[201:], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            passed, restored = kernel.run(SET_UP).notes
            assert f"{newest} is damaged" in passed and path.name in passed and "from step 10," in restored
            path.write_bytes(data)

    shutil.copytree(older, folder / "best")
    (folder / ".nbddp-partial-of-mine").mkdir()
    (older / "notes.txt").write_text("mine")
    mine = contents(folder).keys() - {newest, *whole}
    shutil.copytree(newest, left := folder / f".nbddp-partial-{'0' * 32}")
    kernel.run("fit(**run, epochs=5)")
    assert mine <= contents(folder).keys() and not newest.exists() and not left.exists()
    assert kernel.value("saved_steps('run')") == [10, 40, 50]


def test_what_cannot_be_restored_is_refused_and_left_untouched(kernel, tmp_path):
    kernel.run(SET_UP + "fit(**run, epochs=1)\nother = make(width=9)\nbefore = weights(other)")
    before = contents(tmp_path)
    for call, error, words in (
        ("'run', **other", "NbddpError", "another model: `model` had 0.weight of shape [8, 4] there"),
        ("'run', optimizer=torch.optim.SGD(run['model'].parameters())", "NbddpError", "of the kind AdamW"),
        ("'run', step=3", "TypeError", "keep it in a dict"),
        ("'run', loader=torch.utils.data.DataLoader([1])", "TypeError", "Use nbddp.DataLoader"),
        ("'run', notes={'f': lambda: 0}", "TypeError", "`notes` cannot be pickled"),
        ("'run', every=0, **run", "ValueError", "every must be"),
        ("'s3://bucket/run', **run", "ValueError", "mounted file system"),
    ):
        assert words in kernel.fail(f"nbddp.checkpoint({call})", error).traceback
    assert kernel.value("weights(other) == before") and contents(tmp_path) == before

    (manifest,) = tmp_path.glob("run/*/nbddp.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    assert "version 2" in kernel.fail(SET_UP, "NbddpError").traceback
    manifest.unlink()
    assert "no whole checkpoint" in kernel.fail(SET_UP, "NbddpError").traceback


def test_weights_with_nan_or_garbage_never_replace_a_checkpoint(kernel):
    kernel.run(SET_UP + "fit(**run, epochs=1)")
    (line,) = kernel.run("run['model'][0].weight.data[0] = torch.nan\nfit(**run)").notes
    assert "`model.0.weight` has NaN in it. Its newest is of step 10." in line
    kernel.run("""
        from nbddp._monitor import current
        from nbddp._rank.recovery import spoiled
        current.boundaries.spoiled_reason = spoiled.reason
    """)
    (_, line) = kernel.run(SET_UP + "spoiled.mark(run['model'].parameters())\nfit(**run)").notes
    assert "a fault has spoiled `model`" in line and kernel.value("saved_steps('run')") == [10]
    assert "Restored `model` and `optimizer` from step 10" in kernel.run("nbddp.checkpoint('run', **run)").notes[0]


def test_training_goes_on_during_a_write(kernel):
    kernel.run("""
        import threading
        from unittest import mock
        trained, stock = threading.Event(), os.fsync
        run = make()
        nbddp.checkpoint("run", every=20, **run)
        with mock.patch("os.fsync", lambda file: (trained.wait(100), stock(file))):
            fit(**run)
            before = saved_steps("run")
            trained.set()
    """)
    assert kernel.value("(before, saved_steps('run'))") == ([], [20, 30])


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    code = """
import sys
sys.stderr, folder = sys.stdout, os.environ["TMPDIR"] + "/run"
run = make()
nbddp.checkpoint(folder, every=10, **run)
fit(**run, after_step=lambda steps: steps == 15 and run["counts"].update(large=torch.zeros(2**20)))
nbddp.checkpoint(folder, **make())
print(os.listdir(folder))
"""
    lines = run_python(tmp_path, DEFINITIONS + code, prefix=small_mounts(tmp_path, temp="1m")).splitlines()
    assert lines[1].endswith("run: No space left on device. Its newest is of step 10.")
    assert "from step 10" in lines[2] and lines[3] == "['checkpoint-000001-step-10']"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_version_1_opens_with_nbddp_and_with_torch_alone(kernel, tmp_path):
    sample = ROOT / "tests/compat/version_1"
    expected = json.loads((sample / "expected.json").read_text())
    (path,) = shutil.copytree(sample / "run", tmp_path / "run").iterdir()
    result = kernel.run(f"""
        import runpy
        sample = runpy.run_path({str(sample / "make_samples.py")!r})
        run, loaders = sample["objects"](), sample["loaders"]()
        nbddp.checkpoint("run", **run)
        for name, each in {expected["loaders"]}.items():
            loaders[name].load_state_dict(each["state"])
            assert [batch.tolist() for batch in loaders[name]] == each["rest"]
    """)
    assert "saved by 2 ranks. They differed in `notes`" in result.notes[0]
    weight, momentum, read = expected["checkpoint"].values()
    assert kernel.value("(run['model'].weight.tolist(), run['notes'])") == (weight, {"rank": 0})
    assert kernel.value("run['optimizer'].state[run['model'].weight]['momentum_buffer'].tolist()") == momentum
    assert sorted(read + kernel.value("torch.cat(list(run['loader'])).tolist()")) == list(range(10))

    model = torch.nn.Linear(2, 1)
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)
    dcp_to_torch_save(path, tmp_path / "all.pt")
    assert model.weight.tolist() == torch.load(tmp_path / "all.pt")["model"]["weight"].tolist() == weight
