"""`%ddp check` and `python -m nbddp check`."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from harness import LONGEST_RUN, PATIENCE, ROOT, small_mounts, started

from nbddp._check.fixes import GpuSetup, Setting, fix_for

NBDDP = [sys.executable, "-m", "nbddp"]
STAGES = ("versions", "devices", "collective", "training", "workers", "error", "stop")
ALL_OK = dict.fromkeys(STAGES, "ok")


def verdicts(output):
    return dict(re.findall(r"^(\w+) +(ok|FAILED|skipped|not finished)", output, re.MULTILINE))


def failing_at(stage):
    return ALL_OK | {stage: "FAILED"} | dict.fromkeys(STAGES[STAGES.index(stage) + 1 :], "skipped")


def command(*words, prefix=(), env=None):
    return subprocess.run([*prefix, *NBDDP, *words], env=env, capture_output=True, text=True, timeout=LONGEST_RUN)


@pytest.mark.gpu(2)
def test_a_sound_machine_passes_and_the_notebook_is_left_alone(notebook):
    notebook.run("import os, random\n%ddp start -n 1")
    notebook.run("%%ddp\nkept = os.getpid()\nnbddp.log(loss=1.5)")
    kept = notebook.by_rank("kept")
    state = """(
        sorted(name for name in globals() if name[0] != '_'), dict(os.environ), nbddp.history(), str(nbddp.findings()),
        random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(),
        torch.cuda.is_initialized())"""
    before = notebook.value(state)
    result = notebook.run("%ddp check")
    assert verdicts(result.stdout) == ALL_OK, result.stdout
    assert "2 ranks on GPU 0,1 with nccl" in result.stdout and "pinned memory" in result.stdout
    assert (result.stderr, result.displays, result.widget_values) == ("", [], [])
    assert notebook.value(state) == before
    assert notebook.by_rank("kept") == notebook.by_rank("os.getpid()") == kept


@pytest.mark.gpu(2, simulated=True)
@pytest.mark.exhaustive
def test_a_hang_names_a_fix_that_works_and_the_stop_button_ends_the_check(new_kernel, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    notebook = new_kernel(SIMULATED_GPU_BROKEN_P2P="1", NBDDP_PREWARM="0", TMPDIR=str(temp))
    notebook.run("%load_ext nbddp\nfrom nbddp._check import watchdog")
    usual = notebook.value("watchdog.STAGE_SECONDS")
    output = notebook.run("watchdog.STAGE_SECONDS = 0\n%ddp check").stdout
    assert verdicts(output) == failing_at("collective"), output
    assert "It hung" in output and "since collective failed" in output

    notebook.run(f"watchdog.STAGE_SECONDS = {usual}\n" + re.search("`(%env .*?)`", output)[1])
    running = notebook.start("%ddp check").wait_for("\ntraining")
    notebook.interrupt()
    result = running.finish()
    assert result.error == "KeyboardInterrupt"
    assert verdicts(result.stdout)["collective"] == "ok" and result.stdout.endswith("not finished\n")
    # The kernel's own janitor and folder are all that is left.
    assert len(psutil.Process(notebook.pid).children(recursive=True)) == len(list(temp.glob("nbddp-*"))) == 1
    assert notebook.value("'torch' in __import__('sys').modules") is False


@pytest.mark.exhaustive
def test_small_shared_memory_fails_the_workers_and_no_other_stage(tmp_path):
    # A stock worker's socket is in the temp folder, and its path would be too long in the test's own.
    done = command("check", prefix=[*small_mounts(tmp_path, shm="64m"), "env", "-u", "TMPDIR"])
    assert (done.returncode, verdicts(done.stdout)) == (1, ALL_OK | {"workers": "FAILED"}), done.stdout
    problem, _, fix = done.stdout.partition("Fix: ")
    assert re.search("shared memory|Bus error", problem) and "--shm-size" in fix


def test_gpus_that_torch_cannot_see_are_a_failure(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Driver/library version mismatch'\nexit 18\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "999"}
    done = command("check", env=env)
    assert (done.returncode, verdicts(done.stdout)) == (1, failing_at("devices")), done.stdout
    assert "Reboot" in done.stdout


@pytest.mark.parametrize(("number", "exitcode"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["Ctrl-C", "kill"])
def test_the_command_can_be_ended_at_once(number, exitcode):
    with started([*NBDDP, "check"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.read(len("versions")) == "versions"
        process.send_signal(number)
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", exitcode)


def test_the_command_line_names_both_commands_and_refuses_bad_options():
    assert "{check,join}" in command("--help").stdout and "{check,join}" in command().stderr
    for options, words in ((["-n", "0"], "from 1 to 256"), (["--devices", "0"], "no GPU 0: torch sees 0 GPUs")):
        done = command("check", *options)
        assert done.returncode == 2 and words in done.stderr


def test_wrong_results_are_noticed(notebook):
    notebook.run("%%ddp -n 2\n" + (ROOT / "nbddp/_check/cell.py").read_text())
    for problem, cell in {
        "ranks' weights differ": "training.model = training.module\ntraining.train(5)\ntraining.compare(5)",
        "those of a single process": "training.train(4)\ntraining.compare(5)",
        "not finite": "training.module[0].bias.data[0] = torch.nan\ntraining.train_on(5)",
        "so far was lost": "training.train_on(5)",
        "all_reduce gave wrong values": "dist.all_reduce = lambda values: None\ntime_all_reduce(64)",
    }.items():
        assert problem in notebook.fail(f"%%ddp\ntraining = Training()\n{cell}").traceback


NCCL = GpuSetup("13.0", "580.65", backend="nccl", wants_gpus=True)


@pytest.mark.parametrize(
    ("stage", "problem", "facts", "environment", "words"),
    [
        ("devices", "", GpuSetup("", "550.54", wants_gpus=True), {}, "CPU only. Install a build of torch for CUDA 12"),
        ("devices", "", GpuSetup("13.0", "550.54", wants_gpus=True), {}, "from 550.54 to 580 or later"),
        ("devices", "torch sees no GPU", NCCL, {"CUDA_VISIBLE_DEVICES": "7"}, "`export CUDA_VISIBLE_DEVICES=0`"),
        ("devices", "no kernel image is available", NCCL, {}, "compute capability"),
        ("training", "CUDA out of memory", NCCL, {}, "Free the GPUs"),
        ("collective", "It hung", NCCL, {}, "`export NCCL_P2P_DISABLE=1`"),
        ("collective", "It hung", NCCL, {"NCCL_P2P_DISABLE": "1"}, "`--backend gloo`"),
        ("collective", "creating shared memory segment /dev/shm/nccl-a", NCCL, {}, "`export NCCL_SHM_DISABLE=1`"),
        ("collective", "It hung", GpuSetup(backend="gloo"), {}, "fewer ranks"),
    ],
)
def test_the_fix_fits_the_failure(stage, problem, facts, environment, words):
    assert words in fix_for(stage, problem, facts, Setting(False, environment, 2**26))
