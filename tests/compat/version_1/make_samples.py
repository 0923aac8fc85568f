"""How the samples of version 1 of the loader's state and of a checkpoint were made. Never make them again.

It ran as `python make_samples.py`, with torch 2.14.1.
"""

import itertools
import json
import os

import torch

import nbddp


class Counting(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def loaders():
    return {
        "shuffled": nbddp.DataLoader(range(10), 2, shuffle=True),
        "stream": nbddp.DataLoader(Counting(), 2, shard=True),
    }


def objects():
    model = nbddp.wrap(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "loader": loaders()["shuffled"], "notes": {}}


def train(folder):
    run = objects()
    nbddp.checkpoint(folder, **run)
    for x in itertools.islice(run["loader"], 1):
        run["model"](x.float()).backward()
        run["optimizer"].step()
    run["notes"].update(rank=nbddp.rank())
    momentum = run["optimizer"].state[run["model"].module.weight]["momentum_buffer"]
    return {
        "weight": run["model"].module.weight.tolist(),
        "momentum": momentum.tolist(),
        "read": nbddp.gather(x).tolist(),
    }


if __name__ == "__main__":
    here, expected = os.path.dirname(os.path.abspath(__file__)), {"loaders": {}}
    for name, loader in loaders().items():
        batches = iter(loader)
        next(batches), next(batches)
        expected["loaders"][name] = {"state": loader.state_dict(), "rest": [batch.tolist() for batch in batches]}
    expected["checkpoint"] = nbddp.launch(train, (f"{here}/run",), nprocs=2)[0]
    with open(f"{here}/expected.json", "w") as file:
        json.dump(expected, file, separators=(",", ":"))
