import itertools
import time

import pytest
import torch
from harness import EXHAUSTIVE
from torch.utils import data

import nbddp


class Slow(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.1 * (index == 0))
        return index, torch.rand(()).item()


class Stream(data.IterableDataset):
    def __iter__(self):
        return ((index, torch.rand(()).item()) for index in range(12))


class ByWorker(data.IterableDataset):
    at = 0

    def __iter__(self):
        worker = data.get_worker_info().id
        while self.at < 3 + 5 * worker:
            self.at += 1
            yield worker, self.at, torch.rand(()).item()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def make(dataset, workers, **options):
    context = {"multiprocessing_context": "fork"} if workers else {}
    return nbddp.DataLoader(dataset(), 2, num_workers=workers, collate_fn=list, **context, **options)


@pytest.mark.parametrize(
    ("dataset", "options", "workers"),
    [(Slow, {"shuffle": True}, (0, 3)), (Stream, {"shard": True}, (0, 3)), (ByWorker, {}, (2,))],
)
def test_what_workers_have_read_ahead_is_not_lost_whatever_their_number(dataset, options, workers):
    loader = make(dataset, 2, **options)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for count, at in itertools.product(workers, range(5) if EXHAUSTIVE else (0, 3)):
        other = make(dataset, count, **options)
        other.load_state_dict(states[at])
        assert tuple(other) == batches[at + 1 :]


def test_out_of_order_each_batch_still_comes_once():
    expected, read, state = list(make(Slow, 0, seed=0)), [], None
    for count in 2, 1, None:
        loader = make(Slow, 2, seed=0, in_order=False)
        if state:
            loader.load_state_dict(state)
        read += itertools.islice(loader, count)
        state = loader.state_dict()
    assert sorted(read) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [None, 4] if EXHAUSTIVE else [4])
def test_lightning_goes_on_from_each_of_its_checkpoints(tmp_path, limit):
    lightning = pytest.importorskip("lightning")

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(callbacks, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=3, limit_train_batches=limit, callbacks=callbacks, enable_checkpointing=bool(callbacks), **quiet
        )
        trainer.fit(model := Recorder(), nbddp.DataLoader(range(12), 2, shuffle=True), **options)
        return model.seen

    saving = lightning.pytorch.callbacks.ModelCheckpoint
    seen = fit(
        [
            saving(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
            saving(tmp_path, "end-{step}", save_top_k=-1),
        ]
    )
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == (9 if limit else 12)
    for path in paths:
        assert fit([], ckpt_path=path) == seen[int(path.stem.split("=")[1]) :], path.name


@pytest.mark.exhaustive
@pytest.mark.parametrize("rebuilds", [True, False], ids=["with a DistributedSampler", "as it is"])
def test_lightning_goes_on_from_its_checkpoints_in_ranks(notebook, rebuilds):
    pytest.importorskip("lightning")
    notebook.run(f"""
        %%ddp -n 2
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        class Recorder(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
            def training_step(self, batch):
                self.seen.append(batch.tolist())
                return self.weight * 2
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
        def fit(folder, **options):
            saving = ModelCheckpoint(folder, "{{step}}", save_top_k=-1, every_n_train_steps=2)
            trainer = lightning.Trainer(
                max_epochs=2, devices=2, strategy="ddp", callbacks=saving, use_distributed_sampler={rebuilds},
                logger=False, enable_progress_bar=False, enable_model_summary=False,
            )
            trainer.fit(model := Recorder(), nbddp.DataLoader(range(16), 2, shuffle=True), **options)
            return model.seen
        seen = fit("run")
        resumed = {{step: fit("again", ckpt_path=f"run/step={{step}}.ckpt") for step in (2, 4, 6)}}
    """)
    for seen, resumed in notebook.by_rank("(seen, resumed)"):
        assert len(seen) == 8 and resumed == {step: seen[step:] for step in (2, 4, 6)}
