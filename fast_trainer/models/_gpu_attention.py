"""GAT's softmax over each destination's edges and itself, as GPU kernels."""

from typing import Any

import torch
from torch import Tensor

from fast_trainer.core._kernels import launch
from fast_trainer.models._gpu_aggregate import check_rows, needs_gradient
from fast_trainer.models._gpu_fields import block_edges, contiguous, edges_by_source
from fast_trainer.sampling._block import Block, sorted_by_source


def attention(scores: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """Returns the shares of the edges, [edges, heads], and of the destinations themselves, [destinations, heads].

    A row of `scores` holds a node's score for each head as a source, and then as a destination.
    """
    check_rows(scores, block)
    by_source = sorted_by_source(block) if needs_gradient(scores) else (None, None)
    return _attend(
        scores.float(), block.indptr, block.indices, *by_source, block.dst_degree.long(), block.src_id.long()
    )


def _new_shares(scores: Tensor, indptr: Tensor, indices: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    heads = scores.shape[1] // 2
    return scores.new_empty(indices.shape[0], heads), scores.new_empty(indptr.shape[0] - 1, heads)


@torch.library.custom_op("fast_trainer::gpu_attention", mutates_args=())
def _attend(
    scores: Tensor,
    indptr: Tensor,
    indices: Tensor,
    sources: Tensor | None,
    order: Tensor | None,
    degrees: Tensor,
    ids: Tensor,
) -> tuple[Tensor, Tensor]:
    """Only the gradient uses `sources` and `order`, the edges' sort by source."""
    shares, heads = _new_shares(scores, indptr, indices), scores.shape[1] // 2
    fields = block_edges(indptr, indices), scores.contiguous(), heads, contiguous(degrees, ids), shares
    launch("Attend", scores.device, heads * max(map(len, shares)), *fields)
    return shares


@torch.library.custom_op("fast_trainer::gpu_attention_gradient", mutates_args=())
def _gradient(
    of_edge_shares: Tensor,
    of_own_shares: Tensor,
    edge_shares: Tensor,
    own_shares: Tensor,
    scores: Tensor,
    indptr: Tensor,
    indices: Tensor,
    sources: Tensor,
    order: Tensor,
) -> Tensor:
    (num_dst, heads), device = own_shares.shape, scores.device
    outs = edge_shares.new_empty(edge_shares.shape), scores.new_empty(scores.shape)
    shares = contiguous(edge_shares, own_shares, of_edge_shares, of_own_shares)
    fields = block_edges(indptr, indices), scores.contiguous(), heads, shares, outs
    launch("AttentionGradientByDestination", device, num_dst * heads, *fields)
    index = edges_by_source(indptr, sources, order, len(scores))
    launch("AttentionGradientBySource", device, len(scores) * heads, index, num_dst, heads, outs)
    return outs[1]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])


def _backward(ctx: Any, of_edge_shares: Tensor, of_own_shares: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(of_edge_shares, of_own_shares, *ctx.saved_tensors), *[None] * 6


_attend.register_autograd(_backward, setup_context=_remember)
_attend.register_fake(_new_shares)
_gradient.register_fake(lambda of_edges, of_own, edges, own, scores, *_: scores.new_empty(scores.shape))
