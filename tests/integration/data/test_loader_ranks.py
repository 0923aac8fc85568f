"""The loader in real ranks."""

import fashion
import pytest
from harness import eventually, need

FLAT = "[index for batch in {} for index in batch.tolist()]"


def read_once(notebook, loader, size):
    """Runs a pass on all ranks, checks that it covers the data, and returns its order by rank."""
    orders = notebook.by_rank(FLAT.format(loader))
    assert sorted(index for order in orders for index in order) == list(range(size))
    return orders


def test_each_rank_gets_five_batches_of_1000_samples_and_six_of_1001(notebook):
    for size, steps in ((1000, 5), (1001, 6)):
        notebook.run(f"loader = nbddp.DataLoader(range({size}), 100, shuffle=True, num_workers=2)")
        assert notebook.by_rank("(len(loader), sum(1 for _ in loader))") == [(steps, steps)] * 2
        assert read_once(notebook, "loader", size) != read_once(notebook, "loader", size)


def test_accuracy_summed_over_three_ranks_is_the_single_process_count(notebook):
    need(fashion.FOLDER.exists(), "Debian's dataset-fashion-mnist")
    notebook.run(fashion.DATASET)
    notebook.run("""
        test = Fashion("t10k", transform=lambda image: torch.from_numpy(image).flatten().double())
        means = torch.tensor(np.stack([test.images[test.labels == y].mean(0).round().ravel() for y in range(10)]))
        def evaluate(loader):
            counts = {"right": 0, "seen": 0}
            for x, y in loader:
                counts["right"] += int(((2 * x @ means.T - (means**2).sum(1)).argmax(1) == y).sum())
                counts["seen"] += len(y)
            return nbddp.reduce(counts)
    """)
    alone = notebook.value("evaluate(torch.utils.data.DataLoader(test, 256))")
    assert alone["seen"] == 10_000 and alone["right"] > 6000
    notebook.run("%ddp start -n 3")
    assert notebook.by_rank("evaluate(nbddp.DataLoader(test, 256, num_workers=1))") == [alone] * 3


@pytest.mark.parametrize("options", ["shuffle=True", "shuffle=True, seed=3", "sampler=DistributedSampler(range(40))"])
def test_ranks_agree_after_peeks_lone_passes_and_interrupts(notebook, options):
    notebook.run(f"""
        %%ddp
        from torch.utils.data import DistributedSampler
        loader = nbddp.DataLoader(range(40), 2, num_workers=1, {options})
        if nbddp.rank() == 0:
            next(iter(loader))
        counts = sum(nbddp.reduce(batch.bincount(minlength=40)) for batch in loader)
        assert counts.tolist() == [1] * 40
    """)
    orders = [read_once(notebook, "loader", 40)]
    notebook.run("%%ddp --ranks 1\nlist(loader); list(loader);")
    orders.append(read_once(notebook, "loader", 40))
    running = notebook.start("""
        %%ddp
        for epoch in range(1 + 2 * nbddp.rank()):
            list(loader)
        torch.distributed.barrier()
        print("apart", flush=True)
        for batch in loader:
            __import__("time").sleep(600)
    """).wait_for("apart")
    notebook.interrupt()
    assert running.finish().error == "KeyboardInterrupt"
    orders.append(read_once(notebook, "loader", 40))
    assert orders[0] != orders[1] != orders[2] != orders[0]


def test_a_loader_from_the_kernel_resumes_and_is_reproducible(notebook):
    def run(seed):
        notebook.run(f"torch.manual_seed({seed})\nloader = nbddp.DataLoader(range(40), 2, shuffle=True)")
        return read_once(notebook, "loader", 40), read_once(notebook, "loader", 40)

    assert run(0) == run(0) != run(1)
    notebook.run("loader = nbddp.DataLoader(range(40), 2, shuffle=True, seed=0, num_workers=1)")
    epochs = [read_once(notebook, "loader", 40) for _ in range(2)]
    notebook.run("list(loader);")
    assert notebook.run("%%ddp\nlist(loader);").notes == []
    notebook.run("loader.set_epoch(1)")
    assert read_once(notebook, "loader", 40) == epochs[1]


def test_ranks_fetch_and_change_their_datasets_independently(notebook):
    notebook.run("""
        class Levels(torch.utils.data.Dataset):
            level = 0
            def __len__(self): return 12
            def __getitem__(self, index): return index + self.level
        data = Levels()
    """)
    notebook.run("""
        %%ddp
        loader, seen = nbddp.DataLoader(data, 2, num_workers=2), []
        for batch in loader:
            seen += batch.tolist()
            if nbddp.rank() == 1:
                data.level += 100
                seen += loader.fetch(torch.tensor([[0, 0]])).tolist()
    """)
    assert notebook.by_rank("seen") == [[0, 2, 4, 6, 8, 10], [1, 3, 100, 100, 105, 107, 200, 200, 209, 211, 300, 300]]


def test_the_bars_show_each_worker(notebook):
    result = notebook.run(
        "%%ddp\ntrain = nbddp.DataLoader(range(40), 2, num_workers=2)\nfor _ in range(2): list(train)"
    )
    *lines, coverage = result.displays[0]["text/plain"].splitlines()
    assert len(lines) == 2 and result.displays[0]["text/html"].count("nbddp-worker") == 4
    assert coverage == "train: 40 samples: 40 read, 0 twice, 0 missed; 10 batches on each rank"
    for rank, line in enumerate(lines):
        start, shares = line.removesuffix(")").split(" (by worker: ")
        assert start == f"rank {rank}: train, epoch 2, 10/10 batches"
        assert sum(map(int, shares.split(", "))) == 10


def test_warm_workers_print_under_the_present_cell_and_end_with_their_loader(notebook):
    notebook.run("%%ddp\nloader = nbddp.DataLoader(range(4), 2, num_workers=1)\nlist(loader);")
    assert notebook.run("%%ddp\nloader.collate_fn = print\nnext(iter(loader))").lines[0] == "[0, 2]"
    for _ in range(5):
        notebook.run("%%ddp\nloader = nbddp.DataLoader(range(4), num_workers=2)\nfor batch in loader: break")
    assert eventually(lambda: notebook.by_rank("len(__import__('psutil').Process().children())") == [2, 2])


def test_a_workers_fault_names_the_index_and_the_ranks_go_on(notebook):
    notebook.run("""
        class Faulty(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index):
                if index == 5 and self.fault:
                    self.fault()
                return index
        data = Faulty()
    """)
    notebook.run("%%ddp\nloader = nbddp.DataLoader(data, 2, num_workers=1)")
    for fault, words in [
        ("1 / 0", ["while reading index 5.", "line 5, in __getitem__", "Cell In["]),
        ("__import__('os').abort()", ["killed by SIGABRT while reading indices [5, 7]", "Its last line was Cell In["]),
    ]:
        text = notebook.fail(f"%%ddp\ndata.fault = lambda: {fault}\nfor batch in loader: nbddp.reduce(1)").traceback
        assert all(word in text for word in words), text
        notebook.run("%%ddp\ndata.fault = None")
        read_once(notebook, "loader", 8)


def test_accelerate_splits_it_once(notebook):
    notebook.run("""
        %%ddp
        import accelerate
        prepared = accelerate.Accelerator(cpu=True).prepare(nbddp.DataLoader(range(40), 5))
    """)
    read_once(notebook, "prepared", 40)


def test_lightning_splits_it_once(notebook):
    notebook.run("""
        %%ddp
        import lightning
        class Notes(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
            def training_step(self, batch):
                self.seen += batch.tolist()
                return self.weight * 2
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer, model = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet), Notes()
        trainer.fit(model, nbddp.DataLoader(range(20), 5, shuffle=True, num_workers=1))
    """)
    first = read_once(notebook, "[torch.tensor(model.seen[:10])]", 20)
    assert first != read_once(notebook, "[torch.tensor(model.seen[10:])]", 20)
