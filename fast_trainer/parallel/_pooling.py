import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.parallel._census import take_census
from fast_trainer.parallel._grid import Box, Grid, shape_of
from fast_trainer.parallel._layer import SplitLayer
from fast_trainer.parallel._transfer import move, nothing, route_between, tied
from fast_trainer.parallel._window import inputs_of, output_shape, windows_of


class SplitPooling(SplitLayer):
    """This layer does max or average pooling of a split tensor. Each rank fetches the inputs that its tile reads."""

    def __init__(self, pool: Any, grid: Grid, output_grid: Grid, num_axes: int, is_max: bool) -> None:
        super().__init__(grid, output_grid)
        if getattr(pool, "return_indices", False):
            raise InputError("Split pooling cannot return indices.")
        self._check_axes(2 + num_axes, pool)
        self._pool, self._windows, self._is_max = pool, windows_of(pool, num_axes), is_max

    def forward(self, x: Tensor) -> Tensor:
        if (census := take_census(x, self._grid, self._output_grid)) is None:
            return nothing(x)
        shape, held = census.tiling()
        tiles = self._output_grid._tiles(output_shape(self._pool, shape))
        wanted = {rank: (*tile[:2], *inputs_of(self._windows, tile)) for rank, tile in tiles.items() if all(tile)}
        x = move(x, route_between(census, held, wanted, -math.inf if self._is_max else 0), census.requires_grad)
        if self._rank not in wanted:
            return tied(x.new_zeros(shape_of(tiles[self._rank])), x) if self._rank in tiles else x
        sizes, strides, dilations, _ = zip(*self._windows, strict=True)
        if self._is_max:
            return getattr(F, f"max_pool{len(sizes)}d")(x, sizes, strides, 0, dilations)
        means = getattr(F, f"avg_pool{len(sizes)}d")(x, sizes, strides)
        return means * (math.prod(sizes) / self._divisors(shape, tiles[self._rank])).to(means)

    def _divisors(self, shape: tuple[int, ...], tile: Box) -> Tensor:
        """Returns the divisor of each window's average, which can be smaller near the tensor's edges."""
        divisors = torch.ones((), dtype=torch.float64)
        if override := getattr(self._pool, "divisor_override", None):
            return divisors * override
        for window, length, outputs in zip(self._windows, shape[2:], tile[2:], strict=True):
            margin = window.padding * self._pool.count_include_pad
            starts = torch.arange(outputs.start, outputs.stop) * window.stride - window.padding
            divisors = divisors[..., None] * (
                (starts + window.size).clamp(max=length + margin) - starts.clamp(min=-margin)
            )
        return divisors
