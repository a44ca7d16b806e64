"""A drop-in for PyG's NeighborLoader. It loads on first use, since it imports torch_geometric."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fast_trainer.pyg._loader import NeighborLoader

__all__ = ["NeighborLoader"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fast_trainer.pyg._loader import NeighborLoader

    return NeighborLoader
