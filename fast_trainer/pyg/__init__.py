"""A drop-in for PyG's NeighborLoader."""

from typing import TYPE_CHECKING

from fast_trainer.core._exports import lazy_names as _lazy_names

if TYPE_CHECKING:
    from fast_trainer.pyg._loader import NeighborLoader
del TYPE_CHECKING

__all__ = ["NeighborLoader"]
__getattr__ = _lazy_names(__name__, {"NeighborLoader": "_loader"})
