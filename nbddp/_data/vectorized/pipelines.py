"""torchvision's transforms, on a batch of 8-bit images.

A step either moves pixels or changes each by itself. Moves are made on the 8-bit codes, in NumPy. The other steps are
run as they are, once, on an image that has each code once. That gives a table of the final values, with no arithmetic
of our own that could round differently.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._compat import torch_workers, torchvision
from .recognition import Unrecognised, is_from, remembered, unpatched

# By sample, channel, row and column.
Codes = NDArray[Any]
# Among the bounds of `torch.randint`, this stands for `torch.rand`.
UNIFORM = 0

_METHODS = ("__call__", "forward", "get_params", "make_params", "transform", "check_inputs", "_call_kernel")
_FUNCTIONS = (
    *("pad", "crop", "center_crop", "hflip", "vflip", "horizontal_flip", "vertical_flip", "normalize"),
    *("to_tensor", "pil_to_tensor", "to_image", "to_pil_image", "to_dtype", "convert_image_dtype"),
)
_MODULE_STATE = frozenset(vars(torch.nn.Module()))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# So many values are looked up at a time, so that their indices stay in the processor's cache.
_CHUNK = 2**15


class Transform(NamedTuple):
    """One step. Those with equal keys do the same. One that is not known has no key, and an `obstacle`."""

    call: Any
    key: object = None
    obstacle: str = ""

    @property
    def is_fixed(self) -> bool:
        return not self.obstacle and not type(self.call).__name__.startswith("Random")


def steps_of(transform: Any) -> list[Transform]:
    kind = type(transform)
    is_group = kind is torch.nn.Sequential or kind.__name__ == "Compose"
    try:
        if kind not in (torch.nn.Sequential, torch.nn.Identity) and not (
            (is_group or kind.__name__ in _STEPS) and is_from(kind, "torchvision.transforms.")
        ):
            raise Unrecognised(_named(transform))
        own = vars(transform)
        if not own.keys().isdisjoint(_METHODS) or torch_workers.has_forward_hooks(transform):
            raise Unrecognised(f"{_named(transform)}, which has a hook or a method of its own")
        methods = unpatched(kind, _METHODS)
        if not is_group:
            settings = [_plain(value, transform) for name, value in own.items() if name not in _MODULE_STATE]
            return [Transform(transform, (kind, methods, repr(settings)))]
        inner = list(transform) if kind is torch.nn.Sequential else transform.transforms
        if type(inner) not in (list, tuple) or not inner:
            raise Unrecognised(_named(transform))
        return [step for each in inner for step in steps_of(each)]
    except Unrecognised as error:
        return [Transform(transform, None, error.args[0])]


def surroundings() -> Hashable:
    """What steps depend on, besides their own settings."""
    modules = [sys.modules.get(f"torchvision.transforms{version}.functional") for version in ("", ".v2")]
    functions = tuple(unpatched(module, _FUNCTIONS) for module in modules if module)
    if modules[1] and torchvision.keeps_subclasses():
        raise Unrecognised("`tv_tensors.set_return_type`")
    return functions, unpatched(torch, ("rand", "randint")), torch.get_default_dtype()


def _named(transform: Any) -> str:
    is_function = type(transform) is type(_named)
    return f"the transform `{(transform if is_function else type(transform)).__name__}`"


def _plain(value: Any, step: Any) -> Any:
    """Something whose `repr` is exact, and runs none of the user's code."""
    kind = type(value)
    if value is None or kind in (int, float, bool, str, torch.dtype):
        return value
    if issubclass(kind, type):
        return value.__module__, value.__qualname__
    if kind in (list, tuple, dict):
        return kind, [_plain(each, step) for each in (value.items() if kind is dict else value)]
    if kind is np.ndarray or isinstance(value, np.number) or (kind is torch.Tensor and not value.requires_grad):
        return kind, str(value.dtype), _plain(value.tolist(), step)
    raise Unrecognised(f"{_named(step)}, which holds a {kind.__name__}")


def codes_of(image: Any) -> Codes:
    """Of one PIL image, by channel, row and column."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _pil_image(codes: Codes) -> Any:
    channels, height, width = codes.shape
    pixels = codes.transpose(1, 2, 0).tobytes()
    # `fromarray` takes three times as long.
    return sys.modules["PIL.Image"].frombytes("L" if channels == 1 else "RGB", (width, height), pixels)


class Pipeline:
    """The first `length` of some steps, for PIL images of one shape."""

    def __init__(self, steps: Sequence[Transform], shape: tuple[int, ...]) -> None:
        self.length, self.obstacle = len(steps), ""
        channels, self.height, self.width = shape
        # What the steps so far make of each code, in one row.
        self.ramp = _pil_image(np.tile(np.arange(256, dtype=np.uint8), (channels, 1, 1)))
        self.moves: list[Callable[[Codes, Iterator[torch.Tensor]], Codes]] = []
        # Those of each sample's draws, in their order.
        self.bounds: list[int] = []
        # Whether a sample would be laid out as the ramp is. A crop of a tensor, for one, is a view.
        self.has_known_layout = True
        for step in steps:
            if step.obstacle:
                raise Unrecognised(step.obstacle)
            _STEPS[type(step.call).__name__](self, step.call)
        self._table = self.table()
        self.values = len(self._table) * self.height * self.width

    @staticmethod
    def longest(steps: Sequence[Transform], shape: tuple[int, ...], *, for_samples: bool) -> Pipeline:
        """Of as many steps as can be. With `for_samples`, it must give each sample as the last of them would."""

        def find() -> Pipeline:
            obstacle = ""
            for length in range(len(steps), -1, -1):
                try:
                    found = Pipeline(steps[:length], shape)
                except Unrecognised as error:
                    obstacle = error.args[0]
                    continue
                if found.has_known_layout or not for_samples:
                    break
            found.obstacle = obstacle
            return found

        return remembered((*(step[1:] for step in steps), shape, for_samples, surroundings()), find)

    @property
    def gives_tensors(self) -> bool:
        return isinstance(self.ramp, torch.Tensor)

    def table(self) -> torch.Tensor:
        """By channel and code, as integers that have the values' bits."""
        values = self.ramp.as_subclass(torch.Tensor) if self.gives_tensors else torch.tensor(codes_of(self.ramp))
        return values[:, 0].clone(memory_format=torch.contiguous_format).view(_INTEGERS[values.itemsize])

    def batch(self, codes: Codes, draws: Sequence[torch.Tensor]) -> torch.Tensor:
        """`codes` may be overwritten. `draws` has one tensor for each of `bounds`."""
        drawn, table = iter(draws), self._table.numpy()
        for move in self.moves:
            codes = move(codes, drawn)
        dtype = self.ramp.dtype if self.gives_tensors else torch.uint8
        batch = torch.empty(len(codes), len(table), self.height, self.width, dtype=dtype)
        out, starts = batch.view(self._table.dtype).numpy(), np.arange(0, table.size, table.shape[1])[:, None, None]
        chunk = max(1, _CHUNK // self.values)
        for at in range(0, len(codes), chunk):
            places = codes[at : at + chunk]
            places = places if len(table) == 1 else np.add(places, starts.astype(np.uint16), order="C")
            table.take(places, out=out[at : at + chunk], mode="wrap")  # The default mode copies `out`.
        return batch

    def samples(self, codes: Codes, draws: Sequence[torch.Tensor]) -> list[Any]:
        batch = self.batch(codes, draws)
        if not self.gives_tensors:
            return list(map(_pil_image, batch.numpy()))
        if not self.ramp.is_contiguous():
            batch = batch.contiguous(memory_format=torch.channels_last)
        return [each.clone().as_subclass(type(self.ramp)) for each in batch.unbind()]


def _require(condition: object, step: Any) -> None:
    if not condition:
        raise Unrecognised(f"{_named(step)}, as it is used here")


def _is_v2(step: Any) -> bool:
    return ".v2." in type(step).__module__


def _each_value(pipeline: Pipeline, step: Any) -> None:
    # Means of other shapes would apply by row or by column.
    _require(all(np.ndim(getattr(step, name, 0)) <= 1 for name in ("mean", "std")), step)
    ramp = pipeline.ramp = step(pipeline.ramp)
    _require(not ramp.is_complex() if pipeline.gives_tensors else ramp.mode in ("L", "RGB"), step)
    pipeline.has_known_layout |= not pipeline.gives_tensors


def _begin_move(pipeline: Pipeline, step: Any, *, keeps_layout: bool = False) -> None:
    # A v1 step returns v2's Image as a plain tensor, but only if it has changed it.
    _require(_is_v2(step) or not pipeline.gives_tensors or type(pipeline.ramp) is torch.Tensor, step)
    pipeline.has_known_layout &= keeps_layout or not pipeline.gives_tensors


def _draw(pipeline: Pipeline, step: Any, bound: int) -> None:
    # A double takes two of the generator's words, and all else here takes one.
    _require(torch.get_default_dtype() is torch.float32, step)
    pipeline.bounds.append(bound)


def _flip(axis: int, pipeline: Pipeline, step: Any) -> None:
    _begin_move(pipeline, step, keeps_layout=True)
    _require(isinstance(chance := step.p, int | float) and 0 <= chance <= 1, step)
    _draw(pipeline, step, UNIFORM)

    def move(codes: Codes, draws: Iterator[torch.Tensor]) -> Codes:
        chosen = (next(draws) < chance).numpy()
        codes[chosen] = np.flip(codes[chosen], axis)
        return codes

    pipeline.moves.append(move)


def _sides(step: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = list(step.padding) if type(step.padding) in (list, tuple) else [step.padding]
    _require(len(sides) in (1, 2, 4) and all(type(side) is int and side >= 0 for side in sides), step)
    return sides * (4 // len(sides))


def _pad(pipeline: Pipeline, step: Any, sides: Sequence[int] | None = None) -> None:
    _begin_move(pipeline, step)
    left, top, right, bottom = sides or _sides(step)
    mode, height, width = getattr(step, "padding_mode", "constant"), pipeline.height, pipeline.width
    size = pipeline.height, pipeline.width = top + height + bottom, left + width + right
    if mode != "constant":
        # Tensors are not mirrored more than once, and pass through float32.
        _require(mode == "edge" or (max(top, bottom) < height and max(left, right) < width), step)
        _require(getattr(pipeline.ramp, "dtype", None) not in (torch.int32, torch.int64), step)
        widths = (0, 0), (0, 0), (top, bottom), (left, right)
        pipeline.moves.append(lambda codes, _: np.pad(codes, widths, mode))  # type: ignore[arg-type]
        return
    fill = 0 if not hasattr(step, "fill") else torchvision.fill_of(step) if _is_v2(step) else step.fill
    _require(fill is not NotImplemented, step)
    functional = sys.modules[f"torchvision.transforms{'.v2' * _is_v2(step)}.functional"]
    # The fill gets a new code, unless an earlier one has its value.
    pipeline.ramp = functional.pad(pipeline.ramp, [0, 0, 1, 0], fill)
    table = pipeline.table().numpy()
    filling = (table == table[:, -1:]).argmax(1)[:, None, None]
    dtype = np.min_scalar_type(filling.max())

    def move(codes: Codes, _: object) -> Codes:
        padded = np.empty((len(codes), len(filling), *size), np.promote_types(codes.dtype, dtype))
        padded[:] = filling.astype(padded.dtype)
        padded[:, :, top : top + height, left : left + width] = codes
        return padded

    pipeline.moves.append(move)


def _size(step: Any) -> tuple[int, int]:
    _require(len(step.size) == 2 and all(type(side) is int and side > 0 for side in step.size), step)
    return step.size[0], step.size[1]


def _center_crop(pipeline: Pipeline, step: Any) -> None:
    _begin_move(pipeline, step)
    height, width = _size(step)
    rows, columns = max(0, height - pipeline.height), max(0, width - pipeline.width)
    if rows or columns:
        _pad(pipeline, step, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2])
    top, left = round((pipeline.height - height) / 2), round((pipeline.width - width) / 2)
    pipeline.height, pipeline.width = height, width
    pipeline.moves.append(lambda codes, _: codes[:, :, top : top + height, left : left + width])


def _random_crop(pipeline: Pipeline, step: Any) -> None:
    _begin_move(pipeline, step)
    size = height, width = _size(step)
    sides = [0] * 4 if step.padding is None else _sides(step)
    # v2 holds them as left, right, top and bottom.
    left, top, right, bottom = [sides[at] for at in (0, 2, 1, 3)] if _is_v2(step) else sides
    rows = max(0, height - pipeline.height - top - bottom) if step.pad_if_needed else 0
    columns = max(0, width - pipeline.width - left - right) if step.pad_if_needed else 0
    pads = [[left, top, right, bottom], [columns, 0, columns, 0], [0, rows, 0, rows]]
    for pad in filter(any, [list(map(sum, zip(*pads, strict=True)))] if _is_v2(step) else pads):
        _pad(pipeline, step, pad)
    spare = pipeline.height - height, pipeline.width - width
    _require(min(spare) >= 0, step)
    # v1 draws for both axes or for neither.
    drawing = [bool(each if _is_v2(step) else any(spare)) for each in spare]
    for each, draws in zip(spare, drawing, strict=True):
        if draws:
            _draw(pipeline, step, each + 1)
    pipeline.height, pipeline.width = size

    def move(codes: Codes, draws: Iterator[torch.Tensor]) -> Codes:
        tops, lefts = [next(draws).numpy() if each else 0 for each in drawing]
        windows: Codes = np.lib.stride_tricks.sliding_window_view(codes, size, (2, 3))
        return windows[np.arange(len(codes)), :, tops, lefts]

    pipeline.moves.append(move)


# By the name of the class, in v1 and in v2.
_STEPS: dict[str, Callable[[Pipeline, Any], None]] = {
    **dict.fromkeys(("ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToPILImage", "Identity"), _each_value),
    **dict.fromkeys(("ToDtype", "ConvertImageDtype", "Normalize"), _each_value),
    "RandomHorizontalFlip": functools.partial(_flip, 3),
    "RandomVerticalFlip": functools.partial(_flip, 2),
    "Pad": _pad,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
}
