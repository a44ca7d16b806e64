"""What autograd holds in place of a saved tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from fast_trainer.memory._calls import Layout


class Saved:
    """As it stands, for a tensor that is never evicted."""

    def __init__(self, tensor: Tensor) -> None:
        # With hooks on saved tensors, autograd leaves the check for in-place changes to them.
        self.tensor, self._version, self._shape = tensor.detach(), tensor._version, tensor.shape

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
        # It goes on sharing the version counter.
        self.tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)

    def __del__(self) -> None:
        self._on_drop(self.number)
