"""Makes every rank's backward pass reach all of its communication, in one order.

Autograd runs a device's nodes in the reverse of the order in which they were made. So a link's action
runs after the backward pass of all that came later, whether or not this rank had a part in that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Link(torch.autograd.Function):
    """This function is one link of the chain. It computes nothing, and runs an action in the backward pass."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, action: Callable[[], Any] | None, reached: Tensor | None) -> Tensor:
        ctx.action = action
        return token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.action is not None:
            ctx.action()
        return gradient, None, None


class BackwardChain:
    """A backward chain is a line of empty autograd nodes, built during one forward pass and tied to the loss."""

    def __init__(self, device: torch.device) -> None:
        self._token = torch.zeros((), device=device, requires_grad=True)

    def reach(self, tensor: Tensor) -> Tensor:
        """Makes sure that the tensor's backward pass runs, with zero gradients if nothing on this rank uses it."""
        if tensor.requires_grad:
            self._token = _Link.apply(self._token, None, tensor)
        return tensor

    def on_return(self, action: Callable[[], Any]) -> None:
        """Runs `action` when the backward pass has come back to this point."""
        self._token = _Link.apply(self._token, action, None)

    def tied_to(self, loss: Tensor) -> Tensor:
        return loss + self._token
