from collections.abc import Mapping

from torch import Tensor, nn

from fast_trainer.core._errors import InputError
from fast_trainer.parallel._census import take_census
from fast_trainer.parallel._grid import Box, Grid, slices_of
from fast_trainer.parallel._transfer import NOTHING, move, route_between


class SplitLayer(nn.Module):
    """This is the base class of layers that are split over a grid.

    Each element of a parameter lives on one rank, so any optimizer works without further communication.
    """

    def __init__(self, grid: Grid, output_grid: Grid) -> None:
        super().__init__()
        self._grid, self._output_grid, self._rank = grid, output_grid, grid._job.rank
        self._layouts: dict[str, tuple[tuple[int, ...], Mapping[int, Box]]] = {}

    def _keep(self, module: nn.Module, name: str, holders: Mapping[int, Box]) -> None:
        """Registers this rank's part of a parameter or buffer of `module`, with rank 0's values.

        The boxes in `holders` may leave out a tensor's last axes, which are then held whole.
        """
        given = getattr(module, name)
        if given is None:
            setattr(self, name, None)
            return
        values = self._grid._job.lead(lambda: given.detach().cpu())
        boxes = {rank: (*box, *map(range, values.shape[len(box) :]))[: values.ndim] for rank, box in holders.items()}
        own = values[slices_of(boxes[self._rank])] if self._rank in boxes else values.new_zeros(NOTHING)
        own, self._layouts[name] = own.to(given.device, copy=True).contiguous(), (tuple(values.shape), boxes)
        if isinstance(given, nn.Parameter):
            self.register_parameter(name, nn.Parameter(own, given.requires_grad))
        else:
            self.register_buffer(name, own)

    def _check_axes(self, count: int, module: nn.Module) -> None:
        for grid in (self._grid, self._output_grid):
            if len(grid.shape) != count:
                raise InputError(f"{type(module).__name__} needs grids of {count} axes, batch first, not {grid}.")


def layouts_of(layer: SplitLayer) -> Mapping[str, tuple[tuple[int, ...], Mapping[int, Box]]]:
    """Returns, for each parameter and buffer, its whole shape and the box that each rank holds."""
    return layer._layouts


def channel_holders(grid: Grid, channels: int) -> dict[int, Box]:
    """Returns the channels whose parameters each rank holds. Of the ranks that share channels, the first holds them."""
    book, firsts = grid._book(1, channels), grid._first_along([0, *range(2, len(grid.shape))]).ranks
    return {rank: (own,) for rank, own in zip(firsts, book.ranges, strict=True)}


def spread_over_channels(values: Tensor | None, grid: Grid, channels: int) -> Tensor | None:
    """Copies per-channel values from their `channel_holders` to every rank that has those channels."""
    holders = channel_holders(grid, channels)
    if values is None or (census := take_census(values, grid._rearranged(list(holders), [len(holders)]), grid)) is None:
        return values
    rest = tuple(map(range, census.shapes[grid.ranks[0]][1:]))
    boxes = [(*box, *rest) for box in holders.values()]
    wanted = {rank: boxes[index[1]] for rank, index in grid._indices().items()}
    route = route_between(census, dict(zip(holders, boxes, strict=True)), wanted, 0)
    return move(values, route, census.requires_grad)
