"""Tensors and layers that are split over ranks. The names load on first use, since they import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fast_trainer.parallel._distribute import distribute, state_dict
    from fast_trainer.parallel._grid import Grid
    from fast_trainer.parallel._primitives import all_reduce, broadcast, halo_exchange, repartition, sum_reduce

__all__ = ["Grid", "all_reduce", "broadcast", "distribute", "halo_exchange", "repartition", "state_dict", "sum_reduce"]

_HOMES = {"Grid": "_grid", "distribute": "_distribute", "state_dict": "_distribute"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_primitives')}"), name)
