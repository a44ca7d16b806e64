"""Lets any model's batch norm train on a batch of one example, where torch's would raise."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fast_trainer.core._batch import Batch, count_examples


def norms_for(model: nn.Module, batch: Batch) -> contextlib.AbstractContextManager[Any]:
    """Returns the context for a training step's forward pass. It costs a larger batch nothing."""
    return _RunningStatistics(model) if count_examples(batch) == 1 else contextlib.nullcontext()


class _RunningStatistics(TorchFunctionMode):
    """This mode normalises a single row by the running statistics and leaves them alone, as several ranks do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs.get("training") and args[0].numel() == args[0].shape[1]:
            args, kwargs = (args[0], *self._statistics(*args)), kwargs | {"training": False}
        return func(*args, **kwargs)

    def _statistics(self, x: Tensor, mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor]:
        if mean is None or variance is None:
            row = x.detach().flatten().float()
            return row, row.new_zeros(len(row))
        for norm in self._norms:
            # The module has already counted this batch.
            if norm.running_mean is mean and norm.num_batches_tracked is not None:
                norm.num_batches_tracked.sub_(1)
        return mean, variance
