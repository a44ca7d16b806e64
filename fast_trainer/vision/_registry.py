"""CNNs, planning strategies and background jobs by name."""

import inspect
from collections.abc import Sequence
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
BACKGROUND_JOBS: Registry[Any] = Registry("background job", {})

image_shape = each_of(3, whole(1, 1 << 16), "channels, height and width, such as 3,32,32")
class_count = whole(2, 1 << 24)


def build_model(name: str, input_shape: Sequence[int], num_classes: int) -> "torch.nn.Module":
    """Builds a CNN by its name, `module:Class` or `file.py:Class`. A class gets the arguments that it names."""
    import torch

    shape, classes = image_shape("input_shape", input_shape), class_count("num_classes", num_classes)
    known = {"input_shape": shape, "in_channels": shape[0]} | dict.fromkeys(("num_classes", "classes"), classes)
    factory = CNNS.get(name)
    signature = inspect.signature(factory)
    options = {key: value for key, value in known.items() if key in signature.parameters}
    try:
        signature.bind(**options)
    except TypeError as error:
        raise InputError(f"The model {name} may require only {', '.join(known)}: {first_line(error)}.") from None
    model = factory(**options)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model {name} gave {type(model).__name__}, but must give a torch.nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad():
            model.eval()(torch.zeros(2, *shape))
    return model.train()
