import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._registry import Registry

if TYPE_CHECKING:
    import torch

ModelFactory = TypeVar("ModelFactory", bound=Callable[..., Any])

BUILT_IN_MODELS = {
    "sage": "fast_trainer.models._gnns:Sage",
    "gcn": "fast_trainer.models._gnns:Gcn",
    "gat": "fast_trainer.models._gnns:Gat",
    "gin": "fast_trainer.models._gnns:Gin",
    "jknet": "fast_trainer.models._gnns:JkNet",
    "sage-res-inception": "fast_trainer.models._gnns:SageResInception",
    "glass": "fast_trainer.models._gnns:Glass",
}
_MODELS: Registry[Any] = Registry("model", BUILT_IN_MODELS)


def register_model(name: str) -> Callable[[ModelFactory], ModelFactory]:
    """A class decorator that makes a model available under `name`."""
    return _MODELS.register(name)


def build_model(
    name: str,
    in_channels: int,
    hidden_channels: int,
    out_channels: int,
    num_layers: int,
    *,
    dropout: float | None = None,
) -> "torch.nn.Module":
    """Builds a model by its name, `module:Class` or `file.py:Class`.

    `dropout` goes only to a class that accepts it.
    """
    import torch

    factory = _MODELS.get(name)
    signature = inspect.signature(factory)
    sizes = (in_channels, hidden_channels, out_channels, num_layers)
    options = {"dropout": dropout} if dropout is not None and _accepts_dropout(signature) else {}
    try:
        signature.bind(*sizes, **options)
    except TypeError as error:
        raise InputError(
            f"The model {name} must accept (in_channels, hidden_channels, out_channels, num_layers): "
            f"{first_line(error)}."
        ) from None
    model = factory(*sizes, **options)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model {name} gave {type(model).__name__}, but must give a torch.nn.Module.")
    return model


def _accepts_dropout(signature: inspect.Signature) -> bool:
    return any(p.name == "dropout" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
