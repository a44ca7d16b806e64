"""A graph layer's linear map on a GPU: one cuBLAS product, in which a column of ones carries the bias."""

from typing import Any

import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import launch
from fast_trainer.models._gpu_fields import padded, rows


def project(
    sums: Tensor, width: int, weight: Tensor, own_weight: Tensor | None, bias: Tensor | None, heads: int = 1
) -> Tensor:
    """Applies a layer's weights to the sums of rows of `width` columns, as `_gpu_aggregate` lays them out."""
    if width != weight.shape[1]:
        raise InputError(f"The layer takes {weight.shape[1]} columns, but x has {width}.")
    wanted = weight.shape[0]
    joined = _join(
        weight, own_weight, bias, padded(wanted) if heads == 1 else wanted, sums.shape[1] // heads, sums.dtype
    )
    if heads > 1:
        return _product_by_head(sums, joined.unflatten(0, (heads, -1)))
    out = sums @ joined.T
    return out if out.shape[1] == wanted else out[:, :wanted].contiguous()


@torch.library.custom_op("fast_trainer::gpu_join_weights", mutates_args=())
def _join(
    first: Tensor, second: Tensor | None, bias: Tensor | None, height: int, span: int, dtype: torch.dtype
) -> Tensor:
    out = first.new_empty(height, span, dtype=dtype)
    launch("JoinWeights", out.device, out.numel(), rows(first), rows(second), rows(bias), *first.shape, rows(out))
    return out


def _remember_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.dtype, ctx.has_second = inputs[0].shape, inputs[0].dtype, inputs[1] is not None


def _split(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (height, width), wanted = ctx.shape, ctx.needs_input_grad
    end = 2 * width if ctx.has_second else width
    parts = gradient[:height, :width], gradient[:height, width:end], gradient[:height, end]
    # Autograd would keep a slice of one row as it is, and the fused Adam of torch 2.4 refuses its strides.
    copies = (
        part.to(ctx.dtype, copy=True, memory_format=torch.contiguous_format) if is_wanted else None
        for part, is_wanted in zip(parts, wanted, strict=False)
    )
    return *copies, None, None, None


def _by_head(matrix: Tensor, heads: int) -> Tensor:
    return matrix.unflatten(1, (heads, -1)).transpose(0, 1)


def _new_product(x: Tensor, weights: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weights.shape[0] * weights.shape[1])


@torch.library.custom_op("fast_trainer::gpu_product_by_head", mutates_args=())
def _product_by_head(x: Tensor, weights: Tensor) -> Tensor:
    """Writes each head's product straight into its columns. The weights are [heads, outputs, inputs]."""
    out = _new_product(x, weights)
    torch.bmm(_by_head(x, len(weights)), weights.mT, out=_by_head(out, len(weights)))
    return out


def _remember_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weights), of_x, of_weights = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = _product_by_head(gradient, weights.mT)
    if ctx.needs_input_grad[1]:
        # These results are small and their sums long. Separate products let cuBLAS split each sum over the GPU.
        pairs = zip(gradient.chunk(weights.shape[0], 1), x.chunk(weights.shape[0], 1), strict=True)
        of_weights = torch.stack([of_head.T @ inputs for of_head, inputs in pairs])
    return of_x, of_weights


_join.register_autograd(_split, setup_context=_remember_shape)
_join.register_fake(lambda first, second, bias, height, span, dtype: first.new_empty(height, span, dtype=dtype))
_product_by_head.register_autograd(_product_gradients, setup_context=_remember_factors)
_product_by_head.register_fake(_new_product)
