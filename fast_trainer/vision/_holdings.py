"""Every rank has a whole model, but keeps up to date only what its layers use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fast_trainer.core._batch import map_tensors
from fast_trainer.distributed._job import Job
from fast_trainer.parallel._grid import slices_of
from fast_trainer.parallel._layer import SplitLayer, layouts_of
from fast_trainer.training.loop._reducers import OptimizerState
from fast_trainer.vision._layers import Layer
from fast_trainer.vision._placement import Placement


@dataclass
class _Holding:
    """A holding says which ranks keep which parts of one parameter or buffer up to date."""

    tensor: Tensor
    parts: dict[int, tuple[slice, ...]]
    """This maps each rank to the slices that it keeps. The empty tuple means the whole tensor."""
    own: Tensor
    """What this rank's layer computes with: the tensor, or a view of its part."""

    @property
    def sources(self) -> dict[int, tuple[slice, ...]]:
        """Just enough ranks, with their parts, to make up the whole tensor."""
        return {min(self.parts): ()} if () in self.parts.values() else self.parts


class Holdings:
    """This tracks which ranks hold each tensor of the model, and assembles whole weights and optimizer state."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], placements: Sequence[Placement], job: Job) -> None:
        self._job = job
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._of: dict[Tensor, _Holding] = {t: _Holding(t, {}, t) for t in [*self._trained, *model.buffers()]}
        for layer, placement in zip(layers, placements, strict=True):
            for tensor in filter(self._of.__contains__, layer.state):
                self._of[tensor].parts.update(dict.fromkeys(placement.ranks, ()))

    def lend(self, module: nn.Module, split: SplitLayer) -> None:
        """Makes the split layer's tensors views of the module's."""
        for name, (_, boxes) in layouts_of(split).items():
            if (holding := self._of.get(getattr(module, name))) is not None:
                holding.parts = {rank: slices_of(box) for rank, box in boxes.items()}
                if self._job.rank in boxes:
                    holding.own = getattr(split, name)
                    holding.own.data = holding.tensor.data[holding.parts[self._job.rank]]

    def copies_of(self, parameter: Tensor) -> tuple[int, ...]:
        """Returns the ranks that each hold the whole parameter."""
        return tuple(sorted(rank for rank, part in self._of[parameter].parts.items() if part == ()))

    def own_parameters(self) -> list[Tensor]:
        """Returns this rank's trained tensors, in the model's order.

        Those that it does not hold never get a gradient.
        """
        return [self._of[parameter].own for parameter in self._trained]

    @torch.no_grad()
    def align(self) -> None:
        """Brings every rank's whole model up to date, by broadcasting each part from a rank that holds it."""
        self._job.note_collective()
        for holding in self._of.values():
            is_everywhere = list(holding.parts.values()) == [()] * self._job.size
            for rank, part in () if is_everywhere else holding.sources.items():
                if (piece := holding.tensor[part]).numel():
                    dist.broadcast(packed := piece.contiguous(), rank)
                    piece.copy_(packed)

    @torch.no_grad()
    def collected(self, state: OptimizerState) -> OptimizerState:
        """Gathers the whole model's weights and optimizer state on rank 0, and returns that state there."""
        holdings, rank = list(self._of.values()), self._job.rank
        own = {
            index: (holding.tensor[holding.sources[rank]], state.get(index, {}))
            for index, holding in enumerate(holdings)
            if rank in holding.sources
        }
        by_rank: list[Any] = self._job.collect(_host_copy(own) if rank else None)
        whole: OptimizerState = {}
        for sender, pieces in enumerate([own, *by_rank[1:]] if rank == 0 else []):
            for index, (values, moments) in pieces.items():
                tensor, part = holdings[index].tensor, holdings[index].sources[sender]
                if sender:
                    tensor[part].copy_(values)
                for name, moment in moments.items():
                    if part == () or not moment.ndim:
                        whole.setdefault(index, {})[name] = moment
                    else:
                        whole.setdefault(index, {}).setdefault(name, torch.zeros_like(tensor))[part].copy_(moment)
        return whole

    def own_share(self, state: OptimizerState) -> OptimizerState:
        """Cuts the whole optimizer state down to the parts that this rank holds."""
        parts = {index: self._of[self._trained[index]].parts.get(self._job.rank) for index in state}
        return {
            index: {name: moment[part if moment.ndim else ()].clone() for name, moment in state[index].items()}
            for index, part in parts.items()
            if part is not None
        }


def _host_copy(pieces: dict[int, tuple[Tensor, dict[str, Tensor]]]) -> Any:
    """Copies the tensors to the host, since pickling a view would send all of its base tensor."""
    return map_tensors(pieces, lambda tensor: tensor.detach().to("cpu", copy=True))
