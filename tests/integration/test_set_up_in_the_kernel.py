"""Frameworks' objects act in a rank as if they had been made there, and work in the kernel when they come back."""

import ast
import os
import re
import subprocess
import sys

import pytest
from doctor_programs import told
from framework_scripts import IMPORTS, SCRIPTS
from harness import EXHAUSTIVE, LONGEST_RUN, started

# The splits that are refused, the second only with two GPUs, by how many parts are in ordinary cells.
PREPARED_IN_KERNEL, SFT_IN_KERNEL = ("accelerate", 3), ("SFTTrainer", 3)


def script_for_torchrun():
    report = "open(f'{name}.{os.environ[\"RANK\"]}', 'w').write(repr(outcome))"
    reset = "accelerate.state.AcceleratorState._reset_state()"
    runs = ["\n".join([f"name = {name!r}", *parts, report, reset]) for name, parts in SCRIPTS.items()]
    return "\n".join([IMPORTS, *runs, "torch.distributed.barrier()", "os._exit(0)"])


def with_frameworks(new_kernel):
    notebook = new_kernel()
    notebook.run("%load_ext nbddp\nimport nbddp")
    notebook.run(IMPORTS)
    return notebook


def line_to_move(text):
    return re.search(r"Move this line into the %%ddp cell.*\n  Cell In\[\d+\], line \d+: (.*)", text)[1]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", ["cpu"] * EXHAUSTIVE + [pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_every_split_between_the_cells_trains_as_the_script_does(new_kernel, tmp_path, gpu_environment, device):
    (tmp_path / "script.py").write_text(script_for_torchrun())
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "script.py"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (gpu_environment or {"ACCELERATE_USE_CPU": "true"})
    with started(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as torchrun:
        notebook = with_frameworks(new_kernel)
        errors = torchrun.communicate(timeout=LONGEST_RUN)[1]
    assert torchrun.returncode == 0, errors.decode()
    for name, parts in SCRIPTS.items():
        expected = [ast.literal_eval((tmp_path / f"{name}.{rank}").read_text()) for rank in range(2)]
        assert expected[0][0] == 4 and expected[0][2] == expected[1][2]
        for count in range(len(parts)):
            for part in parts[: count - 1] if count else ():
                notebook.run(part)
            if (name, count) == SFT_IN_KERNEL and device == "gpu":
                assert line_to_move(notebook.fail(parts[2], "ValueError").stderr).startswith(
                    "trainer = trl.SFTTrainer("
                )
                count -= 1
            elif count:
                notebook.run(parts[count - 1])
            if (name, count) == PREPARED_IN_KERNEL:
                assert line_to_move(notebook.fail(f"%%ddp -n 2\n{parts[3]}", "SendError").traceback) == parts[2]
                count -= 1
                notebook.run("\n".join(parts[:count]))
            result = notebook.run("\n".join(["%%ddp -n 2", *parts[count:]]))
            assert notebook.by_rank("outcome") == expected, (name, count)
            assert "nbddp doctor" not in told(result) and "not as nbddp expects" not in result.stderr
    if device == "gpu":
        models_spread_by_device_map(notebook)


def models_spread_by_device_map(notebook):
    notebook.run("""
        model = accelerate.dispatch_model(gpt(), {
            **dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.drop", "lm_head"], 0),
            **dict.fromkeys(["transformer.h", "transformer.ln_f"], 1),
        })
        arguments = transformers.TrainingArguments("out", **OPTIONS)
    """)
    notebook.run("%%ddp -o model\ntransformers.Trainer(model, arguments, train_dataset=rows).train()")
    assert notebook.by_rank("[str(each) for each in {p.device for p in model.parameters()}]") == [
        ["cuda:0"],
        ["cuda:1"],
    ]
    assert notebook.by_rank("weights(model)") == [notebook.value("weights(model)")] * 2
    assert notebook.value("tuple(model.generate(torch.tensor([[1]]), min_new_tokens=2, max_new_tokens=2).shape)") == (
        1,
        3,
    )
    notebook.run("layers = [torch.nn.Linear(2, 2) for _ in 'ab']\nbig = torch.nn.Sequential(*layers)")
    notebook.run("big = accelerate.dispatch_model(big, {'0': 0, '1': 'cpu'})")
    assert 'device_map={"": nbddp.device()}' in notebook.fail("%%ddp\nbig", "SendError").traceback


@pytest.mark.timeout(600)
def test_what_people_do_around_the_training_cell(new_kernel):
    """In one group, since each new one would import the frameworks again."""
    notebook = with_frameworks(new_kernel)
    notebook.run("%ddp start -n 2")
    for case in CASES:
        case(notebook)


def in_step(notebook, model="model"):
    one, other = notebook.by_rank(f"weights({model})")
    return one == other


def a_model_comes_back_from_trl_ready_to_generate_and_draws_no_line(notebook):
    notebook.run("\n".join(SCRIPTS["SFTTrainer"][:2]))
    for _ in range(2):
        notebook.run("""
            %%ddp -o model
            trl.SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer).train()
            tokenizer(["1 2 3", "4"], padding=True, truncation=True, max_length=2)
        """)
        result = notebook.run("""
            print(model.generate(**tokenizer("1 2", return_tensors="pt"), min_new_tokens=2, max_new_tokens=2).shape[1])
            model.save_pretrained("saved")
        """)
        assert result.lines == ["4"] and result.notes == []
    assert notebook.by_rank("weights(model)") == [notebook.value("weights(model)")] * 2
    assert notebook.value("str(model.transformer.h[0].mlp.c_fc(torch.ones(16)).dtype)") == "torch.float32"


def another_precision_needs_no_restart_and_spoils_no_earlier_accelerator(notebook):
    cell = """
        first = accelerate.Accelerator(mixed_precision="bf16")
        second = accelerate.Accelerator(mixed_precision="no")
        transformers.TrainingArguments("out", **OPTIONS)
        seen = []
        for accelerator in (first, second):
            with accelerator.autocast():
                seen.append((accelerator.mixed_precision, torch.is_autocast_enabled("cpu")))
    """
    notebook.run(cell)
    notebook.run(f"\n        %%ddp{cell}")
    assert notebook.by_rank("seen") == [notebook.value("__import__('copy').copy(seen)")] * 2
    assert notebook.by_rank("seen")[0] == [("bf16", True), ("no", False)]


def a_trainer_that_has_evaluated_or_trained_in_the_kernel_still_trains_on_all_ranks(notebook):
    make = "trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)"
    notebook.run(f"model, arguments = gpt(), transformers.TrainingArguments('out', bf16=True, **OPTIONS)\n{make}")
    notebook.run("trainer.evaluate(); trainer.train()\ntorch.manual_seed(5)")
    assert "nbddp" not in notebook.run("%%ddp -o trainer\ntrainer.train()").stderr.replace("nbddp: The kernel's", "")
    assert notebook.by_rank("trainer.state.global_step") == [4, 4] and in_step(notebook)
    assert notebook.by_rank("trainer.is_world_process_zero()") == [True, False]
    notebook.run(
        "loss = trainer.evaluate()['eval_loss']\ntrainer.save_model('saved')\ntrainer.args.learning_rate = 0.5"
    )
    result = notebook.run("%%ddp\nsame = abs(trainer.evaluate()['eval_loss'] - loss) < 1e-3")
    assert result.notes == [] and notebook.by_rank("(same, trainer.args.learning_rate)") == [(True, 0.5)] * 2
    notebook.run(f"%%ddp\nmodel = gpt()\n{make}\ntrainer.evaluate(); trainer.train()")
    assert in_step(notebook)


def tuning_by_hand_brings_each_runs_model_and_a_dataset_stays_current(notebook):
    notebook.run("texts = datasets.Dataset.from_list(rows)")
    for rate in (0.001, 0.1):
        result = notebook.run(f"""
            model, arguments = gpt(), transformers.TrainingArguments("out", **OPTIONS | dict(learning_rate={rate}))
            trainer = transformers.Trainer(model, arguments, train_dataset=texts)
        """)
        assert result.notes == []
        notebook.run("%%ddp -o model\ntrainer.train()")
        assert notebook.by_rank("weights(trainer.model)") == [notebook.value("weights(model)")] * 2
        (line,) = notebook.run("trainer.save_model('saved')").notes
        assert "`%ddp pull trainer model`" in line
        assert notebook.run("%ddp pull trainer model\ntrainer.save_model('saved'); weights(model)").notes == []


def a_loaders_worker_gets_the_arguments_as_its_rank_has_them(notebook):
    notebook.run("""
        arguments = transformers.TrainingArguments("out", **OPTIONS)
        class Indices(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, _): return arguments.process_index
    """)
    assert notebook.by_rank("[int(each) for each in nbddp.DataLoader(Indices(), num_workers=1)]") == [[0], [1]]


def what_cannot_be_set_up_anew_is_refused_with_its_line(notebook):
    notebook.run("""
        class Scaled(transformers.Trainer):
            def __init__(self, *args):
                super().__init__(*args)
                self.scale = self.args.world_size
    """)
    for line in (
        "made = Scaled(gpt(), arguments)",
        "made = lightning.Fabric(devices=2)",
        "made = accelerate.Accelerator().prepare(torch.utils.data.DataLoader(rows))",
    ):
        notebook.run(f"pass\n{line}")
        assert line_to_move(notebook.fail("%%ddp\nmade", "SendError").traceback) == line
    notebook.run("%%ddp -o made\nmade = Scaled(gpt(), arguments)")
    notebook.run("made.args.num_train_epochs = 3")
    assert notebook.by_rank("(made.args.num_train_epochs, made.scale)") == [(3, 2)] * 2
    assert "Make it again in a %%ddp cell" in notebook.fail("%ddp push made", "SendError").traceback
    assert "`devices=2`" in notebook.run("%%ddp\nlightning.Trainer(**QUIET);").notes[0]
    line = "made = lightning.Trainer(strategy='ddp', devices=2)"
    assert line_to_move(notebook.fail(line, "MisconfigurationException").stderr) == line


def accelerates_wrappers_stay_in_the_ranks(notebook):
    notebook.run("\n".join(SCRIPTS["accelerate"][:2]) + "\nscheduler = torch.optim.lr_scheduler.StepLR(optimizer, 99)")
    train = "\n".join([*SCRIPTS["accelerate"][2:], "scheduler = accelerator.prepare(scheduler)"])
    notebook.run(f"%%ddp -o model,optimizer,scheduler,accelerator\n{train}")
    assert notebook.value("(type(optimizer).__name__, type(scheduler).__name__)") == ("Adam", "StepLR")
    assert notebook.value("(int(optimizer.state[model.weight]['step']), accelerator.num_processes)") == (4, 1)
    notebook.run("optimizer.param_groups[0]['lr'] = 0.5")
    assert notebook.by_rank("(optimizer.param_groups[0]['lr'], accelerator.num_processes)") == [(0.5, 2)] * 2


def a_lightning_trainer_comes_back_able_to_test_and_save(notebook):
    notebook.run(SCRIPTS["Lightning"][0])
    notebook.run("trainer = lightning.Trainer(strategy='ddp_notebook', devices=2, max_epochs=1, **QUIET)")
    notebook.run("%%ddp -o model,trainer\ntrainer.fit(model, loader)")
    result = notebook.run(
        "trainer.save_checkpoint('last.ckpt')\n(tested,) = trainer.test(model, loader, verbose=False)"
    )
    assert result.notes == [] and notebook.value("tested['loss']") > 0
    assert notebook.value("int(torch.load('last.ckpt')['optimizer_states'][0]['state'][0]['step'])") == 4
    result = notebook.run(
        "%%ddp\ntrainer.test(model, loader); trainer.fit_loop.max_epochs = 2; trainer.fit(model, loader)"
    )
    assert notebook.by_rank("trainer.global_step") == [8, 8] and in_step(notebook) and result.notes == []
    notebook.run("%ddp pull model trainer\ntrainer.fit_loop.max_epochs = 3\ntrainer.fit(model, loader)")
    assert notebook.value("trainer.global_step") == 16 and notebook.value("float(trainer.callback_metrics['loss'])") > 0


def a_quantized_model_trains_and_comes_back(notebook):
    notebook.run("""
        gpt().save_pretrained("whole")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.GPT2LMHeadModel.from_pretrained("whole", quantization_config=four_bits, device_map="auto")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        # On some processors bitsandbytes repacks the weights for inference, for good, and only those of wider layers.
        for layer in model.modules(): layer.support_avx512bf16_for_cpu = False
        def score(): return round(model.eval()(torch.tensor([[1, 2]])).logits.sum().item(), 4)
        def kinds(): return sorted({type(weight).__name__ for weight in model.parameters()})
    """)
    before = notebook.value("score()")
    assert notebook.by_rank("(score(), kinds())") == [(before, ["Parameter", "Params4bit"])] * 2
    notebook.run("%%ddp -o model\ntransformers.Trainer(model, arguments, train_dataset=rows).train()")
    assert notebook.by_rank("(score(), kinds())") == [notebook.value("(score(), kinds())")] * 2
    assert notebook.value("score()") != before


def with_a_library_that_has_changed_the_training_cell_still_works(notebook):
    turn_off = """
        for feature in __import__("nbddp._compat.registry", fromlist=["_"]).FEATURES.values():
            if feature.library in ("accelerate", "transformers", "lightning"):
                feature.unpatch()
                feature.turn_off("it has changed")
    """
    notebook.run(turn_off)
    notebook.run(f"\n        %%ddp{turn_off}")
    parts = SCRIPTS["Trainer"]
    notebook.run("\n".join(parts[:2]))
    assert line_to_move(notebook.fail(f"%%ddp\n{parts[2]}", "SendError").traceback) == parts[1]
    notebook.run("\n".join(["%%ddp", *parts[1:]]))
    assert notebook.by_rank("outcome[0]") == [4, 4] and in_step(notebook)


CASES = (
    a_model_comes_back_from_trl_ready_to_generate_and_draws_no_line,
    another_precision_needs_no_restart_and_spoils_no_earlier_accelerator,
    a_trainer_that_has_evaluated_or_trained_in_the_kernel_still_trains_on_all_ranks,
    tuning_by_hand_brings_each_runs_model_and_a_dataset_stays_current,
    a_loaders_worker_gets_the_arguments_as_its_rank_has_them,
    what_cannot_be_set_up_anew_is_refused_with_its_line,
    accelerates_wrappers_stay_in_the_ranks,
    a_lightning_trainer_comes_back_able_to_test_and_save,
    a_quantized_model_trains_and_comes_back,
    with_a_library_that_has_changed_the_training_cell_still_works,
)
