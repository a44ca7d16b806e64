"""Tensors and layers that are split over ranks."""

from typing import TYPE_CHECKING

from fast_trainer.core._exports import lazy_names as _lazy_names

if TYPE_CHECKING:
    from fast_trainer.parallel._distribute import distribute, state_dict
    from fast_trainer.parallel._grid import Grid
    from fast_trainer.parallel._primitives import all_reduce, broadcast, halo_exchange, repartition, sum_reduce
del TYPE_CHECKING

__all__ = ["Grid", "all_reduce", "broadcast", "distribute", "halo_exchange", "repartition", "state_dict", "sum_reduce"]

_HOMES = {"Grid": "_grid", "distribute": "_distribute", "state_dict": "_distribute"}
__getattr__ = _lazy_names(__name__, dict.fromkeys(__all__, "_primitives") | _HOMES)
