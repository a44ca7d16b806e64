"""Weighted sums over a block's edges that never build a row for each edge."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.models._gpu_aggregate import sum_edges
from fast_trainer.models._gpu_fields import runs_kernels
from fast_trainer.models._workspace import matrix, new_matrix, runs_natively

# Older releases of torch fail in `embedding_bag` if only the weights need a gradient.
_BAGS_NEED_LEARNED_ROWS = torch.__version__ < "2.7"


class Aggregation(NamedTuple):
    """An aggregation is a weighted sum of source rows for each destination d and head h.

    out[d, h] = scale[d] * (sum of edge_weights[e, h] * x[indices[e]] over d's edges) + own_weights[d, h] * x[d]

    A row of the output holds its heads side by side. Without own weights, the destinations need not be rows of x.
    """

    indptr: Tensor
    indices: Tensor
    edge_weights: Tensor | None = None
    scale: Tensor | None = None
    """The scale has shape [destinations, 1], and gets no gradient."""
    own_weights: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(x, False)[0]

    def with_destinations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sums and the destinations' rows of x.

        Slicing x instead would cost a second gradient of all of x.
        """
        if x.shape[0] < self.indptr.shape[0] - 1:
            raise InputError(f"x has {x.shape[0]} rows, but the block has more sources.")
        return self._apply(x, True)

    def plain(self, x: Tensor) -> Tensor:
        """Computes the same in plain torch, for any device and type."""
        if _BAGS_NEED_LEARNED_ROWS and self.edge_weights is not None and self.edge_weights.requires_grad:
            x = x if x.requires_grad else x.detach().requires_grad_()
        columns = [None] if self.edge_weights is None else self.edge_weights.to(x.dtype).T.contiguous()
        sums = [
            F.embedding_bag(self.indices, x, self.indptr, mode="sum", per_sample_weights=w, include_last_offset=True)
            for w in columns
        ]
        out = sums[0].unsqueeze(1) if len(sums) == 1 else torch.stack(sums, 1)
        if self.scale is not None:
            out = out * self.scale.unsqueeze(2)
        if self.own_weights is not None:
            out = out + self.own_weights.unsqueeze(2) * x[: len(out)].unsqueeze(1)
        return out.flatten(1)

    @property
    def heads(self) -> int:
        return next((weights.shape[1] for weights in (self.edge_weights, self.own_weights) if weights is not None), 1)

    def native(self) -> _native.Aggregation:
        edge_weights, scale, own_weights = (matrix(tensor) for tensor in self[2:])
        indptr, indices = self.indptr.contiguous().numpy(), self.indices.contiguous().numpy()
        return _native.Aggregation(indptr, indices, edge_weights, scale, own_weights, self.heads)

    def _apply(self, x: Tensor, with_destinations: bool) -> tuple[Tensor, Tensor]:
        weights: Any = self[2:]
        if runs_kernels(x, *weights):
            return sum_edges(x, self.indptr, self.indices, weights), x[: len(self.indptr) - 1]
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            x, *weights = (None if tensor is None else tensor.float() for tensor in (x, *weights))  # type: ignore[assignment]
        num_dst, copies = len(self.indptr) - 1, with_destinations and x.requires_grad
        if not runs_natively(x, *weights):
            return self.plain(x), x[:num_dst]
        out, own = _aggregate(x, self.indptr, self.indices, *weights, copies)
        return out, own if copies else x[:num_dst]


@torch.library.custom_op("fast_trainer::aggregate", mutates_args=(), device_types="cpu")
def _aggregate(
    x: Tensor,
    indptr: Tensor,
    indices: Tensor,
    edge_weights: Tensor | None,
    scale: Tensor | None,
    own_weights: Tensor | None,
    copy_destinations: bool,
) -> tuple[Tensor, Tensor]:
    how = Aggregation(indptr, indices, edge_weights, scale, own_weights)
    out = new_matrix(len(indptr) - 1, how.heads * x.shape[1])
    how.native().forward(matrix(x), out.numpy(), torch.get_num_threads())
    num_copied = len(out) * copy_destinations
    return out, new_matrix(num_copied, x.shape[1]).copy_(x[:num_copied])


@torch.library.custom_op("fast_trainer::aggregate_input_gradient", mutates_args=(), device_types="cpu")
def _input_gradient(
    gradient: Tensor,
    of_destinations: Tensor | None,
    num_src: int,
    indptr: Tensor,
    indices: Tensor,
    edge_weights: Tensor | None,
    scale: Tensor | None,
    own_weights: Tensor | None,
) -> Tensor:
    how = Aggregation(indptr, indices, edge_weights, scale, own_weights)
    out = new_matrix(num_src, gradient.shape[1] // how.heads)
    how.native().backward(matrix(gradient), matrix(of_destinations), out.numpy(), torch.get_num_threads())
    return out


@torch.library.custom_op("fast_trainer::aggregate_weight_gradients", mutates_args=(), device_types="cpu")
def _weight_gradients(
    gradient: Tensor, x: Tensor, indptr: Tensor, indices: Tensor, scale: Tensor | None, heads: int
) -> tuple[Tensor, Tensor]:
    of_edges, of_own = new_matrix(len(indices), heads), new_matrix(len(gradient), heads)
    how = Aggregation(indptr, indices, of_edges, scale).native()
    how.weight_gradients(matrix(x), matrix(gradient), of_edges.numpy(), of_own.numpy(), torch.get_num_threads())
    return of_edges, of_own


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, *fields, ctx.copies = inputs
    how, ctx.num_src = Aggregation(*fields), x.shape[0]
    learns_weights = any(tensor is not None and tensor.requires_grad for tensor in (how.edge_weights, how.own_weights))
    ctx.save_for_backward(x if learns_weights else None, *how)


def _backward(ctx: Any, gradient: Tensor, of_destinations: Tensor) -> tuple[Tensor | None, ...]:
    x, *fields = ctx.saved_tensors
    how, wanted = Aggregation(*fields), ctx.needs_input_grad
    of_x = of_edges = of_own = None
    if wanted[0]:
        of_x = _input_gradient(gradient, of_destinations if ctx.copies else None, ctx.num_src, *how)
    if x is not None:
        of_edges, of_own = _weight_gradients(gradient, x, how.indptr, how.indices, how.scale, how.heads)
    return of_x, None, None, of_edges if wanted[3] else None, None, of_own if wanted[5] else None, None


@_aggregate.register_fake
def _aggregate_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    how = Aggregation(*arguments[:-1])
    num_dst = how.indptr.shape[0] - 1
    return x.new_empty(num_dst, how.heads * x.shape[1]), x.new_empty(num_dst if arguments[-1] else 0, x.shape[1])


_aggregate.register_autograd(_backward, setup_context=_remember)
_input_gradient.register_fake(
    lambda gradient, _, num_src, *how: gradient.new_empty(num_src, gradient.shape[1] // Aggregation(*how).heads)
)
_weight_gradients.register_fake(
    lambda gradient, x, indptr, indices, scale, heads: (
        x.new_empty(indices.shape[0], heads),
        x.new_empty(gradient.shape[0], heads),
    )
)
