"""What serialization relies on in multiprocessing, the standard library and torch's seeding."""

import abc
import enum
import inspect
import logging
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.pool
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from nbddp._compat import stdlib_multiprocessing, stdlib_objects, torch_compile, torch_seeding, torch_tensors
from nbddp._compat.registry import Feature
from nbddp._serialization.environment import seeds
from nbddp._serialization.pickler import serialize

MODULES = (stdlib_multiprocessing, stdlib_objects, torch_compile, torch_seeding, torch_tensors)
FEATURES = [each for module in MODULES for each in vars(module).values() if isinstance(each, Feature)]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
def test_the_probe_passes(feature):
    assert feature.probe() == []


class AsksWhichQueue:
    def __reduce__(self):
        return str, (str(stdlib_multiprocessing.queue_is_for_forks()),)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_queue_shows_whether_it_is_for_forks(method, kind):
    queue = getattr(multiprocessing.get_context(method), kind)()
    queue.put(AsksWhichQueue())
    assert queue.get() == str(method == "fork")
    assert pickle.loads(ForkingPickler.dumps(AsksWhichQueue())) == "None"


def test_a_pool_feeds_its_workers_where_we_look():
    assert "outqueue" in inspect.signature(multiprocessing.pool.Pool._handle_tasks).parameters


def test_shared_values_are_told_from_other_ctypes():
    shared = multiprocessing.RawValue("i")
    assert stdlib_multiprocessing.is_shared_value(shared) and not stdlib_multiprocessing.is_shared_value(type(shared)())


def test_a_preload_list_of_the_users_stays(monkeypatch):
    monkeypatch.setattr(multiprocessing.forkserver._forkserver, "_preload_modules", ["a"])
    stdlib_multiprocessing.replace_forkserver_preload(["a"], ["b"])
    stdlib_multiprocessing.replace_forkserver_preload(["a"], ["c"])
    assert multiprocessing.forkserver._forkserver._preload_modules == ["b"]


def test_classes_and_formatters():
    class Base(abc.ABC):  # noqa: B024
        pass

    Base.register(int)
    assert stdlib_objects.virtual_subclasses(Base) == [int]
    Mode = enum.IntFlag("Mode", "READ WRITE")
    assert Mode.READ | Mode.WRITE == 3
    assert stdlib_objects.attributes_of_new_flag(Mode)["_value2member_map_"].keys() == {1, 2}
    assert stdlib_objects.enum_member_parts(Mode.WRITE)[0] == (2,)
    assert stdlib_objects.formatter_arguments(logging.Formatter("{name}", "%H", "{")) == ("{name}", "%H", "{")


def test_code_keeps_its_bytes_and_its_file():
    source = "def f(x): return x[1:2], x in {1, 'a'}, (lambda: (..., 1.5))()"
    code, again = (compile(source, "<cell>", "exec") for _ in "ab")
    loaded = pickle.loads(serialize(code).pickled)
    assert (loaded, loaded.co_filename) == (code, "<cell>")
    assert serialize(code).pickled == serialize(again).pickled


def test_each_seeding_is_counted_until_that_is_undone():
    seeds.stop_watching()
    stock = torch.cuda.manual_seed_all
    with torch.random.fork_rng([]):
        _, before = seeds.current()
        torch.manual_seed(3), torch.manual_seed(3)
        assert seeds.current() == (3, before + 2)
    assert pickle.loads(pickle.dumps(torch.cuda.manual_seed_all)) is torch.cuda.manual_seed_all
    seeds.stop_watching()
    assert torch.cuda.manual_seed_all is torch.cuda.random.manual_seed_all is stock


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
def test_a_model_is_serialized_with_a_feature_off(feature, monkeypatch):
    monkeypatch.setattr(feature, "_is_on", False)
    model = torch.nn.Linear(40, 40).share_memory()
    serialized = serialize(model)
    assert torch.equal(pickle.loads(serialized.pickled, buffers=serialized.buffers).weight, model.weight)
