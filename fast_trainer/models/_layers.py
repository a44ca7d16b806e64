"""Layers over blocks. Each has the parameter names of the PyG layer that it equals."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fast_trainer.distributed._batch_norm import Synchronisable
from fast_trainer.models._aggregate import (
    drawn_sum,
    is_loop,
    neighbour_mean,
    neighbour_sum,
    per_edge,
    sampling_scale,
)
from fast_trainer.sampling._block import Block


class BatchNorm(Synchronisable, nn.BatchNorm1d):
    """Uses its running statistics for a batch of one row, where torch's would raise."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1 or self._is_shared:
            return super().forward(input)
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class _GlorotLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)


class SageLayer(nn.Module):
    """PyG's SAGEConv."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.lin_l = nn.Linear(in_channels, out_channels, bias=bias)
        self.lin_r = nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        return self.lin_l(neighbour_mean(x, block)) + self.lin_r(x[: block.num_dst])


class GcnLayer(nn.Module):
    """PyG's GCNConv, with the whole graph's degrees and its edge weights, if any."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lin = _GlorotLinear(in_channels, out_channels, bias=False)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        degrees, loop_weights = (block._of_sources(terms).to(x.dtype) for terms in block._origin.graph.gcn_terms)
        norm = torch.where(degrees > 0, degrees.rsqrt(), 0)
        # A node's own term is added exactly, so a drawn loop must not count again.
        weights = norm[block.indices].masked_fill(is_loop(block), 0)
        if block.edge_weight is not None:
            weights = weights * block.edge_weight
        own = slice(block.num_dst)
        total = neighbour_sum(x, block, weights) + (loop_weights * norm)[own, None] * x[own]
        return self.lin(total * norm[own, None]) + self.bias


class GinLayer(nn.Module):
    """PyG's GINConv with eps = 0."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.nn = mlp

    def forward(self, x: Tensor, block: Block) -> Tensor:
        return self.nn(neighbour_sum(x, block) + x[: block.num_dst])


class SumLayer(nn.Module):
    """PyG's GraphConv with batch norm on its inputs, so that a rare count weighs as much as a large one."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm = BatchNorm(2 * in_channels)
        self.lin = nn.Linear(2 * in_channels, out_channels)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        return self.lin(self.norm(torch.cat([x[: block.num_dst], neighbour_sum(x, block)], dim=1)))


class GatLayer(nn.Module):
    """PyG's GATConv. Both sums of the softmax are scaled up to the whole neighbourhood."""

    def __init__(self, in_channels: int, out_channels: int, heads: int) -> None:
        """`out_channels` is the width of all heads together."""
        super().__init__()
        self.lin = _GlorotLinear(in_channels, out_channels, bias=False)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels // heads))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels // heads))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(6 / sum(self.att_src.shape[1:]))
        nn.init.uniform_(self.att_src, -bound, bound)
        nn.init.uniform_(self.att_dst, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        values = self.lin(x).unflatten(1, self.att_src.shape[1:])
        own_values = values[: block.num_dst]
        edge_shares, own_shares = self._attention(
            (values * self.att_src).sum(2), (own_values * self.att_dst).sum(2), block
        )
        heads = [
            drawn_sum(head.contiguous(), block, shares.contiguous())
            for head, shares in zip(values.unbind(1), edge_shares.unbind(1), strict=True)
        ]
        return (torch.stack(heads, 1) + own_shares.unsqueeze(2) * own_values).flatten(1) + self.bias

    @staticmethod
    def _attention(as_source: Tensor, as_destination: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        """A softmax over each destination's edges and itself: [edges, heads] and [destinations, heads]."""
        destinations = block._destinations
        own = F.leaky_relu(as_source[: block.num_dst] + as_destination, 0.2)
        edges = F.leaky_relu(as_source.index_select(0, block.indices) + per_edge(as_destination, block), 0.2)
        edges = edges.masked_fill(is_loop(block).unsqueeze(1), -math.inf)
        largest = own.detach().scatter_reduce(0, destinations.unsqueeze(1).expand_as(edges), edges.detach(), "amax")
        scale = per_edge(sampling_scale(block, own.dtype), block).unsqueeze(1)
        own, edges = (own - largest).exp(), (edges - per_edge(largest, block)).exp() * scale
        total = own.index_add(0, destinations, edges)
        return edges / per_edge(total, block), own / total
