"""Reductions over a block's edges that never build a row for each edge."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_trainer.sampling._block import Block


def _reduce(x: Tensor, block: Block, mode: str, weights: Tensor | None = None) -> Tensor:
    return F.embedding_bag(
        block.indices, x, block.indptr, mode=mode, per_sample_weights=weights, include_last_offset=True
    )


def neighbour_mean(x: Tensor, block: Block) -> Tensor:
    return _reduce(x, block, "mean")


def drawn_sum(x: Tensor, block: Block, weights: Tensor | None = None) -> Tensor:
    return _reduce(x, block, "sum", weights)


def sampling_scale(block: Block, dtype: torch.dtype) -> Tensor:
    """For each destination, how many of its edges each drawn edge stands for."""
    return block.dst_degree.to(dtype) / block.indptr.diff().clamp(min=1)


def neighbour_sum(x: Tensor, block: Block, weights: Tensor | None = None) -> Tensor:
    """An unbiased estimate of the sum over all in-neighbours."""
    return drawn_sum(x, block, weights) * sampling_scale(block, x.dtype).unsqueeze(1)


def per_edge(of_destinations: Tensor, block: Block) -> Tensor:
    # Unlike indexing, index_select has a deterministic gradient on the CPU.
    return of_destinations.index_select(0, block._destinations)


def is_loop(block: Block) -> Tensor:
    """By node id, since a repeated seed has two positions."""
    return block.src_id[block.indices] == per_edge(block.src_id, block)
