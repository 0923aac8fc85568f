"""Made the files beside it. Run it with commit 57bd4f9's nbddp on PYTHONPATH, under the oldest Python and torch."""

import pickle
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler, TensorDataset

import nbddp

HERE = Path(__file__).parent


def loaders():
    made = {
        "seeded": nbddp.DataLoader(range(12), 4, shuffle=True, seed=3),
        "unseeded": nbddp.DataLoader(range(12), 5, shuffle=True),
        "resumed": nbddp.DataLoader(range(12), 4, shuffle=True, seed=3, num_workers=1),
        "own sampler": nbddp.DataLoader(range(12), 2, sampler=DistributedSampler(range(12), 2, 1)),
    }
    made["resumed"].set_epoch(5)
    for loader in made.values():
        list(loader), list(loader)
    return made


def next_batches(loader):
    torch.manual_seed(0)
    return [[(batch[0] if type(batch) is list else batch).tolist() for batch in loader] for _ in range(3)]


if __name__ == "__main__":
    from nbddp._doctor.case import Finding
    from nbddp._errors import OptionError

    nbddp.log(loss=0.5)
    stored = {
        "loaders": loaders(),
        "public": {name: getattr(nbddp, name) for name in [*nbddp.__all__, "load_ipython_extension"]},
        "methods": [nbddp.DataLoader.set_epoch, nbddp.Group.run],
        "findings": [Finding("some-code", "What.\nFix: how", (0, 1), "loader")],
        "history": nbddp.history(),
        "progress": nbddp.progress([1, 2], "words", 2),
        "errors": [nbddp.RankDied("gone", 1, -9), OptionError("bad")],
    }
    batches = {name: next_batches(pickle.loads(pickle.dumps(each))) for name, each in stored["loaders"].items()}
    (HERE / "values.pickle").write_bytes(pickle.dumps({**stored, "batches": batches}))

    loader = nbddp.DataLoader(TensorDataset(torch.arange(8)), 4, shuffle=True, seed=1)
    batches = next_batches(pickle.loads(pickle.dumps(loader)))
    torch.save({"hyper_parameters": {"loader": loader}, "batches": batches}, HERE / "checkpoint.ckpt")
