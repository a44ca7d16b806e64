import json

import torch
from torch_geometric.data import Data

import fast_trainer as ft
from tests.typed_graphs import hetero_data, typed_dataset


def test_info_counts_each_type_and_relation(cli, tmp_path):
    options = {"times": "both", "edge_features": True}
    given = hetero_data(**options)
    typed_dataset(**options).save(tmp_path)
    facts = json.loads(cli("info", tmp_path, "--json"))
    assert facts["node_types"] == given.num_nodes_dict
    assert facts["edge_types"] == [
        {"source": source, "name": name, "target": target, "count": store.num_edges}
        for (source, name, target), store in given.edge_items()
    ]
    assert (facts["node_features"], facts["edge_features"]) == ({"author": 4, "paper": 6, "place": 0}, [3, 3, 2, 0, 0])
    assert facts["times"]["edges"] == [["0", "19"]] * 3 + [None] * 2 and facts["times"]["nodes"]["place"] is None

    merged = given.to_homogeneous()
    sources, targets = merged.edge_index
    assert facts["num_loops"] == (sources == targets).sum() > 0
    assert facts["num_repeated_edges"] == merged.num_edges - merged.edge_index.unique(dim=1).shape[1] > 0
    assert facts["num_isolated_nodes"] == merged.num_nodes - len(merged.edge_index.unique()) > 0
    assert facts["num_nodes_without_in_edges"] == merged.num_nodes - len(targets.unique())
    assert facts["parts"] == [{"nodes": merged.num_nodes, "train": 36, "edges": merged.num_edges}]

    printed = cli("info", tmp_path)
    assert "place: 7\n" in printed and "writes (author -> paper): 180, 3 features, 0 to 19" in printed
    assert "60 labelled nodes of paper" in printed


def test_a_plain_graph_is_one_type_and_one_relation(cli, tmp_path):
    ft.Dataset.from_pyg(Data(edge_index=torch.tensor([[0], [1]]), num_nodes=3)).save(tmp_path)
    facts = json.loads(cli("info", tmp_path, "--json"))
    assert (facts["node_types"], facts["times"]) == ({"node": 3}, None)
    assert facts["edge_types"] == [{"source": "node", "name": "edge", "target": "node", "count": 1}]
    assert "relation" not in cli("info", tmp_path)
