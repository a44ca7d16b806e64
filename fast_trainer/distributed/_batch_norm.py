"""Batch norm over the rows of all ranks. Unlike torch's, it runs on CPUs, and a rank may have no rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fast_trainer.distributed._job import current_job

Module = TypeVar("Module", bound=nn.Module)
AddUp = Callable[[Tensor], Any]
"""This kind of function sums a tensor over the ranks, in place."""


def _over_all_ranks(values: Tensor) -> None:
    current_job().note_collective()
    dist.all_reduce(values)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _moments(x: Tensor, add_up: AddUp) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the number of values in a channel, and each channel's mean and variance, over all ranks."""
    channels, count = x.shape[1], x.numel() // x.shape[1]
    sums = x.new_zeros(2 * channels + 1, dtype=torch.float64)
    if count:
        precise = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = (moment.double() for moment in torch.var_mean(precise, _other_axes(x), correction=0))
        sums = torch.cat([mean, variance + mean.square(), mean.new_ones(1)]) * count
    add_up(sums)
    total = sums[-1]
    mean, mean_square = (sums[:-1] / total.clamp(min=1)).view(2, channels)
    return total, mean, (mean_square - mean.square()).clamp(min=0)


class _Normalise(torch.autograd.Function):
    """This function normalises with the given mean and variance, and sums its backward statistics over the ranks.

    `share` is one over the number of values behind those moments, or 0 if they do not depend on x.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, share: Tensor, eps: float, add_up: AddUp
    ) -> Tensor:
        ctx.save_for_backward(x, weight, moments, share)
        ctx.eps, ctx.add_up = eps, add_up
        return F.batch_norm(x, moments[0], moments[1], weight, bias, eps=eps) if x.numel() else x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, (mean, variance), share = ctx.saved_tensors
        shape, axes = (-1, *[1] * (x.ndim - 2)), _other_axes(x)
        scale = (variance + ctx.eps).rsqrt().view(shape)
        normalised = (x - mean.view(shape)) * scale
        own = torch.stack([(gradient * normalised).sum(axes), gradient.sum(axes, dtype=normalised.dtype)])
        of_x = None
        if ctx.needs_input_grad[0]:
            ctx.add_up(sums := own.clone())
            slope, offset = sums * share
            of_x = normalised.mul_(-slope.view(shape)).add_(gradient).sub_(offset.view(shape))
            of_x.mul_(scale * weight.view(shape))
        return of_x, own[0], own[1], None, None, None, None


def normalise_across_ranks(norm: _BatchNorm, x: Tensor, add_up: AddUp = _over_all_ranks) -> Tensor:
    """Applies `norm` in training mode, with statistics over all ranks.

    If all ranks together have only one row, it uses the running statistics instead.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    count, mean, variance = (value.to(dtype) for value in _moments(x, add_up))
    is_batch = count > 1
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        norm.num_batches_tracked += is_batch
        rate = is_batch.to(dtype) * (
            1 / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else norm.momentum
        )
        norm.running_mean += rate * (mean - norm.running_mean)
        norm.running_var += rate * (variance * count / (count - 1).clamp(min=1) - norm.running_var)
        mean, variance = mean.where(is_batch, norm.running_mean), variance.where(is_batch, norm.running_var)
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight
    bias = torch.zeros_like(mean) if norm.bias is None else norm.bias
    share = is_batch / count.clamp(min=1)
    return _Normalise.apply(x, weight, bias, torch.stack([mean, variance]), share, norm.eps, add_up)


class Synchronisable(_BatchNorm):
    """This batch norm trains on the rows of all ranks, once `sync_batch_norm` has switched that on."""

    _across_ranks = False

    @property
    def _is_shared(self) -> bool:
        return self._across_ranks and self.training and current_job().size > 1

    def forward(self, input: Tensor) -> Tensor:
        return normalise_across_ranks(self, input) if self._is_shared else super().forward(input)


class _SyncBatchNorm1d(Synchronisable, nn.BatchNorm1d):
    """`sync_batch_norm` gives this class to every BatchNorm1d."""


class _SyncBatchNorm2d(Synchronisable, nn.BatchNorm2d):
    """`sync_batch_norm` gives this class to every BatchNorm2d."""


class _SyncBatchNorm3d(Synchronisable, nn.BatchNorm3d):
    """`sync_batch_norm` gives this class to every BatchNorm3d."""


_SYNCHRONISABLE = {nn.BatchNorm1d: _SyncBatchNorm1d, nn.BatchNorm2d: _SyncBatchNorm2d, nn.BatchNorm3d: _SyncBatchNorm3d}


def sync_batch_norm(model: Module) -> Module:
    """Makes the model's batch norms use the rows of all ranks in training. Changes it in place and returns it."""
    for module in model.modules():
        module.__class__ = _SYNCHRONISABLE.get(type(module), type(module))  # type: ignore[arg-type]
        if isinstance(module, Synchronisable):
            module._across_ranks = True
    return model
