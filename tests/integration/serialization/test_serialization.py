"""How values reach ranks and come back: copies, shared memory, files, and refusals."""

import psutil
import pytest
from harness import need, run_python

SPACE = """
from nbddp._process import temp_folders as scratch
def blobs():
    return {p.stat().st_ino: p.stat().st_size for f in scratch.current().folders for p in f.iterdir() if p.is_file()}
def large(): return {inode for inode, size in blobs().items() if size >= 2**20}
"""
PRIVATE_MIB = "__import__('psutil').Process().memory_full_info().uss >> 20"


def test_values_are_copies_even_when_they_are_mapped(notebook):
    notebook.run("a, b, t, small = np.zeros(2**18), np.zeros(2**18), torch.zeros(2**20), torch.zeros(2)")
    notebook.run("%%ddp -n 2\nif nbddp.rank():\n    a += 1; t += 1; small += 1\ntorch.distributed.barrier()")
    sums = "[float(x[0]) for x in (a, b, t, small)]"
    assert notebook.by_rank(sums) == [[0, 0, 0, 0], [1, 0, 1, 1]]
    assert notebook.value(sums) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "make",
    [
        "np.random.rand(2**24)",
        "torch.rand(2**25)",
        "np.random.rand(2**12, 2**13)[:, ::2]",
        "list(np.random.rand(2**12, 2**12))",
    ],
)
def test_large_data_is_held_once_for_the_machine(notebook, make):
    notebook.run(f"""
        data = {make}
        def total(): return sum(float(part.sum()) for part in (data if isinstance(data, list) else [data]))
    """)
    before = notebook.by_rank(PRIVATE_MIB)
    assert notebook.by_rank("total()") == pytest.approx([notebook.value("total()")] * 2, rel=1e-4)
    assert all(now - then < 40 for now, then in zip(notebook.by_rank(PRIVATE_MIB), before, strict=True))


def test_what_stands_behind_very_many_records_stays_shared_and_follows_edits(notebook):
    notebook.run("""
        import os
        class Corpus:
            def __getstate__(self): return {**vars(self), "cache": None}
        class Note: pass
        config, note, corpus = {"lr": 1}, Note(), Corpus()
        note.tags = {"a"}
        corpus.records = [{"id": n, "text": f"{n:300}"} for n in range(30_000)]
        corpus.records[-1]["note"], first, later = note, corpus.records[0], corpus.records[20_000]
        corpus.config, corpus.words, corpus.cache = config, {"x"}, [[open(os.devnull)]]
    """)
    notebook.run("%%ddp -n 2\nconfig")
    same = "corpus.config is config, corpus.records[-1]['note'] is note, corpus.records[0] is first, corpus.cache"
    assert notebook.by_rank(f"({same}, corpus.records[20_000] is later)") == [(True, True, True, None, True)] * 2
    notebook.run("corpus.words.add('y'); note.tags.add('b'); config['lr'] = 2; corpus.records[20_000]['id'] = -1")
    seen = "len(corpus.words), len(corpus.records[-1]['note'].tags), corpus.config, corpus.records[20_000]['id']"
    assert notebook.by_rank(f"({seen})") == [(2, 2, {"lr": 2}, -1)] * 2
    notebook.run("corpus.cache[0][0].close()")


def test_spawned_workers_map_their_ranks_data_and_see_its_changes(notebook):
    notebook.run("""
        def file_behind(address):
            for line in open("/proc/self/maps"):
                start, end = (int(word, 16) for word in line.split()[0].split("-"))
                if start <= address < end:
                    return int(line.split()[4])
        class Data(torch.utils.data.Dataset):
            def __init__(self): self.a, self.t, self.edited = np.ones(2**18), torch.ones(2**20), np.zeros(2**18)
            def __len__(self): return 1
            def __getitem__(self, _):
                return [file_behind(self.a.ctypes.data), file_behind(self.t.data_ptr()), int(self.edited[0])]
        data = Data()
    """)
    notebook.run(SPACE)
    notebook.run("""
        %%ddp -n 1 -o seen
        data.edited[0] = 7
        (seen,) = torch.utils.data.DataLoader(data, None, num_workers=1, multiprocessing_context="spawn")
    """)
    assert notebook.value("set(seen[:2]) <= large() and seen[2] == 7")


def test_large_data_is_never_written_twice_and_goes_when_replaced(notebook):
    notebook.run(SPACE + "data = {'x': np.random.rand(2**18), 'tag': 1}")
    notebook.run("%%ddp -n 2\ndata;")
    notebook.run("first = large()\ndata = {'x': data['x'], 'tag': 2}")
    assert notebook.by_rank("data['tag']") == [2, 2]
    assert notebook.value("len(first) == 1 and large() == first")
    notebook.run("data = None")
    notebook.run("%%ddp\npass")
    assert notebook.value("len(large())") == 0
    assert notebook.by_rank("'/nbddp-' in open('/proc/self/maps').read()") == [False, False]


@pytest.mark.timeout(400)
@pytest.mark.exhaustive
def test_a_value_over_4_gib_travels(notebook):
    need(psutil.virtual_memory().available > 6 * 2**30, "6 GiB of free memory")
    notebook.run("big = np.zeros(2**32 + 10, np.uint8)\nbig[-1] = 9")
    result = notebook.run("%%ddp -n 2\nprint(len(big), big[-1])")
    assert result.lines == ["4294967306 9", "[rank 1] 4294967306 9"]


def test_a_slow_send_shows_progress_that_then_goes_away(notebook):
    notebook.run("""
        import time
        class Slow:
            def __getstate__(self): time.sleep(0.3); return {"a": 1}
        slow = [Slow() for _ in range(6)]
    """)
    assert notebook.start("%%ddp -n 1\nslow;").wait_for_status("Sending `slow`").finish().displays == [{}]


def test_only_what_the_user_shared_stays_shared(notebook):
    notebook.run("""
        flags = torch.zeros(2).share_memory_()
        (batch,) = torch.utils.data.DataLoader([0.0, 0.0], 2, num_workers=1)
        assert batch.is_shared()
    """)
    notebook.run("%%ddp -n 2\nflags[nbddp.rank()] = 1\nbatch[nbddp.rank()] = 1")
    assert notebook.value("(flags.tolist(), batch.tolist())") == ([1, 1], [0, 0])


def test_a_memmap_and_its_views_are_reopened(notebook):
    notebook.run("""
        np.save("table.npy", np.arange(20).reshape(4, 5))
        table = np.load("table.npy", mmap_mode="r+")
        column, frozen = np.asarray(table)[::-1, 1], np.load("table.npy", mmap_mode="r")
        def read(column, table): return column.tolist(), str(table.filename)
    """)
    notebook.run("%%ddp -n 1\nassert type(table) is np.memmap and not frozen.flags.writeable\ntable[0, 1] = -1")
    assert notebook.by_rank("column.tolist()") == [notebook.value("column.tolist()")] == [[16, 11, 6, -1]]
    notebook.run("""
        import multiprocessing as mp
        def write(view): view[0] = -16
        process = mp.get_context("spawn").Process(target=write, args=(column,))
        process.start(); process.join()
    """)
    assert notebook.value("int(table[3, 1])") == -16


def test_tensors_of_every_sort_make_the_round_trip(notebook):
    notebook.run("""
        base = torch.arange(12.0)
        sorts = dict(
            base=base, view=base[2:8:2], half=torch.rand(600).bfloat16(), empty=torch.empty(0, 3),
            flags=torch.tensor([True]), complex=torch.rand(2, dtype=torch.cfloat).conj(),
            sparse=torch.eye(3).to_sparse(), weight=torch.nn.Parameter(torch.rand(2**19)),
            meta=torch.empty(2, device="meta"),
        )
    """)
    notebook.run("%%ddp -n 1 -o back\nback = dict(sorts)")
    notebook.run("""
        assert back.pop("meta").is_meta
        for name, tensor in back.items():
            torch.testing.assert_close(tensor, sorts[name], rtol=0, atol=0)
            assert type(tensor) is type(sorts[name]) and tensor.requires_grad == sorts[name].requires_grad
        back["base"].zero_()
        back["weight"].data.resize_(2**20)
    """)
    assert notebook.value("back['view'].tolist()") == [0, 0, 0]


@pytest.mark.parametrize(
    ("handle", "kind"),
    [
        ("__import__('sqlite3').connect(':memory:')", "a sqlite3.Connection"),
        ("__import__('h5py').File('f.h5', 'w')", "a h5py.File"),
    ],
)
def test_an_open_handle_is_refused_before_anything_runs(notebook, handle, kind):
    notebook.run(f"class Thing: pass\ndataset = Thing()\ndataset.parts = [{{'db': {handle}}}]")
    result = notebook.fail("%%ddp -n 2\nprint('ran')\ndataset", "SendError")
    assert result.stdout == ""
    assert result.traceback.startswith(f"SendError: `dataset.parts[0]['db']` is {kind}")
    assert result.traceback.endswith("Open it on first use in __getitem__, or create `dataset` inside the %%ddp cell.")


def test_refusals_name_the_global_the_class_attribute_the_argument_and_the_result(notebook):
    notebook.run("""
        import threading
        stream = (n for n in range(3))
        class Reader:
            def read(self): return next(stream)
        class Guarded:
            lock = threading.Lock()
    """)
    shown = notebook.fail("%%ddp -n 1\nReader()", "SendError").traceback
    assert "`stream` is a generator" in shown and "`Reader.read` reads the global `stream`" in shown
    assert "`Guarded.lock` is a _thread.lock" in notebook.fail("%%ddp\nGuarded()", "SendError").traceback
    assert "`args[1]` is a generator" in notebook.fail("nbddp.launch(print, (1, stream))", "SendError").traceback
    assert (
        "`result[0]` is a _thread.lock"
        in notebook.fail("nbddp.launch(lambda: [threading.Lock()])", "SendError").traceback
    )
    notebook.run("%%ddp\nheld = {'lock': threading.Lock()}")
    assert "`held['lock']` is a _thread.lock" in notebook.fail("%ddp pull held", "SendError").traceback


NET = """
import torch
def act(x): return x * 2
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.act = act
    def forward(self, x): return self.act(super().forward(x))
"""


def test_saved_models_load_in_a_kernel_without_nbddp(notebook, new_kernel):
    notebook.run(NET + "model = Net()")
    notebook.run("""
        %%ddp -n 2 -o model
        model = nbddp.wrap(model)
        torch.nn.init.ones_(model.module.weight), torch.nn.init.ones_(model.module.bias)
        if nbddp.rank() == 0:
            torch.save(model.module, "rank.pt")
    """)
    notebook.run("torch.save(model, 'pulled.pt')")
    assert notebook.by_rank("repr(type(model.module))") == ["<class '__main__.Net'>"] * 2
    other = new_kernel()
    other.run(NET)
    for name in ("rank.pt", "pulled.pt"):
        assert other.value(f"torch.load('{name}', weights_only=False)(torch.ones(2)).item()") == 6
        assert b"nbddp" not in (notebook.folder / name).read_bytes()
    assert other.value("'nbddp' in __import__('sys').modules") is False


def test_a_class_defined_in_the_ranks_comes_with_what_it_needs(notebook):
    for factor in (2, 3):
        result = notebook.run(f"""
            %%ddp -n 2 -o thing
            import math
            class Thing:
                def size(self): return math.sqrt(4) * {factor}
            thing = Thing()
        """)
        assert "`Thing`" in result.notes[0]
        assert notebook.value("(thing.size(), type(thing) is Thing)") == (2 * factor, True)
    notebook.run("torch.save(thing, 'thing.pt')\nanother = Thing()\n%ddp pull thing --all")
    assert notebook.value("[type(each) is Thing for each in thing]") == [True, True]
    assert notebook.by_rank("type(another) is Thing") == [True, True]


def test_a_pulled_closure_belongs_to_the_pulled_object(notebook):
    notebook.run("class Owner:\n    def __init__(self): self.n, self.get = 1, lambda: self.n\nowner = Owner()")
    notebook.run("%%ddp -n 1 -o owner\nowner.n = 2")
    assert notebook.value("owner.get()") == 2


def test_a_new_hook_does_not_replace_one_that_was_sent(notebook):
    notebook.run("layer = torch.nn.Identity()\nhandle = layer.register_forward_hook(lambda m, x, y: y + 1)")
    notebook.run(
        f"%%ddp -n 1\nfor _ in range({notebook.value('handle.id')} + 1): layer.register_forward_hook(lambda *_: None)"
    )
    assert notebook.by_rank("layer(0)") == [1]


def test_many_large_arrays_need_no_descriptors(tmp_path):
    output = run_python(
        tmp_path,
        """
        import resource, nbddp, numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        arrays = [np.full(2**17, n) for n in range(300)]
        with nbddp.Group(1) as group:
            print(group.run(lambda: sum(int(array[0]) for array in arrays)), len(group.pull("arrays")))
            print(sum(group.run(lambda n: n, (np.ones(1000),))[0].size for _ in range(300)))
        """,
    )
    assert output == "[44850] 300\n300000\n"
