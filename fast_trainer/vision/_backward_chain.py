"""Makes every rank's backward pass reach all of its communication, in one order.

Autograd runs a device's nodes in the reverse of the order in which they were made. So a link's action
runs after the backward pass of all that came later, whether or not this rank had a part in that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Link(torch.autograd.Function):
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
    def __init__(self, device: torch.device) -> None:
        self._token = torch.zeros((), device=device, requires_grad=True)

    def reach(self, tensor: Tensor) -> Tensor:
        """Its backward pass will run, with zeros if nothing here uses it."""
        if tensor.requires_grad:
            self._token = _Link.apply(self._token, None, tensor)
        return tensor

    def on_return(self, action: Callable[[], Any]) -> None:
        """For when the backward pass has come back to this point."""
        self._token = _Link.apply(self._token, action, None)

    def tied_to(self, loss: Tensor) -> Tensor:
        return loss + self._token
