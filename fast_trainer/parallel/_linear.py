import torch.nn.functional as F
from torch import Tensor, nn

from fast_trainer.core._errors import InputError
from fast_trainer.parallel._census import take_census
from fast_trainer.parallel._grid import Grid
from fast_trainer.parallel._layer import SplitLayer
from fast_trainer.parallel._transfer import move, nothing, route_between, tied


class SplitLinear(SplitLayer):
    """This linear layer has its weight split over a grid.

    The weight never moves. Each of its tiles receives the inputs that it reads, and the products are summed.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, grid: Grid, output_grid: Grid, weight_grid: Grid | None) -> None:
        super().__init__(grid, output_grid)
        self._check_axes(len(grid.shape), linear)
        self._weight_grid = weight_grid or output_grid._rearranged(output_grid.ranks, (len(output_grid.ranks), 1))
        self._tiles, self._sizes = self._weight_grid._tiles(linear.weight.shape), linear.weight.shape
        self._keep(linear, "weight", self._tiles)
        self._adders = self._weight_grid._first_along([1]).ranks
        self._keep(linear, "bias", {rank: self._tiles[rank] for rank in self._adders})

    def forward(self, x: Tensor) -> Tensor:
        if (census := take_census(x, self._grid, self._weight_grid, self._output_grid)) is None:
            return nothing(x, self.weight)
        (*batch, width), held = census.tiling()
        if width != self._sizes[1]:
            raise InputError(f"The tensor has {width} features, but the layer takes {self._sizes[1]}.")
        rows = tuple(map(range, batch))
        wanted = {rank: (*rows, inputs) for rank, (_, inputs) in self._tiles.items()}
        x = move(x, route_between(census, held, wanted, 0), census.requires_grad)
        if self._rank in self._tiles:
            x = F.linear(x, self.weight, self.bias if self._rank in self._adders else None)
        if (census := take_census(x, self._weight_grid, self._output_grid)) is None:
            return tied(x, self.weight)
        products = {rank: (*rows, outputs) for rank, (outputs, _) in self._tiles.items()}
        route = route_between(census, products, self._output_grid._tiles((*batch, self._sizes[0])), None)
        return move(x, route, census.requires_grad)
