import copy
from typing import Any

import torch
from torch import Tensor, nn

from fast_trainer.core._errors import InputError
from fast_trainer.parallel._grid import Grid
from fast_trainer.parallel._layer import SplitLayer
from fast_trainer.parallel._primitives import all_reduce
from fast_trainer.parallel._transfer import tied

OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
ELEMENTWISE = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.PoissonNLLLoss,
)


class SplitLoss(SplitLayer):
    """This loss takes split inputs. Every rank gets the whole loss, but the gradient of only its own tile."""

    def __init__(self, loss: Any, grid: Grid) -> None:
        super().__init__(grid, grid)
        name = type(loss).__name__
        if loss.reduction not in ("mean", "sum"):
            raise InputError(f"A split {name} needs the reduction mean or sum; without one, call it on the tiles.")
        if isinstance(loss, OVER_CLASSES) and grid.shape[1:2] != (1,):
            raise InputError(f"{name} needs all classes on one rank, but {grid} splits axis 1; repartition first.")
        for weights in loss.buffers() if isinstance(loss, ELEMENTWISE) else ():
            if any(
                length > 1 and count > 1 for length, count in zip(weights.shape[::-1], grid.shape[::-1], strict=False)
            ):
                raise InputError(f"The weights of {name} vary along an axis that {grid} splits.")
        self._is_mean, self._summed = loss.reduction == "mean", copy.deepcopy(loss)
        self._summed.reduction = "sum"

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        if self._grid.index is None:
            return tied(x.new_zeros(()), x, target)
        facts: list[Tensor | int]
        try:
            own = self._summed(x, target) if x.numel() else tied(x.new_zeros(()), x, target)
            facts, failure = [own.detach(), self._weight(x, target), 0], None
        except (RuntimeError, ValueError, IndexError) as error:
            facts, failure = [0, 0, 1], error
        sums = torch.stack([torch.as_tensor(fact, device=x.device).double() for fact in facts])
        total, weight, failures = all_reduce(sums, self._grid)
        if failures:
            raise InputError(f"On {int(failures)} rank(s), the target does not fit the loss's input.") from failure
        scale = 1 / weight if self._is_mean else torch.ones_like(weight)
        return (total * scale).to(own.dtype) + (own - own.detach()) * scale.to(own.dtype)

    def _weight(self, x: Tensor, target: Tensor) -> Tensor | int:
        loss = self._summed
        if not isinstance(loss, OVER_CLASSES):
            return x.numel()
        if target.is_floating_point():
            return x.numel() // x.shape[1]
        counted = target[target != loss.ignore_index]
        return len(counted) if loss.weight is None else loss.weight[counted].sum()
