import torch
from torch import Tensor, nn

from fast_trainer.models._layers import BatchNorm


class _Norm(BatchNorm):
    """Forgets its initial statistics at once: their variance of 1 would swamp a small one for long."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.num_batches_tracked is not None:
            self.momentum = max(0.1, 1 / (int(self.num_batches_tracked) + 1))
        return super().forward(input)


class _LazyNorm(nn.LazyBatchNorm1d):
    cls_to_become = _Norm


class SubgraphReadout(nn.Module):
    """Pools the members' rows and maps them to outputs, for a model of any output width."""

    def __init__(self, pooling: str, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.pooling = pooling
        # Sums over members differ little between subgraphs beside their size, until they are normalised.
        self.head = nn.Sequential(
            _LazyNorm(), nn.LazyLinear(hidden_channels), nn.ELU(), nn.Linear(hidden_channels, out_channels)
        )

    def pool(self, members: Tensor, seed_ptr: Tensor) -> Tensor:
        owners = torch.repeat_interleave(seed_ptr.diff(), output_size=len(members))
        pooled = members.new_zeros(len(seed_ptr) - 1, members.shape[1])
        reduction = "amax" if self.pooling == "max" else self.pooling
        return pooled.scatter_reduce(0, owners.unsqueeze(1).expand_as(members), members, reduction, include_self=False)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.head(pooled)
