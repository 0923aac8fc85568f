"""Code written for torchrun runs in a cell unchanged, twice in a row, with its replicas in step."""

import pytest
from harness import EXHAUSTIVE

DATA = """
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
def weights(model): return [weight.detach().flatten()[:8].tolist() for weight in model.parameters()]
"""

SCRIPTS = {
    "torch": """
import os, sys
from torch.distributed import destroy_process_group, init_process_group
def main():
    global model, start
    init_process_group(backend, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    device = int(os.environ["LOCAL_RANK"]) if backend == "nccl" else "cpu"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
    for x, y in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
        optimizer.zero_grad(); (model(x.to(device)) - y.to(device)).square().mean().backward(); optimizer.step()
        steps.append(x.sum().item())
    destroy_process_group()
if __name__ == "__main__":
    sys.exit(main())
""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator()
model = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(data, 4)
)
start = weights(model)
for x, y in loader:
    optimizer.zero_grad(); accelerator.backward((model(x) - y).square().mean()); optimizer.step()
    steps.append(x.sum().item())
accelerator.end_training()
""",
    "lightning": """
import lightning
class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, index):
        steps.append(batch[0].sum().item())
        self.log("train/loss", loss := (self.layer(batch[0]) - batch[1]).square().mean(), on_epoch=True)
        return loss
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
model = Regressor()
start = weights(model)
trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=1, logger=False, log_every_n_steps=2)
trainer.fit(model, torch.utils.data.DataLoader(data, 4))
""",
    "transformers": """
import transformers
config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50, n_positions=8)
model = transformers.GPT2LMHeadModel(config)
model.transformer.wte.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].tolist()))
start = weights(model)
rows = [{"input_ids": [n] * 4, "labels": [n] * 4} for n in range(32)]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=1, learning_rate=0.1, report_to=[],
    use_cpu=backend == "gloo", logging_steps=2,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
""",
}


def assert_its_metrics_show(notebook, name, result):
    history = notebook.value("nbddp.history()")
    if name == "transformers":
        own = notebook.by_rank("trainer.state.log_history")[0]
        assert history == [{"rank": 0} | each for each in own]
        assert [each["step"] for each in history if "loss" in each] == [2, 4]
    else:
        for key, steps in (("train/loss_step", [1, 3]), ("train/loss_epoch", [3])):
            logged = [each for each in history if key in each]
            assert [(each["step"], each["rank"]) for each in logged] == [(n, rank) for n in steps for rank in (0, 1)]
            assert [each[key] for each in logged[-2:]] == notebook.by_rank(f"trainer.callback_metrics[{key!r}].item()")
    assert any("<svg" in each.get("text/html", "") for each in result.displays)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(("gloo", name) for name in SCRIPTS),
        # test_set_up_in_the_kernel.py has the frameworks on GPUs too.
        *(pytest.param("nccl", name, marks=pytest.mark.gpu(2)) for name in (SCRIPTS if EXHAUSTIVE else ["torch"])),
    ],
)
def test_a_script_runs_twice_with_its_replicas_in_step(notebook, name, backend):
    notebook.run(f"{DATA}backend = {backend!r}")
    for _ in range(2):
        result = notebook.run(f"%%ddp -n 2\nsteps = []{SCRIPTS[name]}")
        if name in ("lightning", "transformers"):
            assert_its_metrics_show(notebook, name, result)
        (one, start, seen), (other, _, also_seen) = notebook.by_rank("(weights(model), start, steps)")
        assert one == other != start
        assert len(seen) == len(also_seen) == 4 and not any(step in seen for step in also_seen)
    assert notebook.by_rank("torch.distributed.get_backend() == backend") == [True, True]
    notebook.run("%ddp pull model")
    assert notebook.value("weights(model)") == one


def test_accelerates_accumulation_starts_afresh_after_a_fault(notebook):
    notebook.run(DATA)
    notebook.fail("""
        %%ddp -n 2
        accelerator, model = __import__("accelerate").Accelerator(gradient_accumulation_steps=4), torch.nn.Linear(4, 1)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(data, 2)
        )
        def epoch(failing=None):
            for index, (x, y) in enumerate(loader):
                with accelerator.accumulate(model):
                    assert (index, nbddp.rank()) != (failing, 1)
                    accelerator.backward((model(x) - y).square().mean()); optimizer.step(); optimizer.zero_grad()
        epoch(5)
    """)
    notebook.run("%%ddp\nepoch()")
    one, other = notebook.by_rank("weights(model)")
    assert one == other


def test_a_script_that_asks_for_another_group_is_told(notebook):
    result = notebook.run("%%ddp -n 2\ntorch.distributed.init_process_group('nccl')")
    assert "asked for nccl, but these ranks use gloo" in result.stderr
    assert (
        "world_size=4, but here it is 2"
        in notebook.fail("%%ddp\ntorch.distributed.init_process_group(world_size=4)").traceback
    )
