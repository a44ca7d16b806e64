"""`sage` and `gat` for a graph with types, times or edge features."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType
from fast_trainer.models._activation import Activation
from fast_trainer.models._encoders import IdEmbedding, NodeEncoder, Recency
from fast_trainer.models._graph_shape import GraphShape, types_by_layer
from fast_trainer.models._layers import Linear
from fast_trainer.models._typed_layers import TypedGatLayer, TypedLayer, TypedSageLayer
from fast_trainer.sampling._block import Block

Rows = Tensor | Mapping[str, Tensor]
Blocks = Block | Mapping[Any, Block]
"""A batch holds these flat where the graph has one node set and one edge set."""


class TypedModel(nn.Module):
    """An encoder for each node type, layers with weights for each relation, and a linear output layer.

    A layer has weights only for the types that can still reach the seeds, so each weight gets a gradient in every
    step. No layer mixes the rows of a batch, so a seed's output depends on its own neighbourhood alone.
    """

    first_hop = None
    layer_type: ClassVar[type[TypedLayer]]

    def __init__(
        self, shape: GraphShape, hidden_channels: int, out_channels: int, num_layers: int, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self._shape, self._hidden_channels, self._dropout = shape, hidden_channels, nn.Dropout(dropout)
        self._input_types, *layer_types = types_by_layer(shape.edges, shape.seed_type, num_layers)
        self.recency = Recency(shape.time_span) if shape.has_ages else None
        encoders = {name: NodeEncoder(shape.nodes[name], hidden_channels) for name in self._input_types}
        self.encoders, self.convs = nn.ModuleList(encoders.values()), nn.ModuleList()
        widths = {name: encoder.out_channels for name, encoder in encoders.items()}
        for targets in layer_types:
            self.convs.append(nn.ModuleList(self.layer_type(shape, name, widths, hidden_channels) for name in targets))
            widths = dict.fromkeys(targets, hidden_channels)
        self.output = Linear(hidden_channels, out_channels)

    def layer(self, i: int, x: Rows, blocks: Blocks, node_age: Rows | None = None) -> Any:
        """Returns layer i's output for the destinations, by type like `x`. Layer 0 starts with the encoders."""
        is_flat = isinstance(x, Tensor)
        rows, by_relation = self._by_type(x), self._by_relation(blocks)
        if i == 0:
            rows = self._encoded(rows, by_relation, None if node_age is None else self._by_type(node_age))
        convs: Any = self.convs[i]
        outputs = {conv.target: conv(rows, by_relation, self.recency, self._activation) for conv in convs}
        return outputs[self._shape.seed_type] if is_flat else outputs

    def head(self, outputs: Sequence[Tensor]) -> Tensor:
        """Returns the result for some seeds, given every layer's output for them."""
        return self.output(outputs[-1])

    def forward(self, x: Rows, blocks: Sequence[Blocks], node_age: Rows | None = None) -> Tensor:
        if len(blocks) != len(self.convs):
            raise InputError(f"The model has {len(self.convs)} layers, but there are {len(blocks)} fanouts.")
        for i, block in enumerate(blocks):
            x = self.layer(i, x, block, node_age)
        return self.head([self._by_type(x)[self._shape.seed_type]])

    @property
    def _activation(self) -> Activation:
        return Activation(True, self._dropout.p if self._dropout.training else 0.0)

    def _by_type(self, rows: Rows) -> Mapping[str, Tensor]:
        if not isinstance(rows, Tensor):
            return rows
        if len(self._shape.nodes) > 1:
            raise InputError("The model was built for several node types, but the batch has one.")
        return {self._shape.seed_type: rows}

    def _by_relation(self, blocks: Blocks) -> Mapping[EdgeType, Block]:
        given = {next(iter(self._shape.edges)): blocks} if isinstance(blocks, Block) else blocks
        if missing := [key for key in self._shape.edges if key not in given]:
            raise InputError(f"The batch lacks the relation {shown(tuple(missing[0]))}, which the model has.")
        return given

    def _encoded(
        self, x: Mapping[str, Tensor], blocks: Mapping[EdgeType, Block], node_age: Mapping[str, Tensor] | None
    ) -> dict[str, Tensor]:
        encoded = {}
        for name, encoder in zip(self._input_types, self.encoders, strict=True):
            recency = n_id = None
            if self.recency is not None and encoder.timed:
                if node_age is None:
                    raise InputError("The nodes have times, so call the model with node_age=batch.node_age.")
                recency = self.recency(node_age[name])
            if encoder.embedding is not None:
                n_id = next(blocks[key].src_id for key in self._shape.edges if key.source == name)
            encoded[name] = encoder(x[name], recency, n_id, self._activation)
        return encoded


class TypedSage(TypedModel):
    """This is GraphSAGE with a mean for each relation."""

    layer_type = TypedSageLayer


class TypedGat(TypedModel):
    """This is a graph attention network with a softmax for each relation."""

    layer_type = TypedGatLayer


TYPED_MODELS: dict[str, type[TypedModel]] = {"sage": TypedSage, "gat": TypedGat}


def shape_of(model: TypedModel) -> GraphShape:
    return model._shape


def embeddings_of(model: nn.Module) -> dict[str, IdEmbedding]:
    """A built-in model's tables of learned rows, by node type."""
    model = getattr(model, "_orig_mod", model)  # torch.compile wraps the module.
    if not isinstance(model, TypedModel):
        return {}
    tables = zip(model._input_types, (encoder.embedding for encoder in model.encoders), strict=True)
    return {name: table for name, table in tables if isinstance(table, IdEmbedding)}


def learn_rows_for(model: nn.Module, data: GraphData) -> None:
    """Ties a new model's embeddings to the ids of a dataset's nodes."""
    for name, table in embeddings_of(model).items():
        table.learn_for(data.node_sets[name])
