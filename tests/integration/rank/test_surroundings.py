"""Ranks and workers have what surrounds the notebook's variables: seeds, modules, their settings, and hashes."""

import textwrap

import numpy as np
import torch

DRAW = """
import random
def draw():
    return torch.rand(1).item(), np.random.rand(), random.random(), next(iter(loader)).tolist()
loader = nbddp.DataLoader(range(1000), 8, shuffle=True)
def launches(count):
    return [nbddp.launch(draw, nprocs=1)[0] for _ in range(count)]
def states():
    return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def changed(before, after):
    """Which of torch's, NumPy's and random's draws and the loader's order differ."""
    return [old != new for old, new in zip(before, after, strict=True)]


def test_repeated_launches_and_restarts_differ_and_repeat_after_a_seed(notebook):
    notebook.run(DRAW + "torch.manual_seed(7); before = states()")
    first, second, third = drawn = notebook.value("launches(3)")
    assert all(changed(first, second) + changed(second, third) + changed(first, third))
    assert notebook.value("states() == before")
    for_torch, for_numpy, _ = np.random.SeedSequence([7, 0]).generate_state(3).tolist()
    assert first[0] == torch.rand(1, generator=torch.Generator().manual_seed(for_torch)).item()
    assert first[1] == np.random.RandomState(for_numpy).rand()

    # The kernel's own loader seeds NumPy and `random` for each batch, and that does not count.
    notebook.run("torch.manual_seed(7); list(nbddp.DataLoader(range(4), sampler=iter(range(4))))")
    assert notebook.value("launches(2)") == drawn[:2]
    notebook.run("random.seed(7); np.random.seed(7); torch.manual_seed(7)")
    for expected in drawn[:2]:
        notebook.run("%ddp restart -n 1")
        assert notebook.by_rank("draw()") == [expected]


def test_numpys_and_randoms_seeds_restart_their_own_streams(notebook):
    def after(code):
        notebook.run(code)
        return notebook.by_rank("draw()[:3]")

    both = "np.random.seed({}); random.seed({!r}); torch.manual_seed(0)"
    alone = after(DRAW + "torch.manual_seed(0)")
    first = after(both.format(1, "one"))
    assert changed(alone[0], first[0]) == [False, True, True] and all(changed(*first))
    assert changed(first[0], after(both.format(2, "one"))[0]) == [False, True, False]
    assert changed(first[0], after("np.random.seed(seed=1); np.random.rand(5)")[0]) == [True, False, True]
    assert changed(first[1], after("random.seed('one')")[1]) == [True, True, False]
    assert after("torch.manual_seed(0)") == alone
    notebook.run("import pickle\nassert pickle.loads(pickle.dumps([random.seed, np.random.seed]))[0] is random.seed")


def test_ranks_follow_the_grad_mode(notebook):
    for mode in (False, True):
        notebook.run(f"torch.set_grad_enabled({mode});")
        assert notebook.by_rank("(torch.ones(1, requires_grad=True) * 2).requires_grad") == [mode] * 2


def test_a_kernel_with_stale_rank_variables_is_no_rank(notebook):
    notebook.run(
        """
        import multiprocessing, os
        from unittest import mock
        def place(_=None):
            return nbddp.rank(), nbddp.local_rank(), nbddp.world_size()
        def as_rank(_=None):
            os.environ.update(RANK="2", LOCAL_RANK="2")
            return place()
        def order(seed):
            torch.manual_seed(seed)
            return torch.cat(list(nbddp.DataLoader(range(64), 4, shuffle=True))).tolist()

        with mock.patch.dict(os.environ, RANK="1", LOCAL_RANK="1", WORLD_SIZE="4"):
            orders, places = [order(0), order(1)], [place()]
            places += nbddp.DataLoader(range(1), num_workers=1, collate_fn=place, multiprocessing_context="fork")
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    places += pool.apply(place), pool.apply(as_rank)
            ranks = nbddp.launch(lambda: list(nbddp.DataLoader(range(2), num_workers=1, collate_fn=place)), nprocs=2)
        """
    )
    first, second = notebook.value("orders")
    assert sorted(first) == list(range(64)) and first != second
    assert notebook.value("places") == [(0, 0, 1), (0, 0, 1), *[(0, 0, 1), (2, 2, 4)] * 2]
    assert notebook.value("ranks") == [[(0, 0, 2)], [(1, 1, 2)]]


FILES = {
    "helper.py": """
        import os, wave
        SCALE, MODE, CONFIG, SIZE = 1, "a", {"lr": 1}, 1
        LEVEL = 0
        OTHER = 0
        connected = False
        PID = os.getpid()
        wave.WAVE_FORMAT_PCM = 9
        class Options:
            depth = 1
        def set_level(level):
            global LEVEL
            LEVEL = level
        def connect():
            global connected
            connected = True
        def f():
            return SCALE
    """,
    "loose/part.py": "WORD = 'part'",
    "loose/late.py": "WORD = 'late'",
    "elsewhere/file.py": "class Tool:\n    word = 'tool'",
    "data/helper.py": "raise ImportError('another helper')",
}
BEFORE_LOADING = """
import importlib.util, os, sys, helper, loose.part
import PIL.ImageFile
PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
helper.SCALE = 2
def load(name, register):
    spec = importlib.util.spec_from_file_location(name, "elsewhere/file.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules.update({name: module} if register else {})
    spec.loader.exec_module(module)
    return module
by_hand, dotted, unlisted = load("by_hand", True), load("plugins.dotted", True), load("unlisted", False)
tools = [by_hand.Tool(), unlisted.Tool()]
def seen(_=None):
    from PIL import ImageFile
    from loose import late
    words = [tool.word for tool in tools] + [dotted.Tool.word, loose.part.WORD, late.WORD]
    return helper.f(), ImageFile.LOAD_TRUNCATED_IMAGES, " ".join(words)
def labels(_=None):
    return hash("cat"), "".join(set("abcdefghijklmnop"))
def both(_=None):
    return seen(), labels()
"""
WORDS = "tool tool tool part late"


def test_modules_their_settings_and_hashes_reach_ranks_and_workers(new_kernel, tmp_path):
    """One story, since each kernel and each spawned process that imports torch takes seconds."""
    write(tmp_path, FILES)
    notebook = new_kernel()
    notebook.run(BEFORE_LOADING)
    notebook.run("%load_ext nbddp\nimport nbddp, multiprocessing\n%ddp start -n 2\n%cd -q data")
    # The ranks have yet to import the module that sets this.
    assert notebook.by_rank("__import__('wave').WAVE_FORMAT_PCM") == [9, 9]
    assert notebook.by_rank("seen()") == [(2, True, WORDS)] * 2
    hashed, other = notebook.by_rank("labels()")
    assert hashed == other

    notebook.run("%%ddp\nhelper.SIZE = 7")
    notebook.run(
        """
        from helper import Options
        def never_called():
            helper.SIZE = 5
        helper.CONFIG["lr"], Options.depth = 3, 4
        helper.set_level(5); helper.connect(); vars(helper).update(OTHER=6)
        os.environ["PYTHONHASHSEED"] = "42"
        """
    )
    settings = "(helper.CONFIG, helper.Options.depth, helper.LEVEL, helper.OTHER, helper.connected, helper.SIZE)"
    assert notebook.by_rank(settings) == [({"lr": 3}, 4, 5, 6, False, 7)] * 2
    assert notebook.by_rank("helper.PID == os.getpid()") == [True] * 2

    # What the ranks set stays until the kernel assigns it, and their workers have it.
    notebook.run(
        """
        %%ddp --ranks 0
        import torch
        helper.SCALE, os.environ["PYTHONHASHSEED"] = 3, "43"
        options = dict(num_workers=1, collate_fn=both, multiprocessing_context="spawn")
        ours = nbddp.DataLoader(range(1), shard=False, **options)
        batches = [*ours, *torch.utils.data.DataLoader(range(1), **options)]
        """
    )
    assert [tuple(each) for each in eval(notebook.run("%%ddp --ranks 0\nprint(batches)").stdout)] == [
        ((3, True, WORDS), hashed)
    ] * 2
    assert notebook.by_rank("helper.f()") == [3, 2]
    notebook.run("%%time\nhelper.SCALE = 2\nPIL.ImageFile.LOAD_TRUNCATED_IMAGES = False")
    assert notebook.run("%%ddp --ranks 0\nprint(next(iter(ours))[0])").lines == [str((2, False, WORDS))]

    notebook.run("helper.f = lambda: 0")
    (note,) = notebook.run("%%ddp\npass").notes
    assert note.startswith("`helper.f` is not plain data")
    notebook.run("%ddp stop\ndel os.environ['PYTHONHASHSEED']")

    # These start after the change of folder: a forked rank, a spawned one, and a child of the kernel.
    assert notebook.value("nbddp.launch(both, nprocs=1)") == [((2, False, WORDS), hashed)]
    notebook.run("%env NBDDP_START=spawn")
    assert notebook.value("nbddp.launch(both, nprocs=1)") == [((2, False, WORDS), hashed)]
    notebook.run("with multiprocessing.get_context('spawn').Pool(1) as pool:\n    result = pool.apply(both)")
    assert notebook.value("result") == ((2, False, WORDS), hashed)
    assert not notebook.value("'PYTHONHASHSEED' in os.environ")


def test_a_setting_outlives_a_reload_only_if_it_is_made_again(notebook):
    write(notebook.folder, {"reloaded_settings.py": "SCALE = 1\nPLACE = 0"})
    notebook.run("import importlib, sys, reloaded_settings as mine\nmine.SCALE = 2")
    try:
        for code, scale in [("pass", 2), ("importlib.reload(mine); mine.SCALE = 2", 2), ("importlib.reload(mine)", 1)]:
            notebook.run(code)
            assert notebook.by_rank("mine.SCALE") == [scale] * 2
        write(notebook.folder, {"reloaded_settings.py": "import nbddp\nSCALE, PLACE = 1, 10 + nbddp.rank()"})
        notebook.run("importlib.reload(mine)")
        assert notebook.by_rank("mine.PLACE") == [10, 11]
    finally:
        notebook.run("del sys.modules['reloaded_settings']")
