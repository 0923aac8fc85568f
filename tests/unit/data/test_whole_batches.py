"""Reading a batch at once changes nothing but the time."""

import functools
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from harness import EXHAUSTIVE
from image_data import described, images, sample_by_sample
from loader_data import Counting, as_rank
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

import nbddp
from nbddp._compat import torch_workers, torchvision
from nbddp._data.vectorized import fast_path, pipelines, recognition, sources

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

SEEDS = range(60 if EXHAUSTIVE else 3)
NAMES = ["MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS", *["CIFAR10", "CIFAR100", "SVHN"] * 2]
FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def nothing_remembered():
    recognition.forget()


def usual(T=transforms, *more):
    conversion = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)] if T is v2 else [T.ToTensor()]
    return T.Compose([T.RandomCrop(9, 2), T.RandomHorizontalFlip(), *conversion, T.Normalize([0.3], [0.4]), *more])


def obstacle(dataset, **options):
    return iter(nbddp.DataLoader(dataset, 8, **options)).stats.assessment.obstacle


def outcome(dataset, batch_size=16, **options):
    """An epoch and a fetch, or their error."""
    loader = nbddp.DataLoader(dataset, batch_size, **{"shuffle": True, "seed": 1, **options})
    try:
        return described([*loader, loader.fetch([3, 0, -1, 3])])
    except Exception as error:
        return type(error), str(error)


def require_alike(dataset, *arguments, **options):
    state = torch.get_rng_state()
    ours = outcome(dataset, *arguments, **options)
    assert torch.equal(state, torch.get_rng_state())
    with sample_by_sample():
        assert ours == outcome(dataset, *arguments, **options)
    return ours[0] is list


def some_step(rng, T, channels, is_tensor, own):
    def sides():
        return rng.choice([rng.randint(0, 4), *([rng.randint(0, 4) for _ in range(n)] for n in (1, 2, 4))])

    def size():
        return rng.choice([rng.randint(1, 14), (rng.randint(1, 14), rng.randint(1, 14))])

    fills = [0, 0, 7, 255, 0.5, *[tuple(rng.randrange(256) for _ in range(channels))] * (T is v2 or not is_tensor)]
    padding = {
        "fill": rng.choice(fills),
        "padding_mode": rng.choice(["constant"] * 3 + ["edge", "reflect", "symmetric"]),
    }
    means = [[rng.uniform(0.1, 1) for _ in range(rng.choice([1, channels]))] for _ in range(2)]
    steps = [
        lambda: T.RandomHorizontalFlip(rng.choice([0.5, rng.random(), 0, 1])),
        lambda: T.RandomVerticalFlip(rng.random()),
        lambda: T.Pad(sides(), **padding),
        lambda: T.CenterCrop(size()),
        lambda: T.RandomCrop(size(), rng.choice([None, sides()]), rng.random() < 0.8, **padding),
        torch.nn.Identity,
    ]
    if is_tensor:
        steps += [
            lambda: T.Compose([T.ConvertImageDtype(rng.choice(FLOATS)), T.Normalize(*means, rng.random() < 0.3)])
        ] * 2
        steps += [lambda: T.ConvertImageDtype(rng.choice([*FLOATS, torch.uint8, torch.int16]))]
        steps += [lambda: T.Compose([T.ConvertImageDtype(torch.uint8), T.ToPILImage(), T.ToTensor()])]
        steps += [lambda: v2.ToDtype({tv_tensors.Image: rng.choice(FLOATS), "others": None})]
        steps += [v2.ToPureTensor, v2.ToImage, lambda: v2.ToDtype(rng.choice(FLOATS), rng.random() < 0.7)]
    if own and rng.random() < 0.3:
        steps = [lambda: T.Lambda(lambda image: image), lambda: T.Resize(7), lambda: T.RandomInvert(), lambda: seldom]
    return rng.choice(steps)()


def seldom(image):
    if random.random() < 0.1:
        torch.rand(2)
    return image


def with_state(samples):
    """The samples, and where they have left the generator. Dimensions of one element have no stride to speak of."""
    return [(each.squeeze(), each.shape, type(each), target) for each, target in samples], torch.get_rng_state()


def some_images(rng, own):
    name, T = rng.choice(NAMES), rng.choice([transforms, v2])
    channels = 3 if name.startswith(("CIFAR", "SVHN")) else 1
    steps = [some_step(rng, T, channels, False, own) for _ in range(rng.randint(0, 3))]
    steps.append(rng.choice([T.ToTensor, T.PILToTensor, *[v2.ToImage] * (T is v2)])())
    steps += [some_step(rng, T, channels, True, own) for _ in range(rng.randint(0, 3))]
    size, convert = (rng.randint(1, 14), rng.randint(1, 14)), rng.choice([None] * 4 + [seldom] * own)
    return images(name, T.Compose(steps), rng.randint(4, 40), size, rng.randrange(99), convert)


def some_arrays(rng):
    def one(count):
        shape = [count, *(rng.randint(1, 3) for _ in range(rng.randint(0, 4)))]
        dtype = rng.choice([*FLOATS, torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64])
        order = rng.sample(range(len(shape)), len(shape))
        values = torch.randn([shape[at] for at in order], generator=torch.Generator().manual_seed(rng.randrange(99)))
        values = (values * 9).to(dtype).permute(*np.argsort(order))
        return rng.choice([values, values.contiguous(), values[:1].expand(shape)])

    count = rng.randint(4, 40)
    if rng.random() < 0.5:
        return TensorDataset(*(one(count) for _ in range(rng.randint(1, 3))))
    values = one(count)
    return values.numpy() if rng.random() < 0.5 and values.dtype is not torch.bfloat16 else values


def wrapped(rng, dataset):
    for _ in range(rng.choice([0, 0, 1, 2])):
        indices = [rng.randrange(len(dataset)) for _ in range(rng.randint(4, 30))]
        subset = Subset(dataset, rng.choice([list, tuple, np.array, torch.tensor])(indices))
        dataset = rng.choice([subset, ConcatDataset([subset, dataset])])
    return dataset


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["arrays", "known steps", "some steps of the user's"])
def test_drawn_datasets_give_the_same_bits_both_ways(kind, seed, monkeypatch):
    # The check at first use would hide a mistake, by turning the fast path off.
    verdicts, agree = [], fast_path._agree
    monkeypatch.setattr(fast_path, "_agree", lambda *ways: verdicts.append(agree(*ways)) or True)
    rng, read, whole = random.Random(f"{kind} {seed}"), 0, 0
    for _ in range(20):
        dataset = wrapped(rng, some_arrays(rng) if kind == "arrays" else some_images(rng, kind != "known steps"))
        collate_fn = with_state if kind.startswith("some") and rng.random() < 0.5 else None
        read += require_alike(dataset, rng.choice([1, 3, 8, 17, 64]), seed=rng.randrange(2**40), collate_fn=collate_fn)
        whole += obstacle(dataset) is None
    assert verdicts and all(verdicts)
    assert read >= 12 and (whole >= 11 or kind.startswith("some"))


@pytest.mark.parametrize("T", [transforms, v2])
@pytest.mark.parametrize("name", ["FashionMNIST", "CIFAR10"])
def test_the_usual_pipeline_reads_no_sample_by_itself_after_the_check(name, T):
    dataset = images(name, usual(T), 300)
    assert obstacle(dataset) is None and require_alike(dataset, 256)
    batches = iter(loader := nbddp.DataLoader(dataset, 16))
    with mock.patch("PIL.Image.Image.__init__", side_effect=AssertionError):
        assert len([*batches, loader.fetch([3, 0])]) == 20
        with pytest.raises(AssertionError):
            dataset[0]


def test_datasets_that_draw_differently_can_be_joined():
    plain = transforms.Compose([transforms.CenterCrop(9), transforms.ToTensor()])
    joined = ConcatDataset([images(transform=usual()), images("USPS", plain), images(transform=usual(v2))])
    assert obstacle(joined) is None and require_alike(joined)
    mixed = ConcatDataset([joined, TensorDataset(torch.rand(9, 1, 9, 9), torch.arange(9))])
    assert "differ in type" in obstacle(mixed)
    assert require_alike(ConcatDataset([torch.arange(9), torch.rand(9)]))


def test_many_joined_datasets_are_read_at_once_only_in_batches_that_gain_by_it():
    dataset = ConcatDataset(torch.rand(10, 5, 2))
    assert "more than 8 datasets at this batch size" in fast_path.assess(dataset, default_collate, 32).obstacle
    assert fast_path.whole_batch(dataset, default_collate, [([*range(32)], 0)], 32) is None
    assert fast_path.assess(dataset, default_collate, 40) == (None, True)
    # Its last batch is short, and must not start the workers.
    batches = iter(nbddp.DataLoader(dataset, 40, num_workers=1))
    assert torch.equal(torch.cat(list(batches)), torch.cat(dataset.datasets)) and not batches.stats.worker_count


@pytest.mark.parametrize(
    ("before", "after", "one_by_one"),
    [
        ([], [torch.flatten], set()),
        ([transforms.Resize(11)], [], {"pad", "crop", "hflip"}),
        ([], [transforms.RandomErasing()], {"pad", "crop", "hflip", "to_tensor", "normalize"}),
    ],
)
def test_the_known_steps_around_an_unknown_one_are_done_at_once(before, after, one_by_one):
    dataset = images(transform=transforms.Compose([*before, usual(transforms, *after)]), count=48)
    assert require_alike(dataset)
    batches = iter(nbddp.DataLoader(dataset, 16))
    next(batches)
    called = set()
    with mock.patch.object(transforms.functional, "_log_api_usage_once", lambda each: called.add(each.__name__)):
        next(batches)
    assert called - {"get_dimensions", "resize", "erase"} == one_by_one


def test_the_users_code_sees_each_sample_once_and_its_error_names_the_index():
    seen = []
    dataset = images(transform=usual(transforms, lambda image: seen.append(1) or image / (1 / (20 - len(seen)))))
    with pytest.raises(ZeroDivisionError) as caught:
        list(nbddp.DataLoader(dataset, 16))
    assert len(seen) == 20 and "reading index 19" in caught.value.__notes__[0]


class Inverted(datasets.MNIST):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return -image if index == 1 else image, target


class Flip(transforms.RandomHorizontalFlip):
    pass


def wrapping(owner, name):
    stock = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))


def flip_of(dataset):
    return dataset.transform.transforms[1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: mock.patch.object(data.transform, "transforms", [Flip(), usual()]), "the transform `Flip`"),
        (lambda data: mock.patch.object(data, "target_transform", float), "`target_transform`"),
        (lambda data: mock.patch.object(flip_of(data), "forward", lambda image: image), "a method of its own"),
        (lambda data: flip_of(data).register_forward_hook(lambda *_: None), "has a hook"),
        (lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None), "has a hook"),
        (lambda _: wrapping(datasets.MNIST, "__getitem__"), "the patched `MNIST.__getitem__`"),
        (lambda _: wrapping(transforms.RandomHorizontalFlip, "forward"), "`RandomHorizontalFlip.forward`"),
        (lambda _: wrapping(transforms.functional, "hflip"), "functional.hflip`"),
        (lambda _: wrapping(torch, "rand"), "`torch.rand`"),
        (lambda _: mock.patch.object(transforms.functional, "hflip", transforms.functional.vflip), "differently"),
        (lambda _: mock.patch("torchvision.__version__", "1.0.0"), "torchvision 1.0.0"),
        (lambda _: mock.patch("torch.__version__", "3.0.0"), "torch 3.0.0"),
        (lambda _: tv_tensors.set_return_type("TVTensor"), "set_return_type"),
        (lambda _: torch.device("cpu"), "a default device"),
        (lambda _: mock.patch.object(torchvision.V2_SETTINGS, "_is_on", False), "set_return_type"),
        (lambda _: mock.patch.object(torch_workers.WHOLE_BATCHES, "_is_on", False), "has a hook"),
        (
            lambda _: mock.patch.dict(torch.utils.data._utils.collate.default_collate_fn_map, {int: lambda b, **_: b}),
            "`default_collate`",
        ),
    ],
)
def test_what_is_not_as_its_library_made_it_is_named_and_read_the_ordinary_way(change, named):
    dataset = images(transform=usual(), count=12)
    assert obstacle(dataset) is None
    with change(dataset):
        assert named in obstacle(dataset) and require_alike(dataset)
    assert obstacle(dataset) is None


@pytest.mark.parametrize("is_used_before", [False, True])
@pytest.mark.parametrize(
    ("T", "name", "replacement"),
    [
        (transforms, "torchvision.transforms._functional_tensor.normalize", lambda image, *_, **__: image),
        (transforms, "torchvision.transforms._functional_pil.hflip", lambda image: image),
        (v2, "torchvision.transforms.v2.RandomHorizontalFlip._needs_transform_list", lambda _, inputs: [False]),
    ],
)
def test_a_patch_of_private_code_counts_from_the_next_epoch_until_it_is_undone(T, name, replacement, is_used_before):
    dataset = images(transform=usual(T))
    assert not is_used_before or require_alike(dataset)
    with mock.patch(name, replacement):
        assert require_alike(dataset)
        patched = outcome(dataset)
    fetched = described(nbddp.DataLoader(dataset, seed=1).fetch([3, 0]))
    with sample_by_sample():
        assert fetched == described(nbddp.DataLoader(dataset, seed=1).fetch([3, 0]))
    assert require_alike(dataset) and outcome(dataset) != patched and obstacle(dataset) is None


def test_a_list_of_targets_of_mixed_types_is_collated_as_usual():
    dataset = images("CIFAR10", usual(), 50)
    dataset.targets[20:] = [np.int32(3)] * 30
    assert require_alike(dataset, shuffle=False)


def test_other_datasets_are_named_and_read_the_ordinary_way():
    inverted = images(transform=usual())
    inverted.__class__ = Inverted
    assert obstacle(Subset(inverted, range(9))) == "the dataset's class, `Inverted`" and require_alike(inverted)
    assert obstacle(torch.rand(9), collate_fn=list) == "the `collate_fn`"
    assert next(iter(nbddp.DataLoader(torch.rand(9, requires_grad=True), 4))).grad_fn.name() == "StackBackward0"
    assert "not a plain array" in obstacle(np.array(list("abcd")))
    for odd in (images(), np.arange(18).reshape(9, 2)[:, ::-1]):
        assert obstacle(odd) and not require_alike(odd)


@pytest.mark.parametrize(
    "batch", [[0, -1], [2, True], [2, torch.tensor([3])], [0, 9], [0.0], [[0, 1]], [torch.tensor([1])], []]
)
def test_odd_indices_mean_what_they_do_one_by_one(batch):
    rows = torch.rand(9, 2)
    for dataset in (rows, Subset(rows, range(9)), ConcatDataset([rows[:4], rows[4:]])):
        require_alike(dataset, 1, shuffle=None, batch_sampler=[batch])


def test_another_librarys_collate_function_is_no_obstacle(monkeypatch):
    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, Flip, lambda batch, **_: batch)
    assert obstacle(torch.rand(9)) is None


def test_a_mistake_in_a_step_turns_the_fast_path_off(monkeypatch):
    monkeypatch.setitem(pipelines._STEPS, "RandomHorizontalFlip", pipelines._STEPS["RandomVerticalFlip"])
    assert "differently" in obstacle(images(transform=usual()))
    assert require_alike(images(transform=usual())) and require_alike(images(transform=usual(transforms, torch.neg)))


def test_a_batch_does_not_share_memory_with_the_dataset():
    rows = torch.zeros(4, 2)
    for dataset in (rows, rows.numpy()):
        next(iter(nbddp.DataLoader(dataset, 4))).add_(1).resize_(99)
    assert not rows.any()


def test_each_change_shows_in_the_next_batch():
    def epoch():
        dataset = images(transform=usual(), count=64)
        crop, flip, _, normalize = steps = dataset.transform.transforms
        changes = [
            lambda: setattr(flip, "p", 1),
            lambda: normalize.mean.__setitem__(0, 0.9),
            lambda: setattr(normalize, "std", torch.tensor([2.0])),
            lambda: normalize.std.add_(1),
            lambda: steps.remove(crop),
            lambda: setattr(dataset, "data", 255 - dataset.data),
            lambda: steps.append(torch.neg),
            lambda: None,
        ]
        batches = zip(nbddp.DataLoader(dataset, 8, seed=0), changes, strict=True)
        return described([(batch, change()) for batch, change in batches])

    ours = epoch()
    with sample_by_sample():
        assert ours == epoch()


def test_light_batches_need_no_workers_and_can_be_resumed():
    """A unit test fails if it starts a process."""
    dataset = images(transform=usual())
    with warnings.catch_warnings(), as_rank(1, 2):
        warnings.simplefilter("ignore")
        loader, later = (nbddp.DataLoader(dataset, 4, True, num_workers=4, seed=0) for _ in range(2))
        batches = iter(loader)
        first = [next(batches), next(batches)]
        later.load_state_dict(loader.state_dict())
        with sample_by_sample():
            expected = list(nbddp.DataLoader(dataset, 4, True, seed=0))
        assert described([*first, *later]) == described(expected) and loader.num_workers == 4


@pytest.mark.parametrize("options", [{}, {"num_samples": 2500}, {"num_samples": 9}, {"replacement": True}])
def test_the_shuffle_is_the_samplers(options):
    rows = torch.arange(2100)
    assert require_alike(rows, 700, shuffle=None, sampler=torch.utils.data.RandomSampler(rows, **options))


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shard": "pad"}])
def test_each_rank_gets_its_part_of_the_samplers_shuffle(options):
    for size in (4, 24, 25, 61):
        with as_rank(size % 3, 3):
            assert require_alike(torch.arange(size), 4, **options)


def test_the_tables_name_only_what_torchvision_has():
    assert all(hasattr(datasets, name) for name in sources._IMAGE_DATASETS)
    assert all(hasattr(v2, name) for name in pipelines._STEPS)


class Understated(Counting):
    def __len__(self):
        return 10


def test_a_stream_that_is_longer_than_it_said_warns_as_torchs_does():
    loader = nbddp.DataLoader(Understated(13), None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sum(1 for _ in loader) == 13
        assert len(loader) == 10
        samples = iter(loader)
        assert [next(samples) for _ in range(10)] == list(range(10))
        assert len(list(nbddp.DataLoader(Understated(10), 4))) == 3
    for count in (11, 12, 13):
        with pytest.warns(
            UserWarning, match=f"Understated was reported to be 10 .* but {count} samples have"
        ) as caught:
            next(samples)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(("shard", "fetched"), [(False, "12 samples have been fetched."), (True, "on one of 2 ranks.")])
def test_a_stream_in_batches_warns_at_the_first_sample_too_many(shard, fetched):
    with as_rank(0, 2), pytest.warns(UserWarning) as caught:
        loader = nbddp.DataLoader(Understated(20), 4, shard=shard)
        assert len(loader) < len(list(loader))
    assert [str(each.message).endswith(fetched) for each in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_a_stream_that_has_grown_with_its_length_does_not_warn():
    class Growing(Counting):
        def __len__(self):
            return self.size

    loader = nbddp.DataLoader(Growing(10), 4)
    assert len(loader) == 3
    loader.dataset.size = 20
    assert len(list(loader)) == 5
