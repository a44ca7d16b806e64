"""The first layer's neighbour sum, for a model that lets the loader take it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fast_trainer import _native
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._contents import Contents
from fast_trainer.data._graph import Graph

KINDS = ("mean", "sum", "weighted-sum", "gcn")


@dataclass(frozen=True, eq=False)
class FirstHop:
    kind: str
    graph: Graph
    widening: str

    @classmethod
    def of(cls, kind: Any, contents: Contents) -> "FirstHop":
        if not isinstance(kind, str) or kind not in KINDS:
            raise InputError(f"The first hop is {shown(kind)}, but must be None or one of {', '.join(KINDS)}.")
        if contents.subgraphs is not None:
            raise InputError("Subgraphs cannot be fused, since a row's mark depends on its subgraph; do not fuse.")
        return cls(kind, contents.graph, contents.model_inputs.widening)

    @property
    def edge_weights(self) -> np.ndarray | None:
        return self.graph.weights if self.kind in ("weighted-sum", "gcn") else None

    @property
    def source_scale(self) -> np.ndarray | None:
        return self.graph.gcn_terms[0] if self.kind == "gcn" else None

    def native(self) -> _native.FirstHop:
        mean, stored = self.kind == "mean", _native.Widening[self.widening]
        return _native.FirstHop(self.graph.native(), self.edge_weights, self.source_scale, mean, stored)


def chosen_fusion(choice: str, model: Any, contents: Contents) -> str | None:
    """What `--fuse` means for this model and dataset."""
    kind = getattr(model, "first_hop", None)
    if choice == "on" and kind is None:
        raise InputError(f"--fuse is on, but {type(model).__name__} names no first_hop; choose auto.")
    if choice == "off" or kind is None or (choice == "auto" and contents.subgraphs is not None):
        return None
    return FirstHop.of(kind, contents).kind
