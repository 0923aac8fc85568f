"""gather in real ranks, and the line that points to it."""

import re

import pytest

PREDICT = """
def predict(loader):
    return [2 * batch for batch in loader]
"""


def test_gather_gives_dataset_order_whichever_worker_is_first(notebook):
    notebook.run("""
        %%ddp -n 3
        import multiprocessing
        from torch.utils import data

        def overtaken(samples):
            # The first batch is held back until the loop has had a later one.
            if samples[0] == nbddp.rank():
                assert later.wait(60)
            return torch.tensor(samples)

        class Stream(data.IterableDataset):
            def __iter__(self): return iter(range(20))

        for dataset in (range(20), Stream()):
            later, seen = multiprocessing.Event(), []
            loader = nbddp.DataLoader(dataset, 2, num_workers=2, in_order=False, shard=True, collate_fn=overtaken)
            for batch in loader:
                seen.append(batch)
                later.set()
            assert seen[0][0] != nbddp.rank()
            assert nbddp.gather(seen, loader).tolist() == list(range(20))

        loader = data.DataLoader(range(20), 3, sampler=data.DistributedSampler(range(20)))
        seen = torch.cat(list(loader))
        loader.sampler.set_epoch(1)
        assert nbddp.gather(seen, loader).tolist() == list(range(20))
    """)
    error = notebook.fail("%%ddp\nnbddp.gather(seen[: 7 - nbddp.rank() // 2], loader)").traceback
    assert "ValueError: gather() cannot join these: the value has 6 rows on rank 2" in error
    assert notebook.by_rank("nbddp.gather([nbddp.rank()] * nbddp.rank())") == [[1, 2, 2]] * 3


@pytest.mark.gpu(2)
def test_tensors_come_to_each_ranks_own_gpu(notebook):
    notebook.run("""
        %%ddp -n 2
        loader = nbddp.DataLoader(torch.arange(7.0), 2, shuffle=True)
        batches = [batch.to(nbddp.device()).half() for batch in loader]
        value = {"batches": batches, "rows": list(torch.cat(batches)), "host": torch.cat(batches).cpu()}
        found = nbddp.gather(value, loader)
        found["rows"] = torch.stack(found["rows"])
        found["only rank 1"] = nbddp.gather(found["batches"] if nbddp.rank() else [])
    """)
    for rank, found in enumerate(notebook.by_rank("[(str(each.device), each.tolist()) for each in found.values()]")):
        assert found == [(device, list(range(7))) for device in [f"cuda:{rank}"] * 2 + ["cpu", f"cuda:{rank}"]]


def test_pulling_one_ranks_share_gives_advice_that_works(notebook):
    def advice(result):
        (note,) = result.notes
        assert note.startswith("`preds` holds only rank 0's 11 of the 21 samples.")
        return re.search(r"run `(.*)` in the ranks", note)[1]

    notebook.run(f"{PREDICT}\nloader = nbddp.DataLoader(range(21), 4, shuffle=True)")
    stock = "torch.utils.data.DataLoader(range(21), 4, sampler=torch.utils.data.DistributedSampler(range(21)))"
    for cell in ("preds = torch.cat(predict(loader))", f"stock = {stock}\npreds = predict(stock)"):
        fix = advice(notebook.run(f"%%ddp -n 2 -o preds\n{cell}"))
        assert notebook.run(f"%%ddp -o preds\n{fix}").notes == []
        assert notebook.value("preds.tolist()") == list(range(0, 42, 2))

    notebook.run("%%ddp\npreds = {'x': torch.cat(predict(nbddp.DataLoader(range(21), 4)))}")
    fix = advice(notebook.run("%ddp pull preds"))
    assert notebook.run("%ddp pull preds --rank 1").notes == notebook.run("%ddp pull preds --all").notes == []
    notebook.run(f"%%ddp -o preds\n{fix}")
    assert notebook.value("sorted(preds['x'].tolist())") == list(range(0, 42, 2))

    quiet = notebook.run("""
        %%ddp -o preds,losses,weights,model,whole,history
        preds, losses = nbddp.gather(predict(loader), loader), [batch.float().mean() for batch in loader]
        weights, model = torch.ones(11, 3), torch.nn.Linear(11, 11)
        unsplit = nbddp.DataLoader(range(9), 4, shard=False)
        whole = torch.cat(predict(unsplit)) + nbddp.rank()
        train = nbddp.DataLoader(range(40), 4)
        history = [float(batch.sum()) for epoch in range(4) for batch in train]
    """)
    assert quiet.notes == []
