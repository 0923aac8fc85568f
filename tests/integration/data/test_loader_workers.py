"""Workers' lives, and their faults."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import weakref

import psutil
import pytest
import torch
from harness import eventually
from loader_data import FORK, Calls, Counting, Noisy, Numbers, flat, listed, pids, workers_of
from torch.utils import data

import nbddp
from nbddp import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def gone(pids):
    return eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_workers_last_as_long_as_their_loader_or_its_iterator():
    loader = DataLoader(pids(), num_workers=2)
    seen = set(flat(loader))
    started = workers_of(loader)
    assert seen | set(flat(loader)) | set(loader.fetch([0, 1]).tolist()) <= set(started)
    batches = iter(loader)
    del loader
    assert len(list(batches)) == 20
    del batches
    assert gone(started)


def test_loaders_that_come_and_go_leave_no_descriptor_or_thread():
    def used():
        return psutil.Process().num_fds(), threading.active_count()

    list(DataLoader(Numbers(), num_workers=1))
    eventually(lambda: not any(thread.name == "nbddp-loader" for thread in threading.enumerate()))
    before = used()
    for _ in range(10):
        next(iter(DataLoader(Numbers(), num_workers=2)))
    assert eventually(lambda: all(now <= then for now, then in zip(used(), before, strict=True)))


def test_changing_num_workers_takes_effect_at_the_next_pass():
    loader = DataLoader(pids(), num_workers=1)
    (old,) = set(flat(loader))
    loader.num_workers = 2
    assert old not in flat(loader) and len(workers_of(loader)) == 2 and gone([old])
    loader.num_workers = 0
    assert set(flat(loader)) == {os.getpid()}


def test_work_goes_to_whichever_worker_is_free():
    last_read = multiprocessing.Event()

    def read(self, index):
        if index == 7:
            last_read.set()
        assert index or last_read.wait(60)
        return os.getpid()

    slow, *others = flat(DataLoader(Calls(read, 8), num_workers=2, prefetch_factor=4))
    assert slow not in others


@pytest.mark.parametrize("sampler", [None, data.DistributedSampler(range(20), 1, 0)], ids=["shuffle", "distributed"])
def test_the_next_epochs_first_batches_are_read_before_it_begins(sampler, tmp_path):
    def read(self, index):
        with open(tmp_path / "reads", "a") as file:
            file.write(".")
        return index, (tmp_path / "begun").exists()

    loader = DataLoader(Calls(read), 2, shuffle=not sampler, sampler=sampler, num_workers=2)
    list(loader)
    assert eventually(lambda: (tmp_path / "reads").stat().st_size == 28 and not loader._running.executor.pool.running())
    (tmp_path / "begun").touch()
    assert flat(late for _, late in loader) == [False] * 8 + [True] * 12


def test_a_users_sampler_is_drawn_once_a_pass():
    class Counts(data.Sampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([self.passes] * 3)

    loader = DataLoader(Numbers(), sampler=Counts(), num_workers=2)
    assert [flat(loader), flat(loader), loader.sampler.passes] == [[1] * 3, [2] * 3, 2]


class OwnError(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)
        self.code = code


def fails_at_five(error):
    def read(self, index):
        if index == 5:
            raise error()  # the failing line
        return index

    return Calls(read, 8)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "error", [lambda: ValueError("bad"), lambda: KeyError("bad"), lambda: OwnError(3, "bad"), lambda: OSError(2, "bad")]
)
def test_an_exception_keeps_its_type_and_names_the_index(error, num_workers):
    loader = DataLoader(data.Subset(fails_at_five(error), range(8)), 2, num_workers=num_workers)
    for _ in range(2):
        batches = iter(loader)
        assert listed(itertools.islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(type(error()), match=r"bad[\s\S]*while reading index 5\.") as raised:
            next(batches)
        assert not num_workers or raised.match("the failing line")
        assert listed(batches) == [[6, 7]]
    with pytest.raises(type(error()), match="index 5"):
        loader.fetch([4, 5])
    del raised


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch_silently(num_workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(fails_at_five(StopIteration), num_workers=num_workers))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dataset": fails_at_five(lambda: ValueError(threading.Lock()))}, RuntimeError, "ValueError: <unlocked"),
        ({"collate_fn": lambda samples: threading.Lock()}, TypeError, "while sending the batch"),
        ({"collate_fn": lambda samples: 1 / 0}, ZeroDivisionError, r"while collating indices \[0\]"),
        ({"worker_init_fn": lambda worker: 1 / 0}, ZeroDivisionError, "while running worker_init_fn"),
        ({"worker_init_fn": lambda worker: os._exit(3)}, RuntimeError, "exited with code 3 while starting"),
    ],
)
def test_other_failures_say_what_was_being_done(options, error, words):
    loader = DataLoader(**{"dataset": Numbers(), **options}, num_workers=1)
    for _ in range(2):
        with pytest.raises(error, match=words):
            list(loader)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_errors_of_samplers_and_iterables_come_after_the_batches_before_them(num_workers):
    class Breaks(Counting):
        def __iter__(self):
            yield from range(3)
            raise LookupError("broken")

    for options in ({"dataset": Numbers(), "sampler": Breaks()}, {"dataset": Breaks(), "shard": True}):
        seen = []
        with pytest.raises(LookupError, match="broken"):
            for batch in DataLoader(**options, batch_size=None, num_workers=num_workers):
                seen.append(batch)
        assert seen == [0, 1, 2]


def crash():
    ctypes.string_at(0)  # the crashing line


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (crash, r"killed by SIGSEGV while reading indices \[4, 5\][\s\S]*the crashing line"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"killed by SIGKILL while reading indices \[4, 5\]"),
        (lambda: os.kill(os.getpid(), signal.SIGBUS), "shared memory is full"),
        (lambda: sys.exit(3), r"exited with code 3 while reading indices \[4, 5\]"),
    ],
)
def test_a_death_gives_the_signal_and_the_indices_and_nothing_is_lost(die, words):
    dataset = Calls(lambda self, index: die() if index == 5 and self.deadly else index, 12, deadly=True)
    loader = DataLoader(dataset, 2, num_workers=2)
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match=words):
        for batch in batches:
            seen += batch.tolist()
    dataset.deadly = False
    assert seen + flat(batches) == flat(loader) == list(range(12))


def test_a_worker_killed_between_passes_is_replaced_without_a_word():
    loader = DataLoader(Numbers(), 2, num_workers=2)
    list(loader)
    started = workers_of(loader)
    os.kill(started[0], signal.SIGKILL)
    assert gone(started) and flat(loader) == list(range(20))


def test_a_death_ends_an_iterables_pass_but_not_the_loader():
    loader = DataLoader(Counting(), num_workers=1)
    batches = iter(loader)
    os.kill(workers_of(loader)[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(batches)
    with pytest.raises(RuntimeError, match="Start a new pass"):
        next(batches)
    assert flat(loader) == list(range(20))


def test_a_timeout_names_the_indices_and_replaces_the_stuck_worker():
    dataset = Calls(lambda self, index: threading.Event().wait() if self.hangs else index, 4, hangs=True)
    loader = DataLoader(dataset, 2, num_workers=1, timeout=0.2)
    with pytest.raises(RuntimeError, match=r"timed out after 0.2 seconds while reading indices \[0, 1\]"):
        list(loader)
    dataset.hangs, loader.timeout = False, 0
    assert flat(loader) == [0, 1, 2, 3]


def test_a_worker_that_hangs_in_an_unwanted_batch_is_replaced(monkeypatch):
    monkeypatch.setattr("nbddp._data.workers.pool._DROP_SECONDS", 0.1)
    begun = multiprocessing.Event()
    dataset = Calls(lambda self, index: (begun.set(), threading.Event().wait()) if self.hangs else index, 4, hangs=True)
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    assert begun.wait(60)
    dataset.hangs = False
    assert flat(batches) == [0, 1, 2, 3]


def test_a_fork_that_uses_the_loader_starts_its_own_workers():
    loader = DataLoader(Numbers(), 2, num_workers=1)
    batches = iter(loader)
    child = FORK.Process(target=lambda: sys.exit(flat(loader) != list(range(20))))
    child.start()
    child.join(120)
    assert child.exitcode == 0 and flat(batches) == list(range(20))


def test_a_loader_whose_class_holds_a_lock_goes_without_a_collection():
    def use():
        event = multiprocessing.get_context("forkserver").Event()

        class Asks(Numbers):
            def __getitem__(self, index):
                return event.is_set()

        loader = DataLoader(Asks(1), num_workers=1, multiprocessing_context="forkserver")
        assert flat(loader) == [False]
        return weakref.ref(loader)

    gc.disable()
    try:
        assert use()() is None
    finally:
        gc.enable()


def test_what_cannot_be_spawned_is_named_before_anything_starts():
    dataset = Numbers()
    dataset.index = {"lock": threading.Lock()}
    with pytest.raises(nbddp.SendError, match=r"`dataset.index\['lock'\]` is a _thread.lock"):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_interrupt_at_any_line_loses_and_repeats_nothing(num_workers, request):
    """The interrupt is raised at the nth line that the loader runs, for every n that a stride reaches."""
    request.addfinalizer(gc.collect)  # `trace` holds itself, and the pass.
    folder = os.path.dirname(sys.modules["nbddp._data"].__file__)

    def interrupted_next(batches, lines):
        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_code.co_filename.startswith(folder):
                return None
            # Once the batch has left its slot only returning remains, which an interrupt cannot be kept from.
            if event == "line" and len(seen) == batches._drawn - len(batches._pending):
                lines -= 1
                if not lines:
                    raise KeyboardInterrupt
            return trace

        # Python drops an exception that is raised in a finalizer, so none is to run meanwhile.
        gc.disable()
        sys.settrace(trace)
        try:
            return next(batches)
        finally:
            sys.settrace(None)
            gc.enable()

    dataset, oracle = Noisy(8), Noisy(8)
    loader = DataLoader(
        dataset, 2, shuffle=True, seed=0, num_workers=num_workers, prefetch_factor=1 if num_workers else None
    )
    expected = DataLoader(oracle, 2, shuffle=True, seed=0)
    interrupts = 0
    for lines in range(1, 700, 5):
        batches, seen = iter(loader), []
        dataset.level = oracle.level = lines // 50
        try:
            seen.append(interrupted_next(batches, lines))
        except KeyboardInterrupt:
            interrupts += 1
        assert torch.equal(torch.cat([*seen, *batches]), torch.cat(list(expected))), lines
    assert interrupts > 15
