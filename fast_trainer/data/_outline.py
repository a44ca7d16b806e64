"""The outline of a graph: all that a model's weights depend on, and nothing that depends on the number of rows."""

from typing import Any

from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import PLAIN_EDGES, NodeSet


def outline_of(data: GraphData) -> dict[str, Any] | None:
    """Lists the sets in order with their encodings, and the clock's unit, as JSON. None for a plain graph.

    A run stores this, so that `import --like` can read new tables in the same way.
    """
    if data.is_plain and list(data.edge_sets) == [PLAIN_EDGES]:
        return None
    return {
        "node_sets": [{"name": name} | _features(nodes) for name, nodes in data.node_sets.items()],
        "edge_sets": [key._asdict() | _features(edges) for key, edges in data.edge_sets.items()],
        "clock": data.clock and {"kind": data.clock.kind, "ticks_per_unit": data.clock.ticks_per_unit},
    }


def _features(holder: NodeSet | Graph) -> dict[str, Any]:
    return {
        "num_features": holder.features.width if holder.features else 0,
        "feature_encodings": holder.encodings,
        "timed": holder.times is not None,
    }
