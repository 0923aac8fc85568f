import collections
import itertools

from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from nbddp._data import epoch_plans
from nbddp._data.epoch_plans import Shard

worlds = st.one_of(st.integers(1, 9), st.sampled_from([16, 63, 64, 255, 1000, 1024]))
batch_sizes = st.one_of(st.integers(1, 5), st.sampled_from([32, 100]))


@st.composite
def shapes(draw):
    """Sizes near a whole number of steps, where the trouble is, as well as others."""
    world = draw(worlds)
    batch_size = draw(batch_sizes if world < 100 else st.integers(1, 3))
    whole = draw(st.integers(0, 3)) * world * batch_size
    return max(0, whole + draw(st.integers(-2, 2 * world + 2))), batch_size, world


def dealt(size, batch_size, world, *, drop_last=False, pad=False):
    return [
        list(epoch_plans.deal(range(size), batch_size, drop_last, Shard(rank, world, pad))) for rank in range(world)
    ]


def items(ranks):
    return sorted(item for batches in ranks for batch in batches for item in batch.items)


@given(shapes())
@example((1025, 2, 1024))
@example((2049, 2, 1024))
@example((3, 8, 1024))
def test_exact_reads_each_sample_once_in_equal_steps(shape):
    size, batch_size, world = shape
    ranks = dealt(*shape)
    steps = epoch_plans.count(size, batch_size, False, Shard(0, world))
    assert {len(batches) for batches in ranks} == {steps}
    assert all(1 <= len(batch.items) <= batch_size for batches in ranks for batch in batches)
    assert all(len(batch.items) == batch_size for batches in ranks for batch in batches[:-2])
    repeats = sum(batch.repeats for batches in ranks for batch in batches)
    assert repeats == max(0, steps * world - size)
    assert len(items(ranks)) == size + repeats and set(items(ranks)) == set(range(size))
    assert not repeats or batch_size == 1 or size < world


@given(shapes())
def test_drop_last_leaves_whole_steps(shape):
    size, batch_size, world = shape
    ranks = dealt(*shape, drop_last=True)
    assert {len(batches) for batches in ranks} == {epoch_plans.count(size, batch_size, True, Shard(0, world))}
    assert items(ranks) == list(range(size - size % (batch_size * world)))
    assert all(len(batch.items) == batch_size for batches in ranks for batch in batches)


@given(shapes(), st.booleans(), st.integers(0, 1023))
def test_pad_is_the_distributed_sampler(shape, drop_last, rank):
    size, batch_size, world = shape
    shard = Shard(rank % world, world, pad=True)
    stock = BatchSampler(DistributedSampler(range(size), world, shard.rank, shuffle=False), batch_size, drop_last)
    assert [batch.items for batch in epoch_plans.deal(range(size), batch_size, drop_last, shard)] == list(stock)
    assert epoch_plans.count(size, batch_size, drop_last, shard) == len(stock)


@given(st.integers(0, 300), batch_sizes, st.booleans())
def test_one_rank_gets_the_stock_batches(size, batch_size, drop_last):
    (batches,) = dealt(size, batch_size, 1, drop_last=drop_last)
    assert [batch.items for batch in batches] == list(BatchSampler(range(size), batch_size, drop_last))


def test_one_sample_over_evens_out_the_last_two_steps():
    sizes = [[len(batch.items) for batch in batches] for batches in dealt(1001, 100, 2)]
    assert sizes == [[100, 100, 100, 100, 51, 50], [100, 100, 100, 100, 50, 50]]


@settings(max_examples=200)
@given(st.lists(st.integers(1, 6), max_size=40), st.one_of(st.integers(1, 9), st.just(64)), st.booleans())
def test_ready_made_batches_are_cut_but_never_merged(sizes, world, pad):
    batches = [[(number, at) for at in range(size)] for number, size in enumerate(sizes)]
    ranks = [list(epoch_plans.deal_batches(batches, Shard(rank, world, pad))) for rank in range(world)]
    assert {len(own) for own in ranks} == {-(-len(batches) // world)}
    assert all(len({number for number, _ in batch.items}) == 1 for own in ranks for batch in own)
    once = collections.Counter(item for own in ranks for batch in own if not batch.repeats for item in batch.items)
    assert once == collections.Counter(itertools.chain(*batches))
    if not pad and len(sizes) >= world and min(sizes) > 1:
        assert not any(batch.repeats for own in ranks for batch in own)


def test_an_endless_order_is_dealt_lazily():
    assert next(epoch_plans.deal(itertools.count(), 2, False, Shard(1, 2))).items == [1, 3]
    assert next(epoch_plans.deal_batches(([n] for n in itertools.count()), Shard(1, 2))).items == [1]


@given(st.integers(1, 500))
def test_the_pieces_of_a_fetch_keep_its_order(size):
    pieces = epoch_plans.pieces(list(range(size)))
    assert list(itertools.chain(*pieces)) == list(range(size))
    assert all(pieces) and len(pieces[0]) == 1
