"""Which inputs a sliding window reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.parallel._grid import Box


class Window(NamedTuple):
    """A window describes how a convolution or pooling slides along one axis."""

    size: int
    stride: int
    dilation: int
    padding: int
    """This is the padding before the first input."""

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def inputs(self, outputs: range) -> range:
        """Returns the inputs that these outputs read, some of which may lie in the padding."""
        start = outputs.start * self.stride - self.padding
        return range(start, start + (len(outputs) - 1) * self.stride + self.span if outputs else start)

    def outputs_that_read(self, inputs: range, among: range) -> range:
        first = -((self.span - 1 - inputs.start - self.padding) // self.stride)
        return range(max(first, among.start), min((inputs.stop - 1 + self.padding) // self.stride + 1, among.stop))


def windows_of(module: Any, num_axes: int) -> list[Window]:
    def each(value: Any) -> Sequence[int]:
        values = tuple(value) if isinstance(value, Sequence) else (value,)
        return values * num_axes if len(values) == 1 else values

    sizes, dilations = each(module.kernel_size), each(getattr(module, "dilation", 1))
    if isinstance(module.padding, str):
        paddings: Sequence[int] = [
            d * (k - 1) // 2 * (module.padding == "same") for k, d in zip(sizes, dilations, strict=True)
        ]
    else:
        paddings = each(module.padding)
    return list(map(Window, sizes, each(module.stride), dilations, paddings))


def inputs_of(windows: Sequence[Window], outputs: Box) -> Box:
    return tuple(window.inputs(axis) for window, axis in zip(windows, outputs[2:], strict=True))


def output_shape(apply: Callable[[torch.Tensor], torch.Tensor], shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(apply(torch.empty(tuple(shape), device="meta")).shape)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"A tensor of shape {tuple(shape)} does not fit this layer: {first_line(error)}.") from error
