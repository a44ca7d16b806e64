"""The weighted neighbour sum as GPU kernels. Its gradient goes over the edges sorted by source, without atomics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import launch
from fast_trainer.models._gpu_activation import OPEN, Gate
from fast_trainer.models._gpu_fields import (
    block_edges,
    contiguous,
    edges_by_source,
    launch_on_packs,
    pack_size,
    padded,
    result_type,
    rows,
)
from fast_trainer.sampling._block import Block, extra_of, sorted_by_source

Weights = tuple[Tensor | None, Tensor | None, Tensor | None]
"""These are the edge weights, scale and own weights of an `Aggregation`."""


class _Sum(NamedTuple):
    """This describes a sum to the operators below. The formula and the layout are in csrc/cuda/aggregate_kernels.h."""

    x: Tensor
    indptr: Tensor
    indices: Tensor | None
    edge_weights: Tensor | None
    scale: Tensor | None
    own_weights: Tensor | None
    key: Tensor | None
    relu: bool
    dropout: float
    is_mean: bool
    copies_own: bool
    span: int

    @property
    def heads(self) -> int:
        return next((weights.shape[1] for weights in (self.edge_weights, self.own_weights) if weights is not None), 1)

    def fields(self) -> tuple[object, ...]:
        weights = contiguous(self.edge_weights, self.scale, self.own_weights)
        layout = self.is_mean, self.copies_own, self.heads, self.x.shape[1], self.span
        gate = Gate(self.relu, self.dropout, self.key).fields(keys_by_head=True)
        return block_edges(self.indptr, self.indices), weights, layout, gate, rows(self.x)


_SUM = (
    "Tensor x, Tensor indptr, Tensor? indices, Tensor? edge_weights, Tensor? scale, Tensor? own_weights, Tensor? key, "
    "bool relu, float dropout, bool is_mean, bool copies_own, SymInt span"
)
_NUM_TENSORS = _SUM.count("Tensor")


def sum_edges(x: Tensor, indptr: Tensor, indices: Tensor, weights: Weights) -> Tensor:
    """Computes an `Aggregation` over edges that belong to no block."""
    edge_weights, scale, own_weights = (None if tensor is None else tensor.float() for tensor in weights)
    how = _Sum(x, indptr, indices, edge_weights, scale, own_weights, None, False, 0.0, False, False, x.shape[1])
    by_source = indices.int().sort(stable=True) if needs_gradient(x) else (None, None)
    return _sum(None, *by_source, result_type(x), *how)


def sum_block(x: Tensor, block: Block, weights: Weights, before: Gate = OPEN, for_product: bool = False) -> Tensor:
    """Returns the weighted sums of before(x). With `for_product`, they are laid out for `project`."""
    return _over_block(x, block, weights, before, False, padded(x.shape[1] + 1) if for_product else x.shape[1])


def mean_and_own(x: Tensor, block: Block, before: Gate = OPEN) -> Tensor:
    """Returns the neighbours' mean of before(x) beside each destination's own row, laid out for `project`."""
    return _over_block(x, block, (None, None, None), before, True, padded(2 * x.shape[1] + 1))


def degree_weights(block: Block, gcn: bool) -> Weights:
    """Returns the weights of GCN's sum, or of GIN's, from one launch."""
    indices = ids = norms = loop_weights = given = None
    if gcn:
        norms, loop_weights = extra_of(block, "gcn_norm").float(), extra_of(block, "gcn_loop_weight").float()
    if gcn and block.aggregate is None:
        indices, ids = block.indices, block.src_id.long()
        given = None if block.edge_weight is None else block.edge_weight.float()
    of_edges, scale, own = _weigh(block.indptr, indices, block.dst_degree.long(), ids, norms, loop_weights, given)
    return None if indices is None else of_edges, scale, own


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def check_rows(x: Tensor, block: Block) -> None:
    """Kernels do not check their indices, so too few rows must not reach them."""
    if x.shape[0] < block.num_src:
        raise InputError(f"The block has {block.num_src} sources, but x has {x.shape[0]} rows.")


def _over_block(x: Tensor, block: Block, weights: Weights, before: Gate, is_sage: bool, span: int) -> Tensor:
    check_rows(x, block)
    reduced = block.aggregate
    if reduced is not None and reduced.shape != (block.num_dst, x.shape[1]):
        raise InputError(f"The block's aggregate has {reduced.shape[1]} columns, but x has {x.shape[1]}.")
    indices, is_mean = (block.indices, is_sage) if reduced is None else (None, False)
    by_source = sorted_by_source(block) if reduced is None and needs_gradient(x) else (None, None)
    how = _Sum(x, block.indptr, indices, *weights, before.key, before.relu, before.dropout, is_mean, is_sage, span)
    return _sum(reduced, *by_source, result_type(x), *how)


def _new_sums(reduced: Tensor | None, sources: Tensor | None, order: Tensor | None, dtype: Any, *fields: Any) -> Tensor:
    how = _Sum(*fields)
    return how.x.new_empty(how.indptr.shape[0] - 1, how.heads * how.span, dtype=dtype)


@torch.library.custom_op(
    "fast_trainer::gpu_aggregate",
    mutates_args=(),
    schema=f"(Tensor? reduced, Tensor? sources, Tensor? order, ScalarType dtype, {_SUM}) -> Tensor",
)
def _sum(reduced: Tensor | None, sources: Tensor | None, order: Tensor | None, dtype: Any, *fields: Any) -> Tensor:
    """Only the gradient uses `sources` and `order`, the edges' sort by source."""
    how, out = _Sum(*fields), _new_sums(reduced, sources, order, dtype, *fields)
    launch_on_packs(
        "SumNeighbours", how.x, len(out) * how.heads, how.x.shape[1], how.fields(), rows(reduced), rows(out)
    )
    return out


@torch.library.custom_op(
    "fast_trainer::gpu_aggregate_input_gradient",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor? sources, Tensor? order, {_SUM}) -> Tensor",
)
def _input_gradient(gradient: Tensor, sources: Tensor | None, order: Tensor | None, *fields: Any) -> Tensor:
    how = _Sum(*fields)
    out, (num_src, width) = how.x.new_empty(how.x.shape), how.x.shape
    index = (None,) * 3 if sources is None or order is None else edges_by_source(how.indptr, sources, order, num_src)
    launch_on_packs("SpreadGradient", gradient, num_src, width, how.fields(), index, rows(gradient), rows(out))
    return out


def _new_weight_gradients(gradient: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    how = _Sum(*fields)
    counts = 0 if how.indices is None else how.indices.shape[0], gradient.shape[0]
    of_edges, of_own = (gradient.new_empty(count, how.heads, dtype=torch.float32) for count in counts)
    return of_edges, of_own


@torch.library.custom_op(
    "fast_trainer::gpu_aggregate_weight_gradients",
    mutates_args=(),
    schema=f"(Tensor gradient, {_SUM}) -> (Tensor, Tensor)",
)
def _weight_gradients(gradient: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    how, (of_edges, of_own) = _Sum(*fields), _new_weight_gradients(gradient, *fields)
    name, count = f"WeightGradients{pack_size(how.x, how.x.shape[1])}", of_edges.numel() + of_own.numel()
    launch(name, gradient.device, count, how.fields(), rows(gradient), of_edges, of_own)
    return of_edges, of_own


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, sources, order, _, *how = inputs
    ctx.settings = how[_NUM_TENSORS:]
    ctx.save_for_backward(sources, order, *how[:_NUM_TENSORS])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    sources, order, *tensors = ctx.saved_tensors
    how = _Sum(*tensors, *ctx.settings)
    wanted = dict(zip(_Sum._fields, ctx.needs_input_grad[4:], strict=True))
    found, of_reduced = {}, None
    if ctx.needs_input_grad[0]:
        of_reduced = gradient[:, : how.x.shape[1]] * (1 if how.scale is None else how.scale)
    if wanted["x"]:
        found["x"] = _input_gradient(gradient, sources, order, *how)
    if wanted["edge_weights"] or wanted["own_weights"]:
        found["edge_weights"], found["own_weights"] = _weight_gradients(gradient, *how)
    return of_reduced, None, None, None, *(found.get(name) if wanted[name] else None for name in _Sum._fields)


def _new_weights(indptr: Tensor, indices: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    counts = 0 if indices is None else indices.shape[0], indptr.shape[0] - 1, indptr.shape[0] - 1
    of_edges, scale, own = (indptr.new_empty(count, 1, dtype=torch.float32) for count in counts)
    return of_edges, scale, own


@torch.library.custom_op("fast_trainer::gpu_degree_weights", mutates_args=())
def _weigh(
    indptr: Tensor,
    indices: Tensor | None,
    degrees: Tensor,
    ids: Tensor | None,
    norms: Tensor | None,
    loop_weights: Tensor | None,
    given: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    out, inputs = _new_weights(indptr, indices), contiguous(degrees, ids, norms, loop_weights, given)
    launch("WeighByDegree", indptr.device, max(map(len, out)), block_edges(indptr, indices), inputs, out)
    return out


_sum.register_autograd(_backward, setup_context=_remember)
_sum.register_fake(_new_sums)
_input_gradient.register_fake(lambda gradient, sources, order, x, *_: x.new_empty(x.shape))
_weight_gradients.register_fake(_new_weight_gradients)
_weigh.register_fake(_new_weights)
