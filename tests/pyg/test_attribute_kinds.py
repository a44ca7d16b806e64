import warnings

import pytest
import torch
from torch_geometric.data import Data

from fast_trainer.pyg import NeighborLoader


def cycle(**attributes):
    return Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 0]]), num_nodes=3, **attributes)


def neighbours_at_time_two(name):
    data = cycle(**{name: torch.tensor([1, 5, 9])})
    data.edge_index = data.edge_index.flip(1)
    (batch,) = NeighborLoader(data, [-1], [1], input_time=torch.tensor([2]), time_attr=name)
    return batch.n_id[1:].tolist()


def test_times_that_fit_nodes_and_edges_are_the_nodes_with_a_warning():
    with pytest.warns(UserWarning, match="'t' is ambiguous") as caught:
        assert neighbours_at_time_two("t") == [0]
    assert [each.filename for each in caught if "ambiguous" in str(each.message)] == [__file__]


def test_a_name_settles_whose_times_they_are():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert (neighbours_at_time_two("node_time"), neighbours_at_time_two("edge_time")) == ([0], [])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_weights_that_fit_nodes_and_edges_are_the_edges(num_workers):
    data = cycle(w=torch.tensor([10.0, 0.0, 30.0]))
    batches = NeighborLoader(data, [1], weight_attr="w", num_workers=num_workers)
    assert [batch.w.tolist() for batch in batches] == [[30], [10], []]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo, torch.sparse_bsr])
def test_sparse_attributes_give_their_rows(layout):
    dense = torch.tensor([[0.0, 1, 2, 0], [0, 0, 0, 0], [3, 0, 0, 4]])
    sparse = dense.to_sparse(layout=layout, blocksize=(1, 2) if layout == torch.sparse_bsr else None)
    for fanouts in ([-1], [0]):
        for batch in NeighborLoader(cycle(x=sparse, edge_attr=sparse), fanouts):
            assert torch.equal(batch.x.to_dense(), dense[batch.n_id])
            assert torch.equal(batch.edge_attr.to_dense(), dense[batch.e_id])
            assert batch.x.layout == layout or layout == torch.sparse_bsr


def test_a_result_larger_than_the_caches_holds_the_right_rows():
    """Some processors write such a result with other instructions."""
    data = Data(x=torch.randn(5000, 512), edge_index=torch.tensor([[0], [1]]))
    (batch,) = NeighborLoader(data, [1], batch_size=5000, shuffle=True)
    assert torch.equal(batch.x, data.x[batch.n_id])
