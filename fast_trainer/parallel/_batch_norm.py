import math
from typing import Any

import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.parallel._census import take_census
from fast_trainer.parallel._grid import Grid
from fast_trainer.parallel._layer import SplitLayer, channel_holders, spread_over_channels
from fast_trainer.parallel._primitives import all_reduce, repartition
from fast_trainer.parallel._transfer import nothing, tied


class SplitBatchNorm(SplitLayer):
    """This batch norm works on a tensor split over a grid, with the statistics of the whole tensor."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(self, norm: Any, grid: Grid, output_grid: Grid) -> None:
        super().__init__(grid, output_grid)
        self._check_axes(max(2, len(grid.shape)), norm)
        self._channels, self._eps, self._momentum = norm.num_features, norm.eps, norm.momentum
        self._holders = channel_holders(output_grid, norm.num_features)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            self._keep(norm, name, self._holders)

    def forward(self, x: Tensor) -> Tensor:
        grid = self._output_grid
        if (census := take_census(x, self._grid, grid)) is None:
            return nothing(x, self.weight)
        shape, held = census.tiling()
        count, uses_batch = shape[0] * math.prod(shape[2:]), self.training or self.running_mean is None
        if shape[1] != self._channels or (uses_batch and count < 2):
            raise InputError(f"Batch norm needs {self._channels} channels with several values each, not shape {shape}.")
        if held != grid._tiles(shape):
            x = repartition(x, self._grid, grid)
        if grid.index is None:
            return tied(x, self.weight)
        axes, precise = [0, *range(2, x.ndim)], x.to(torch.promote_types(x.dtype, torch.float32))
        if uses_batch:
            mean = all_reduce(precise.sum(axes, keepdim=True), grid, axes) / count
            variance = all_reduce((precise - mean).square().sum(axes, keepdim=True), grid, axes) / count
            self._track(mean.flatten(), variance.flatten() * count / (count - 1))
        else:
            mean, variance = self._own(self.running_mean), self._own(self.running_var)
        out = (precise - mean) * (variance + self._eps).rsqrt()
        out = out if self.weight is None else out * self._own(self.weight)
        return (out if self.bias is None else out + self._own(self.bias)).to(x.dtype)

    def _own(self, values: Tensor | None) -> Tensor:
        own = spread_over_channels(values, self._output_grid, self._channels)
        assert own is not None
        return own.view(len(own), *[1] * (len(self._grid.shape) - 2))

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self._rank in self._holders and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            rate = 1 / int(self.num_batches_tracked) if self._momentum is None else self._momentum
            for running, now in ((self.running_mean, mean), (self.running_var, variance)):
                assert running is not None
                running.lerp_(now.to(running.dtype), rate)
