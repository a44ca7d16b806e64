"""The drop-in on `HeteroData`. experiments/typed_benchmark.py also compares its batches with pyg-lib's."""

import pickle
from collections import Counter

import pytest
import torch
import torch_geometric
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.sampler import NumNeighbors

from fast_trainer.pyg import NeighborLoader
from tests.ranks import refusal
from tests.typed_graphs import FORWARD, hetero_data

_, CITES, WORKS_AT = FORWARD


def only(data, fanouts, seeds, **options):
    (batch,) = NeighborLoader(data, fanouts, seeds, batch_size=1000, **options)
    return batch


def slow_search(data, seed_type, seeds, fanouts, until=None):
    """Each hop's edges by relation, and each hop's new nodes. A fanout takes the latest edges, or all with -1."""
    frontier = {(seed_type, seed) for seed in seeds}
    edges, nodes = {key: [] for key in data.edge_types}, [frontier]
    for hop in range(len(fanouts[CITES])):
        reached = set()
        for key, store in data.edge_items():
            sources, targets = store.edge_index.tolist()
            times = store.time if "time" in store else data[key[0]].time[sources] if "time" in data[key[0]] else None
            edges[key].append([])
            for node in (node for kind, node in frontier if kind == key[2]):
                found = [e for e, target in enumerate(targets) if target == node]
                if times is not None:
                    found = sorted((e for e in found if times[e] <= until), key=times.__getitem__)
                edges[key][-1] += found if fanouts[key][hop] < 0 else found[::-1][: fanouts[key][hop]]
            reached |= {(key[0], sources[e]) for e in edges[key][-1]}
        frontier = reached.difference(*nodes)
        nodes.append(frontier)
    return edges, nodes


def check_slices(batch, data):
    assert batch.metadata() == data.metadata()
    for name, store in data.node_items():
        assert batch[name].num_nodes == len(batch[name].n_id)
        assert all(torch.equal(batch[name][key], store[key][batch[name].n_id]) for key in store.node_attrs())
    for (source, name, target), store in data.edge_items():
        found = batch[name]
        ends = torch.stack([batch[source].n_id[found.edge_index[0]], batch[target].n_id[found.edge_index[1]]])
        assert torch.equal(ends, store.edge_index[:, found.e_id])
        assert all(torch.equal(found[key], store[key][found.e_id]) for key in set(store) - {"edge_index"})


@pytest.mark.parametrize(("seed_type", "hops"), [("paper", 0), ("paper", 2), ("place", 1), ("place", 3)])
@pytest.mark.parametrize("options", [{}, {"transform_sampler_output": lambda out: out}])
def test_all_neighbours_equal_a_slow_search(seed_type, hops, options):
    data, seeds = hetero_data(hops, edge_features=True), [3, 0]
    fanouts = dict.fromkeys(data.edge_types, [-1] * hops) | {CITES: [0, -1, 0][:hops]}
    edges, nodes = slow_search(data, seed_type, seeds, fanouts)
    batch = only(data, fanouts, (seed_type, seeds), **options)
    check_slices(batch, data)
    assert batch[seed_type].n_id[: batch[seed_type].batch_size].tolist() == seeds
    for name, store in batch.node_items():
        by_hop = [sorted(ids.tolist()) for ids in store.n_id.split(store.num_sampled_nodes)]
        assert by_hop == [sorted(node for kind, node in new if kind == name) for new in nodes]
        assert ("batch_size" in store, "batch" in store) == (name == seed_type, False)
    for key, store in batch.edge_items():
        by_hop = [sorted(ids.tolist()) for ids in store.e_id.split(store.num_sampled_edges)] if hops else []
        assert by_hop == list(map(sorted, edges[key]))

    induced, known = only(data, fanouts, (seed_type, seeds), subgraph_type="induced", **options), set().union(*nodes)
    check_slices(induced, data)
    for key, store in data.edge_items():
        inside = [e for e, (u, v) in enumerate(store.edge_index.T.tolist()) if {(key[0], u), (key[2], v)} <= known]
        assert sorted(induced[key].e_id.tolist()) == inside


@pytest.mark.parametrize("strategy", ["uniform", "last"])
@pytest.mark.parametrize(("times", "until"), [("nodes", None), ("nodes", [4, 15, 9]), ("edges", [4, 15, 9])])
def test_each_seed_sees_its_own_past(times, until, strategy):
    data, seeds = hetero_data(1, times=times), [5, 5, 8]
    untimed = [key for key in data.edge_types if "time" not in data[key] and "time" not in data[key[0]]]
    fanouts = {key: [-1, -1] if strategy == "uniform" or key in untimed else [2, 1] for key in data.edge_types}
    options = {"time_attr": "time", "input_time": until and torch.tensor(until), "temporal_strategy": strategy}
    batch = only(data, fanouts, ("paper", seeds), **options)
    check_slices(batch, data)
    assert ("seed_time" in batch["paper"]) == (until is not None)
    for number, seed in enumerate(seeds):
        edges, nodes = slow_search(data, "paper", [seed], fanouts, until[number] if until else data["paper"].time[seed])
        found = [
            (name, node) for name, store in batch.node_items() for node in store.n_id[store.batch == number].tolist()
        ]
        assert sorted(found) == sorted(set().union(*nodes))
        for key, store in batch.edge_items():
            owners = batch[key[2]].batch[store.edge_index[1]]
            assert torch.equal(owners, batch[key[0]].batch[store.edge_index[0]])
            assert sorted(store.e_id[owners == number].tolist()) == sorted(e for hop in edges[key] for e in hop)


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"num_workers": 2}])
def test_a_model_gives_the_full_graphs_result(options):
    data = hetero_data()
    data["place"].x = torch.eye(7)
    convs = [HeteroConv({key: SAGEConv((-1, -1), 5) for key in data.edge_types}) for _ in range(2)]

    def model(graph):
        return convs[1](convs[0](graph.x_dict, graph.edge_index_dict), graph.edge_index_dict)["paper"]

    expected, seeds = model(data), ("paper", data["paper"].train_mask)
    for batch in NeighborLoader(data, [-1, -1], seeds, batch_size=16, shuffle=True, **options):
        torch.testing.assert_close(model(batch)[: batch["paper"].batch_size], expected[batch["paper"].input_id])


def two_stars(**first):
    """Node 0 of the type b has four neighbours of the type a, in each of two relations."""
    data = HeteroData()
    data["a", "first", "b"].update({"edge_index": torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]]), **first})
    data["a", "second", "b"].edge_index = data["first"].edge_index
    return data


def test_relations_draw_independently_and_each_by_its_own_weights():
    torch.manual_seed(0)
    data = two_stars(w=torch.tensor([0.0, 1, 1, 2]))
    for options, shares in (({}, [0.25] * 4), ({"weight_attr": "w"}, [0, 0.25, 0.25, 0.5])):
        batch = only(data, [1], ("b", [0] * 1000), disjoint=True, **options)
        pairs = Counter(zip(batch["first"].e_id.tolist(), batch["second"].e_id.tolist(), strict=True))
        for first, share in enumerate(shares):
            assert [pairs[first, second] / 1000 for second in range(4)] == pytest.approx([share / 4] * 4, abs=0.04)
    assert data.node_types == []


def test_fanouts_may_have_a_default_and_may_be_replaced():
    loader = NeighborLoader(two_stars(), NumNeighbors({("a", "first", "b"): [3]}, default=[1]), "b")
    assert [store.num_sampled_edges for store in next(iter(loader)).edge_stores] == [[3], [1]]
    loader.node_sampler.num_neighbors = [2]
    assert [store.num_sampled_edges for store in loader([0]).edge_stores] == [[2], [2]]


def test_bidirectional_edges_mirror_their_reverse_relation():
    data = hetero_data(edge_features=True)
    drawn, both = (only(data, [-1], ("paper", [1, 2]), subgraph_type=kind) for kind in ("directional", "bidirectional"))
    assert sorted(both["writes"].edge_index.T.tolist()) == drawn["writes"].edge_index.unique(dim=1).T.tolist() != []
    assert torch.equal(both["rev_writes"].edge_index, both["writes"].edge_index.flip(0))
    assert list(both["writes"]) == ["edge_index"]


def test_a_sparse_adjacency_keeps_the_sizes_of_its_two_types():
    data = hetero_data().coalesce()
    sparse = torch_geometric.transforms.ToSparseTensor(attr=None, layout=torch.sparse_csr)(data)
    ours, plain = (only(graph, [-1, -1], ("paper", [3, 4])) for graph in (sparse, data))
    for key, store in plain.edge_items():
        assert ours[key].adj_t.shape == store.size()[::-1]
        assert ours[key].adj_t.to_dense().nonzero().tolist() == sorted(store.edge_index.flip(0).T.tolist())


def test_torchs_seed_decides_and_threads_do_not():
    def edges(loader):
        torch.manual_seed(1)
        return [[store.e_id.tolist() for store in batch.edge_stores] for batch in loader]

    fanouts = dict.fromkeys(hetero_data().edge_types, (2, 1))
    one, two = (NeighborLoader(hetero_data(), fanouts, "author", batch_size=9, num_workers=n) for n in (0, 2))
    assert len(one) == 5 and edges(one) == edges(two) == edges(pickle.loads(pickle.dumps(one)))


@pytest.mark.parametrize(
    ("times", "fanouts", "seeds", "options", "message"),
    [
        (None, [1], None, {}, "must be a node type or (type, nodes)"),
        (None, [1], "venue", {}, "names the node type 'venue'"),
        (None, [1], ("place", [7]), {}, "ids run from 0 to 6"),
        (None, {CITES: [1]}, "paper", {}, "Missing number of neighbors"),
        (None, NumNeighbors({CITES: [1]}, [1, 1]), "paper", {}, "Number of hops"),
        (None, NumNeighbors({("a", "b", "c"): [1]}, [1]), "paper", {}, "does not fit the edge types"),
        (None, [1], "paper", {"time_attr": "time"}, "no attribute"),
        (None, [1], "paper", {"weight_attr": "y"}, "no attribute of the edges"),
        ("both", [1], "paper", {"time_attr": "time"}, "both nodes and edges"),
        ("edges", [1], "paper", {"time_attr": "time"}, "need input_time"),
        ("nodes", [1], "place", {"time_attr": "time"}, "'place' has no 'time'"),
    ],
)
def test_refusals(times, fanouts, seeds, options, message):
    assert message in refusal(NeighborLoader, hetero_data(times=times), fanouts, seeds, **options)


def test_an_edge_to_a_missing_node_names_its_relation():
    data = hetero_data()
    data["place"].num_nodes = 2
    assert f"data[{WORKS_AT}]: An edge names node" in refusal(NeighborLoader, data, [1], "paper")
