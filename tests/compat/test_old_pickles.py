import pickle
import re
from pathlib import Path

import pytest
import torch
from harness import run_python

import nbddp

FOLDER = Path(__file__).with_name("first_release")


@pytest.fixture
def stored():
    return pickle.loads((FOLDER / "values.pickle").read_bytes())


def next_batches(loader):
    torch.manual_seed(0)
    return [[(batch[0] if type(batch) is list else batch).tolist() for batch in loader] for _ in range(3)]


@pytest.mark.parametrize("name", ["seeded", "unseeded", "resumed", "own sampler"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_loader_gives_the_batches_that_it_would_have(stored, name, saved_again):
    loader = stored["loaders"].pop(name)
    loader = pickle.loads(pickle.dumps(loader, 2)) if saved_again else loader
    assert next_batches(loader) == stored["batches"][name]


def test_a_checkpoint_with_a_loader_opens():
    checkpoint = torch.load(FOLDER / "checkpoint.ckpt", weights_only=False)
    assert next_batches(checkpoint["hyper_parameters"]["loader"]) == checkpoint["batches"]


def test_functions_and_results_load_whole(stored):
    assert all(value is getattr(nbddp, name) for name, value in stored["public"].items())
    assert stored["methods"] == [nbddp.DataLoader.set_epoch, nbddp.Group.run]
    (finding,) = stored["findings"]
    assert (str(finding), finding.ranks, finding.subject) == ("some-code: What.\nFix: how", (0, 1), "loader")
    assert stored["history"] == [{"rank": 0, "step": 0, "loss": 0.5}]
    assert (len(stored["progress"]), list(stored["progress"])) == (2, [1, 2])
    died, bad = stored["errors"]
    assert (type(died), died.rank, died.exitcode) == (nbddp.RankDied, 1, -9)
    assert isinstance(bad, ValueError) and isinstance(bad, nbddp.NbddpError)


def test_new_pickles_name_no_inner_module(stored):
    assert not re.findall(rb"nbddp\.\w+", pickle.dumps([stored["loaders"], stored["public"]], 0))


def test_old_names_load_before_nbddp_is_imported_and_other_imports_still_fail(tmp_path):
    code = r"""
        import importlib.util, pickle, sys
        print(pickle.loads(b"cnbddp._training\nworld_size\n.")(), "torch" in sys.modules)
        print(importlib.util.find_spec("nbddp._load"), importlib.util.find_spec("nbddp._loader.pool"))
    """
    assert run_python(tmp_path, code) == "1 False\nNone None\n"
