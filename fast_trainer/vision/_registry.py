"""CNNs, planning strategies and background jobs by name."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._options import each_of, whole
from fast_trainer.core._registry import Registry

if TYPE_CHECKING:
    import torch

_BUILT_IN = ("small-cnn", "vgg16", "resnet18", "resnet50", "inception")
CNNS: Registry[Any] = Registry(
    "model", {name: f"fast_trainer.vision._cnns:{name.replace('-', '_')}" for name in _BUILT_IN}
)
STRATEGIES: Registry[Any] = Registry(
    "strategy",
    {
        "burst": "fast_trainer.vision._strategies:burst",
        "data-parallel": "fast_trainer.vision._strategies:data_parallel",
    },
)
_BACKGROUND_JOBS: Registry[Any] = Registry("background job", {})

image_shape = each_of(3, whole(1, 1 << 16), "channels, height and width, such as 3,32,32")
class_count = whole(2, 1 << 24)


def build_model(name: str, input_shape: Sequence[int], num_classes: int) -> "torch.nn.Module":
    """Builds a CNN by its name, `module:Class` or `file.py:Class`. A class gets the arguments that it names."""
    import torch

    shape, classes = image_shape("input_shape", input_shape), class_count("num_classes", num_classes)
    known = {"input_shape": shape, "in_channels": shape[0]} | dict.fromkeys(("num_classes", "classes"), classes)
    factory = CNNS.get(name)
    try:
        signature = inspect.signature(factory)
        options = {key: value for key, value in known.items() if key in signature.parameters}
        signature.bind(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model {name} may require only {', '.join(known)}: {first_line(error)}.") from None
    model = factory(**options)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model {name} gave {type(model).__name__}, but must give a torch.nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        model.eval()
        try:
            with torch.no_grad():
                model(torch.zeros(2, *shape))
        except Exception as error:
            raise InputError(
                f"The model {name} fails on images of shape {list(shape)}: {first_line(error)}."
            ) from error
    model.train()
    return model


def strategy_named(name: str) -> Callable[[Any], Any]:
    return _taking(STRATEGIES.get(name), 1, f"The strategy {name} must take one argument, the context")


def background_named(name: str) -> Callable[[], Any]:
    return _taking(_BACKGROUND_JOBS.get(name), 0, f"The background job {name} must take no arguments, and give a step")


def _taking(function: Any, count: int, demand: str) -> Any:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError) as error:
        raise InputError(f"{demand} ({first_line(error)}).") from None
    return function
