"""Read a batch of a recognised dataset, once a few of its samples have come out the same both ways.

An error in here means only that the batch is read the ordinary way, which raises it again if it is the dataset's.
The user's own code is never run for a check, and never twice.
"""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from ... import _log
from ..._compat import torch_workers
from ..._fail_soft import cause, raise_if_from_handler
from .. import random_streams
from . import pipelines, sources
from .pipelines import Pipeline, Transform
from .recognition import Unrecognised, forget, is_stock, remembered, require_plain_torch, same
from .sources import ImageSource, Indices, Source

_CHECKED_SAMPLES = 8
# Up to here, making a batch costs the training process about as much as taking one from a worker.
_LIGHT_BYTES, _LIGHT_PIXELS = 2**21, 2**18
# Larger arrays may be mapped from a disk, whose delays workers hide.
_LIGHT_DATASET_BYTES = 2**31
# With fewer samples or larger images, it does not pay to do only some of the steps at once.
_LEAST_SAMPLES, _MOST_PIXELS = 8, 2**14


class Assessment(NamedTuple):
    """What keeps a loader from reading whole batches, if anything. If those are light, workers would only add cost."""

    obstacle: str | None = None
    is_light: bool = False


def assess(dataset: Any, collate_fn: Any, batch_size: int | None) -> Assessment:
    """`batch_size` is None if it is not known."""
    try:
        parts = _whole(dataset, collate_fn, batch_size).parts()
        is_light = batch_size is not None and all(_is_light(part, batch_size) for part in parts)
        return Assessment(None, is_light)
    except Exception as error:
        return Assessment(_obstacle(error))


def check_anew(dataset: Any) -> None:
    """Have images checked at their next use. A patch of torchvision's private code shows only in the samples."""
    try:
        if any(isinstance(part, ImageSource) for part in sources.recognise(dataset).parts()):
            forget()
    except Exception as error:
        _obstacle(error)


def whole_batch(
    dataset: Any, collate_fn: Any, pieces: Sequence[tuple[list[Any], int]], batch_size: int | None = None
) -> Any:
    """The collated batch, or None. Each piece is some indices and their seed. The global generators are not used."""
    try:
        source = _whole(dataset, collate_fn, batch_size)
        indices = pieces[0][0] if len(pieces) == 1 else [index for piece, _ in pieces for index in piece]
        streams = [(len(piece), seed) for piece, seed in pieces]
        return _read(source, sources.as_indices(indices), streams)
    except Exception as error:
        _obstacle(error)
        return None


def _obstacle(error: Exception) -> str:
    if type(error) is Unrecognised:
        return str(error)
    raise_if_from_handler(error)
    return f"an error in a trial ({cause(error)})"


def _recognise(dataset: Any, batch_size: int | None) -> Source:
    source = sources.recognise(dataset, batch_size)
    require_plain_torch()
    return source


def _whole(dataset: Any, collate_fn: Any, batch_size: int | None) -> Source:
    source, collating = _recognise(dataset, batch_size), torch_workers.collate_functions()
    for part in source.parts():
        if isinstance(part, ImageSource):
            if obstacle := part.pipeline.obstacle:
                raise Unrecognised(obstacle)
            if part.dataset.target_transform is not None:
                raise Unrecognised("the `target_transform`")
    if collate_fn is not default_collate:
        raise Unrecognised("the `collate_fn`")
    if not remembered(("collating", collating), lambda: _collates_as_usual(collating)):
        raise Unrecognised("a change to `default_collate`")
    if not remembered((source.key, collating), lambda: _reads_alike(source)):
        raise Unrecognised("samples that came out differently when read both ways")
    return source


def _collates_as_usual(functions: Sequence[tuple[Any, Any]]) -> bool:
    # Libraries such as tensordict add types of their own, which no sample here has.
    samples = (0, np.float32(0), np.int64(0), np.zeros(1), torch.zeros(1), ())
    used = [function for kinds, function in functions if any(isinstance(each, kinds) for each in samples)]
    return bool(used) and all(map(is_stock, used))


def _is_light(part: Source, batch_size: int) -> bool:
    if isinstance(part, ImageSource):
        return batch_size * part.pipeline.values <= _LIGHT_PIXELS
    size = sum(each.nbytes for each in part.arrays)
    is_here = all(getattr(each, "is_cpu", True) for each in part.arrays)
    return bool(is_here and size <= _LIGHT_DATASET_BYTES and batch_size * size <= _LIGHT_BYTES * len(part.dataset))


def _read(source: Source, indices: Indices, streams: Sequence[tuple[int, Any]]) -> Any:
    """Each of `streams` is a number of samples, and their generator or its seed."""
    if type(source) is Source and not source.inner:
        return source.read(indices)
    located = source.locate(indices, np.arange(len(indices)))
    known = {at: part.pipeline for at, (part, _, _) in enumerate(located) if isinstance(part, ImageSource)}
    draws = _draws([(each.bounds, located[at][2]) for at, each in known.items()], streams) if known else []
    batches: list[Any] = []
    for at, (part, own, _) in enumerate(located):
        if isinstance(part, ImageSource):
            if not known[at].gives_tensors:
                raise Unrecognised("images that stay PIL's")
            batches.append([known[at].batch(part.images(own), draws.pop(0)), part.targets(own)])
        else:
            batches.append(part.read(own))
    if len(batches) == 1:
        return batches[0]
    return _joined(batches, np.concatenate([places for _, _, places in located]).argsort())


def _joined(batches: Sequence[Any], order: Indices) -> Any:
    if all(type(each) is list for each in batches):
        return [_joined(column, order) for column in zip(*batches, strict=True)]
    if len({(each.dtype, each.shape[1:]) for each in batches}) > 1:
        raise Unrecognised("datasets whose samples differ in type or shape")
    return sources.rows(torch.cat(list(batches)), order)


def _draws(parts: list[tuple[list[int], Indices]], streams: Sequence[tuple[int, Any]]) -> list[list[torch.Tensor]]:
    """For each part, given by its bounds and its samples' places in the batch, one tensor for each bound.

    Every draw takes one word from the generator. So all words are drawn once for each bound, from the same state.
    """
    counts = np.zeros(sum(length for length, _ in streams), np.int64)
    for bounds, places in parts:
        counts[places] = len(bounds)
    starts, first = np.concatenate([[0], counts.cumsum()]), 0
    drawn: dict[int, list[torch.Tensor]] = {bound: [] for bounds, _ in parts for bound in bounds}
    for length, stream in streams if drawn else ():
        generator = torch.Generator().manual_seed(stream) if type(stream) is int else stream
        state, size = generator.get_state(), (int(starts[first + length] - starts[first]),)
        for bound, found in drawn.items():
            draw = torch.rand if bound == pipelines.UNIFORM else functools.partial(torch.randint, bound)
            found.append(draw(size, generator=generator.set_state(state)))
        first += length
    words = {bound: torch.cat(found).numpy() for bound, found in drawn.items()}
    return [
        [torch.from_numpy(words[bound][starts[places] + at]) for at, bound in enumerate(bounds)]
        for bounds, places in parts
    ]


def _agree(ours: Callable[[torch.Generator], Any], theirs: Callable[[], Any]) -> bool:
    def compare() -> bool:
        generator = torch.Generator().manual_seed(0)
        torch.default_generator.manual_seed(0)
        return same([ours(generator), generator.get_state()], [theirs(), torch.get_rng_state()])

    # In a worker, collating would open shared memory.
    info = torch_workers.swap_worker_info(None)
    try:
        agree = random_streams.isolated((), compare)
    finally:
        torch_workers.swap_worker_info(info)
    _log.debug("samples that were read one by one and at once %s", "agree" if agree else "differ")
    return agree


def _some_indices(dataset: Any) -> Indices:
    return np.linspace(0, len(dataset) - 1, min(len(dataset), _CHECKED_SAMPLES)).astype(np.int64)


def _reads_alike(source: Source) -> bool:
    indices = _some_indices(source.dataset)
    return all(map(_reads_alike, source.inner)) and _agree(
        lambda generator: _read(source, indices, [(len(indices), generator)]),
        lambda: default_collate([source.dataset[index] for index in indices.tolist()]),
    )


def _through(steps: Sequence[Transform], image: Any) -> Any:
    for step in steps:
        image = step.call(image)
    return image


class PartialReader:
    """Reads the samples of an image dataset that has some code of the user's, with the steps around that done at once.

    The first steps are done ahead, on the guess that the user's code draws nothing from torch's generator. If it
    does, the samples after it go the ordinary way, and in later batches so do all random steps.
    """

    def __init__(self) -> None:
        self._guesses = True

    def samples(self, dataset: Any, indices: list[Any], before: Callable[[Any], None]) -> list[Any] | None:
        """Or None, with nothing drawn. It uses the global generators, and calls `before` with each index."""
        if operator.length_hint(indices) < _LEAST_SAMPLES:
            return None
        try:
            part, own, length, draws, images = self._begin(dataset, indices)
            targets = part.targets(own).tolist() if part.calls_int else [part.arrays[1][each] for each in own.tolist()]
        except Exception as error:
            _obstacle(error)
            return None
        steps, convert = part.steps, part.dataset.target_transform
        end = max((at + 1 for at, step in enumerate(steps) if not step.is_fixed), default=0)
        end, bare, samples = max(end, length), _without_transforms(part.dataset), []
        ending = _Ending(steps[end:])
        for at, index in enumerate(own.tolist()):
            before(indices[at])
            if images:
                if draws:
                    torch.rand(draws)
                    state = torch.get_rng_state()
                image, target = _through(steps[length:end], images[at]), targets[at]
            else:
                image, target = bare[index]
                image = _through(steps[:end], image)
            samples.append([ending.take(at, image), target if convert is None else convert(target)])
            if images and draws and not torch.equal(state, torch.get_rng_state()):
                images, self._guesses = [], False
        for at, image in ending.results():
            samples[at][0] = image
        return list(map(tuple, samples))

    def _begin(self, dataset: Any, indices: list[Any]) -> tuple[ImageSource, Indices, int, int, list[Any]]:
        """The dataset that has the samples, its indices, the steps done, their draws for a sample, and the images."""
        # As for batches of one, so that a ConcatDataset is soon given up.
        source = _recognise(dataset, 1)
        part, *others = source.parts()
        if others or not isinstance(part, ImageSource):
            raise Unrecognised("too little to gain")
        ((_, own, _),) = source.locate(sources.as_indices(indices), np.arange(len(indices)))
        steps = part.steps
        if not self._guesses:
            steps = steps[: next((at for at, step in enumerate(steps) if not step.is_fixed), None)]
        head = Pipeline.longest(steps, part.arrays[0].shape[1:], for_samples=True)

        def read(indices: Indices, generator: torch.Generator) -> list[Any]:
            (draws,) = _draws([(head.bounds, np.arange(len(indices)))], [(len(indices), generator)])
            return head.samples(part.images(indices), draws)

        def check() -> bool:
            some, bare = _some_indices(part.dataset), _without_transforms(part.dataset)
            return _agree(
                functools.partial(read, some),
                lambda: [_through(steps[: head.length], bare[index][0]) for index in some.tolist()],
            )

        if not remembered((part.key, head.length), check):
            return part, own, 0, 0, []
        return part, own, head.length, len(head.bounds), read(own, torch.Generator().set_state(torch.get_rng_state()))


def _without_transforms(dataset: Any) -> Any:
    bare = copy.copy(dataset)
    bare.transform = bare.target_transform = None
    return bare


class _Ending:
    """The last steps, which draw nothing. Small PIL images that are like the first are kept, to be done at once."""

    def __init__(self, steps: Sequence[Transform]) -> None:
        self._steps, self._kept = steps, dict[int, pipelines.Codes]()
        self._form: object = None
        self._pipeline: Pipeline | None = None

    def take(self, at: int, image: Any) -> Any:
        """The finished image, or None if it is kept."""
        if self._steps and type(image).__module__ == "PIL.Image" and image.mode in ("L", "RGB"):
            if self._form is None:
                self._form, self._pipeline = (image.mode, image.size), self._prepare(image)
            if self._pipeline and self._form == (image.mode, image.size):
                self._kept[at] = pipelines.codes_of(image)
                return None
        return _through(self._steps, image)

    def results(self) -> list[tuple[int, Any]]:
        if not (self._pipeline and self._kept):
            return []
        return list(zip(self._kept, self._pipeline.samples(np.stack(list(self._kept.values())), []), strict=True))

    def _prepare(self, image: Any) -> Pipeline | None:
        try:
            shape = len(image.mode), image.height, image.width
            if math.prod(shape) > _MOST_PIXELS:
                return None
            found = Pipeline.longest(self._steps, shape, for_samples=True)
            is_usable = found.length == len(self._steps) and found.gives_tensors
            codes = pipelines.codes_of(image)[None]
            check = functools.partial(
                _agree, lambda _: found.samples(codes, []), lambda: [_through(self._steps, image)]
            )
            return found if is_usable and remembered(found, check) else None
        except Exception as error:
            _obstacle(error)
            return None
