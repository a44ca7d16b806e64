"""What autograd holds in place of a saved tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from fast_trainer.memory._calls import Layout


class Saved:
    """As it stands, for a tensor that is never evicted."""

    def __init__(self, tensor: Tensor) -> None:
        # With hooks on saved tensors, autograd leaves the check for in-place changes to them.
        self._version, self._shape = tensor._version, tensor.dim() * [-1] if tensor.is_nested else tensor.shape
        self.tensor = self._stand_in(tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A result would keep its own node alive. A leaf's `data` may be replaced, and autograd follows that."""
        return tensor if tensor.is_leaf else tensor.detach()

    def check_unchanged(self) -> None:
        if self.tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(self._shape)} is at version {self.tensor._version}; "
                f"expected version {self._version} instead."
            )


class Ticket(Saved):
    def __init__(self, tensor: Tensor, number: int, on_drop: Callable[[int], object]) -> None:
        self.number, self.layout, self._on_drop = number, Layout.of(tensor), on_drop
        super().__init__(tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """It goes on sharing the version counter."""
        hollow = tensor.detach()
        hollow.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return hollow

    def __del__(self) -> None:
        self._on_drop(self.number)
