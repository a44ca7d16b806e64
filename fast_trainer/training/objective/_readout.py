"""From the model's rows for the seeds to a row of outputs for each example."""

import torch
from torch import Tensor, nn

from fast_trainer.core._batch import Batch
from fast_trainer.models._layers import BatchNorm


class Readout(nn.Module):
    """Pools the seeds' rows by example, and maps the result to outputs. For nodes, both do nothing."""

    passes_outputs = True
    """Whether the model's rows are the outputs. If not, the model gives hidden values of any width."""

    def __init__(self, pooling: str = "sum", hidden_channels: int = 0, out_channels: int = 0) -> None:
        super().__init__()

    def pool(self, rows: Tensor, batch: Batch) -> Tensor:
        return rows

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled


class _Norm(BatchNorm):
    """A batch norm that forgets its initial statistics at once, since their variance of 1 would swamp a small one."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.num_batches_tracked is not None:
            self.momentum = max(0.1, 1 / (int(self.num_batches_tracked) + 1))
        return super().forward(input)


class _LazyNorm(nn.LazyBatchNorm1d):
    """Becomes a `_Norm` once it has seen the width of its input."""

    cls_to_become = _Norm


class SubgraphReadout(Readout):
    """Pools the members' rows and maps them to outputs, for a model of any output width."""

    passes_outputs = False

    def __init__(self, pooling: str, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.pooling = pooling
        # Sums over members differ little between subgraphs beside their size, until they are normalised.
        self.head = nn.Sequential(
            _LazyNorm(), nn.LazyLinear(hidden_channels), nn.ELU(), nn.Linear(hidden_channels, out_channels)
        )

    def pool(self, rows: Tensor, batch: Batch) -> Tensor:
        members, seed_ptr = rows, batch.seed_ptr
        owners = torch.repeat_interleave(seed_ptr.diff(), output_size=len(members))
        pooled = members.new_zeros(len(seed_ptr) - 1, members.shape[1])
        reduction = "amax" if self.pooling == "max" else self.pooling
        return pooled.scatter_reduce(0, owners.unsqueeze(1).expand_as(members), members, reduction, include_self=False)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.head(pooled)


READOUTS: dict[str, type[Readout]] = {"nodes": Readout, "subgraphs": SubgraphReadout}
"""By the kind of example."""
