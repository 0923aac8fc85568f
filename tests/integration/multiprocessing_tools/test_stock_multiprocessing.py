"""torch's and Python's own ways of starting processes, with definitions from cells."""

import pytest
from harness import run_python

FRESH = ["spawn", "forkserver"]


@pytest.fixture
def notebook(notebook):
    notebook.run("import multiprocessing as mp, os\nfrom torch.utils.data import DataLoader")
    return notebook


@pytest.mark.parametrize("method", FRESH)
def test_an_endless_dataset_with_a_generator_and_lambdas_loads_in_a_worker(notebook, method):
    notebook.run(f"""
        class Endless(torch.utils.data.IterableDataset):
            def __init__(self):
                self.rng, self.offset = np.random.default_rng(0), 0
                self.transform = lambda x: x * SCALE + self.offset
            def __iter__(self):
                while True:
                    yield self.transform(self.rng.integers(10))

        SCALE = 100
        loader = DataLoader(
            Endless(), 3, num_workers=1, multiprocessing_context="{method}",
            collate_fn=lambda items: [int(item) for item in items],
            worker_init_fn=lambda _: setattr(torch.utils.data.get_worker_info().dataset, "offset", 7),
        )
        batches = [batch for _, batch in zip(range(2), loader)]
        rng = np.random.default_rng(0)
    """)
    assert notebook.value("batches") == notebook.value(
        "[[int(rng.integers(10)) * 100 + 7 for _ in 'abc'] for _ in 'ab']"
    )
    assert notebook.value("mp.get_start_method(allow_none=True)") in (
        None,
        notebook.value("mp.get_all_start_methods()[0]"),
    )


@pytest.mark.parametrize("method", FRESH)
def test_pool_executor_and_process_run_notebook_code(notebook, method):
    notebook.run(f"""
        from concurrent.futures import ProcessPoolExecutor
        context = mp.get_context("{method}")
        class Job:
            def __init__(self, n): self.n = n
            def next(self): return Job(self.n + 1)
        with context.Pool(1) as pool:
            jobs = pool.map(Job.next, [Job(1), Job(2)]) + pool.map(lambda n: Job(n), [4])
        with ProcessPoolExecutor(1, context) as executor:
            jobs.append(executor.submit(Job(4).next).result())
        queue, counter = context.Queue(), context.Value("i", 0)
        class Worker(context.Process):
            def run(self):
                counter.value += 1
                queue.put(Job(6))
        worker = Worker()
        worker.start(); jobs.append(queue.get()); worker.join()
    """)
    assert notebook.value("[(type(job) is Job, job.n) for job in jobs]") == [(True, n) for n in (2, 3, 4, 5, 6)]
    assert notebook.value("counter.value") == 1


def test_torchs_spawn_runs_a_notebook_function(notebook):
    notebook.run("""
        def work(index, results): results[index] = index + BASE
        BASE, results = 10, torch.zeros(2)
        torch.multiprocessing.spawn(work, (results,), nprocs=2)
    """)
    assert notebook.value("results.tolist()") == [10, 11]


def test_a_child_sees_definitions_and_globals_as_they_are_at_each_send(notebook):
    notebook.run("""
        class Scaler:
            offset = 0
            def apply(self, x): return helper(x) + self.offset
        def helper(x): return x * SCALE
        pool, seen = mp.get_context("spawn").Pool(1), []
        for SCALE in (1, 2, 1):
            seen.append(pool.apply(Scaler().apply, (10,)))
        Scaler.offset = 5
        seen.append(pool.apply(Scaler().apply, (10,)))
        def helper(x): return -x
        seen.append(pool.apply(Scaler().apply, (10,)))
        pool.terminate()
    """)
    assert notebook.value("seen") == [10, 20, 10, 15, -5]


def test_a_round_trip_leaves_the_kernels_class_alone(notebook):
    notebook.run("""
        SCALE = 1
        class Scaler:
            mark = "kernel"
            def scale(self): return SCALE
        def tamper(obj):
            Scaler.mark = "child"
            return obj
        method = Scaler.scale
        with mp.get_context("spawn").Pool(1) as pool:
            back = pool.apply(tamper, (Scaler(),))
        SCALE = 2
    """)
    assert notebook.value("(back.scale(), Scaler.mark, Scaler.scale is method)") == (2, "kernel", True)


def test_a_task_reads_the_globals_that_the_initializer_set(notebook):
    notebook.run("""
        context = mp.get_context("spawn")
        state, lock = None, context.Lock()
        def init(given):
            global state, lock
            state, lock = "ready", given
        def task(_):
            with lock:
                return state
        with context.Pool(1, init, (lock,)) as pool:
            states = pool.map(task, range(3), chunksize=1)
    """)
    assert notebook.value("(states, state)") == (["ready"] * 3, None)


def test_globals_that_share_an_object_still_do_in_the_child(notebook):
    notebook.run("""
        inner = [1]
        outer = {"inner": inner}
        def read_outer(): return outer["inner"]
        def same(): return outer["inner"] is inner
        with mp.get_context("spawn").Pool(1) as pool:
            results = [pool.apply(read_outer), pool.apply(same)]
    """)
    assert notebook.value("results") == [[1], True]


@pytest.mark.parametrize("first", ["sibling", "child"])
def test_a_worker_hands_notebook_objects_to_its_own_child_and_to_a_sibling(notebook, first):
    notebook.run(f"""
        context = mp.get_context("spawn")
        class Note:
            def text(self): return WORD
        WORD = "hello"
        def relay(source, target, done): target.put(source.get().text()); done.set()
        def start_child(source, target, done):
            if {first == "sibling"}:
                source.put(Note()); source.close(); source.join_thread()
            with mp.get_context("spawn").Pool(1) as pool:
                target.put(pool.apply(Note().text))
                if {first == "child"}:
                    source.put(Note()); source.close(); source.join_thread()
                    assert done.wait(60)
        a, b, done = context.Queue(), context.Queue(), context.Event()
        both = [context.Process(target=f, args=(a, b, done)) for f in (relay, start_child)]
        for process in both: process.start()
        words = [b.get(timeout=60), b.get(timeout=60)]
        for process in both: process.join()
    """)
    assert notebook.value("words") == ["hello", "hello"]


def test_the_fork_server_imports_torch_once_and_its_forks_are_seeded_apart(notebook):
    notebook.run("""
        def draw(_):
            import sys
            had_torch = "torch" in sys.modules
            import numpy, torch
            return had_torch, torch.rand(1).item(), numpy.random.rand()
    """)
    notebook.run("""
        %%ddp -n 1 -o drawn
        with mp.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
            drawn = pool.map(draw, range(2), chunksize=1)
    """)
    had_torch, of_torch, of_numpy = map(set, zip(*notebook.value("drawn"), strict=True))
    assert (had_torch, len(of_torch), len(of_numpy)) == ({True}, 2, 2)


def test_what_worked_under_fork_works_as_before(notebook):
    notebook.run("""
        import threading
        class Loud:
            def __reduce__(self): raise AssertionError("a fork needs no copy")
        class Item:
            guard = threading.Lock()
        lock, huge = threading.Lock(), Loud()
        def work(item):
            with lock, Item.guard:
                return item, type(huge).__name__

        fork = mp.get_context("fork")
        def echo(pipe): pipe.send(pipe.recv()(Item()))
        with mp.get_context("spawn").Pool(1), fork.Pool(1) as pool:
            results = [pool.apply(work, (Item(),)), pool.apply(lambda: work(Item()))]
            here, there = fork.Pipe()
            process = fork.Process(target=echo, args=(there,))
            process.start(); here.send(work); results.append(here.recv()); process.join()
    """)
    assert notebook.value("[(type(item) is Item, name) for item, name in results]") == [(True, "Loud")] * 3


def test_a_fork_after_tensor_work_iterates_a_large_sampler(notebook):
    notebook.run("""
        def iterate():
            assert len(list(torch.utils.data.DistributedSampler(range(60_000), 2, 0))) == 30_000
            torch.ones(2_000_000).exp().sum()
        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        codes = []
        for _ in range(2):
            torch.ones(2000, 2000).exp().sum()
            process = mp.get_context("fork").Process(target=iterate)
            process.start(); process.join(60); process.kill()
            codes.append(process.exitcode)
        torch.set_num_threads(threads)
    """)
    assert notebook.value("codes") == [0, 0]


@pytest.mark.parametrize("method", FRESH)
def test_workers_inside_ranks_get_classes_from_both_kinds_of_cell(notebook, method):
    notebook.run("class Plain(torch.utils.data.Dataset):\n    def __len__(self): return 2")
    result = notebook.run(f"""
        %%ddp -n 2
        class Own(Plain):
            def __getitem__(self, index): return Sample(index * STEP, nbddp.rank(), nbddp.world_size())
        import collections
        Sample, STEP = collections.namedtuple("Sample", "value rank size"), 5
        print(list(DataLoader(Own(), None, num_workers=1, multiprocessing_context="{method}"))[1])
    """)
    assert result.lines == ["Sample(value=5, rank=0, size=2)", "[rank 1] Sample(value=5, rank=1, size=2)"]


def test_a_queue_does_not_keep_what_it_has_sent(notebook):
    notebook.run("""
        import weakref
        class Item: pass
        queue, item = mp.get_context("spawn").Queue(), Item()
        watched = weakref.ref(item)
        queue.put(item); del item; queue.get()
    """)
    assert notebook.value("watched()") is None


def test_a_dataset_with_an_open_handle_is_refused_with_its_path(notebook):
    result = notebook.fail(
        """
        import sqlite3, types
        class Rows(torch.utils.data.Dataset):
            def __init__(self): self.index = types.SimpleNamespace(db=sqlite3.connect(":memory:"))
            def __len__(self): return 1
        dataset = Rows()
        next(iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")))
        """,
        "SendError",
    )
    assert "`dataset.index.db` is a sqlite3.Connection" in result.traceback
    assert "Open it on first use in __getitem__" in result.traceback


def test_a_spawned_worker_that_cannot_load_a_large_dataset_ends_the_cell(notebook):
    notebook.run("""
        class Broken:
            def __reduce__(self): return int, ("not a number",)
        dataset = [Broken(), *map(str, range(100_000))]
    """)
    result = notebook.fail("list(DataLoader(dataset, num_workers=1, multiprocessing_context='spawn'))", "RuntimeError")
    assert "exited with code 1" in result.traceback


def test_an_unpicklable_global_is_refused_with_the_function_that_reads_it(notebook):
    notebook.run("import threading\nlock = threading.Lock()\ndef work(): return lock.locked()")
    result = notebook.fail("with mp.get_context('spawn').Pool(1) as pool:\n    pool.apply(work)", "SendError")
    assert "`lock` is a _thread.lock" in result.traceback
    assert "`work` reads the global `lock`" in result.traceback


def test_modules_are_importable_named_by_content_and_released(notebook):
    notebook.run("""
        from nbddp._process import temp_folders as scratch
        def files(): return [path for folder in scratch.current().folders for path in folder.rglob("*")]
        def modules(): return {path for path in files() if path.match("nbddp_*.py")}
        def space(): return sum(path.stat().st_size for path in files())
        def first(): return table[0]
        table = np.zeros(2**20)
    """)
    notebook.run("pool = mp.get_context('spawn').Pool(1)\npool.apply(first)")
    notebook.run("before = modules()\npool.apply(first)")
    assert notebook.value("modules() == before and len(before) >= 2")
    assert notebook.value("all(__import__('runpy').run_path(path)['PAYLOAD'] for path in before)")
    notebook.run("for table[0] in range(10):\n    assert pool.apply(first) == table[0]\npool.terminate()")
    assert 2**23 < notebook.value("space()") < 2**24
    notebook.run("del table")
    assert notebook.value("space()") < 2**20


def test_enable_and_disable_work_without_ipython(tmp_path):
    output = run_python(
        tmp_path,
        """
        import multiprocessing, sys, threading, nbddp
        lock = threading.Lock()
        def locked(): return lock.locked()
        if __name__ == "__main__":
            nbddp.enable()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(lambda: 1), pool.apply(locked))
                nbddp.disable()
                try:
                    pool.apply(lambda: 1)
                except Exception as error:
                    print(type(error).__name__, "IPython" in sys.modules)
        """,
    )
    assert output == "1 False\nPicklingError False\n"
