import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fast_trainer.data._dataset import Dataset
from fast_trainer.models._streams import NODES, Stream


class NodeEmbedding(nn.Module):
    """This component looks up a learned row for each node.

    The rows are in the node order from before any partitioning, so the weights fit every partition.
    """

    _original_index: Tensor

    def __init__(self, dataset: Dataset, width: int) -> None:
        super().__init__()
        self.reads = {"n_id": Stream((NODES,), torch.int64, "node numbers")}
        self.adds = {"embedding": Stream((NODES, width), torch.float32, "a learned row for each node")}
        self.weight = nn.Parameter(torch.empty(dataset.num_nodes, width))
        self.register_buffer(
            "_original_index", torch.tensor(dataset.original_index, dtype=torch.int64), persistent=False
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Large initial rows would be noise that training must first undo.
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, n_id: Tensor) -> Tensor:
        return F.embedding(self._original_index[n_id], self.weight)
