import pickle
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import fast_trainer as ft
from fast_trainer.data._dataset import check_dataset, data_of, fingerprint_of
from fast_trainer.data._format import verify_folder
from fast_trainer.data._times import MILLION, NO_TIME
from tests.typed_graphs import edge_index_of, hetero_data, typed_dataset

RING = torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]])


@pytest.mark.parametrize("times", [None, "nodes", "edges", "both"])
@pytest.mark.parametrize("edge_features", [False, True])
def test_a_saved_hetero_graph_holds_all_that_pyg_held(tmp_path, times, edge_features):
    options = {"times": times, "edge_features": edge_features}
    given, in_memory = hetero_data(**options), typed_dataset(**options)
    in_memory.save(tmp_path / "typed")
    opened = ft.Dataset.open(tmp_path / "typed")
    assert verify_folder(tmp_path / "typed") and fingerprint_of(opened) == fingerprint_of(in_memory)
    for dataset in (typed_dataset(**options), opened, pickle.loads(pickle.dumps(typed_dataset(**options)))):
        check_dataset(dataset)
        assert fingerprint_of(dataset) == fingerprint_of(opened)
        assert dataset.node_types == given.num_nodes_dict and dataset.edge_types == given.edge_types
        assert (dataset.num_nodes, dataset.num_edges) == (given.num_nodes, given.num_edges)
        assert np.array_equal(dataset.features([3, 1], type="author"), given["author"].x[[3, 1]])
        assert np.array_equal(dataset.y, given["paper"].y)
        assert np.array_equal(dataset.splits["valid"], np.flatnonzero(given["paper"].val_mask))
        data = data_of(dataset)
        for key, edges in data.edge_sets.items():
            store = given[tuple(key)]
            assert np.array_equal(edge_index_of(edges), store.edge_index)
            assert ("edge_attr" in store, "time" in store) == (edges.features is not None, edges.times is not None)
            assert edges.features is None or np.array_equal(edges.features.part(0), store.edge_attr)
            assert edges.times is None or np.array_equal(edges.times, store.time.numpy()[edges.order] * MILLION)
        if "time" in given["paper"]:
            assert np.array_equal(data.examples.times, given["paper"].time * MILLION)
        else:
            assert data.examples.times is None


def test_edge_features_and_times_are_ignored_unless_named():
    rich = ft.Dataset.from_pyg(hetero_data(times="both", edge_features=True))
    assert fingerprint_of(rich) == fingerprint_of(typed_dataset())


def test_what_has_no_typed_meaning_raises():
    dataset = typed_dataset()
    for ask in (lambda: dataset.indptr, lambda: dataset.original_index, lambda: dataset.features([0])):
        with pytest.raises(ft.InputError, match=r"typed dataset|needs one node type"):
            ask()
    with pytest.raises(ft.InputError, match="no node type 'venue'"):
        dataset.features([0], type="venue")
    with pytest.raises(ft.InputError, match="ids run from 0 to 44"):
        dataset.features([50], type="author")
    assert dataset.index_of([4], type="place").tolist() == dataset.ids_of([4], type="place") == [4]
    assert dataset.in_channels == {"author": 4, "paper": 6, "place": dataset.features([0], type="place").shape[1]}


def test_a_type_that_only_edges_name_is_counted_and_the_users_object_is_unchanged():
    given = HeteroData()
    given["user", "buys", "item"].edge_index = torch.tensor([[0, 4], [2, 1]])
    assert ft.Dataset.from_pyg(given).node_types == {"user": 5, "item": 3}
    assert given.node_types == []


def test_a_plain_graph_takes_times_of_nodes_or_of_edges():
    given = Data(edge_index=RING, num_nodes=4, born=torch.arange(4), sent=torch.arange(5), amount=torch.arange(5.0))
    by_node = data_of(ft.Dataset.from_pyg(given, time_attr="born"))
    by_edge = data_of(ft.Dataset.from_pyg(given, time_attr="sent", edge_attr="amount"))
    assert by_node.graph.times is None and (by_node.examples.times // MILLION).tolist() == [0, 1, 2, 3]
    assert by_edge.nodes.times is None and (by_edge.graph.times // MILLION).tolist() == [3, 0, 1, 4, 2]
    assert by_edge.graph.features.part(0).tolist() == [[0], [1], [2], [3], [4]]


@pytest.mark.parametrize(
    "written",
    [
        ["1700000000", "1700000001", "-3", "0"],
        ["1700000000123456789", "1700000000123456790", "5", "0"],
        ["1700000000.000001", "1700000000.25", "-0.1", "0"],
    ],
)
def test_numbers_are_stored_exactly(written):
    times = np.array([float(text) if "." in written[0] else int(text) for text in written])
    data = data_of(ft.Dataset.from_pyg(Data(edge_index=RING, num_nodes=4, time=times), time_attr="time"))
    assert [Decimal(data.clock.text(ticks)) for ticks in data.nodes.times.tolist()] == list(map(Decimal, written))


def test_a_node_without_a_date_is_always_visible_and_is_asked_last():
    dates = np.array(["2020-01-01", "NaT", "2021-06-30", "1960-01-01"], "datetime64[D]")
    data = data_of(ft.Dataset.from_pyg(Data(edge_index=RING, num_nodes=4, time=dates), time_attr="time"))
    assert data.nodes.times[1] == NO_TIME
    asked = list(map(data.clock.text, data.examples.times.tolist()))
    assert asked == ["2020-01-01", "2021-06-30", "2021-06-30", "1960-01-01"]


@pytest.mark.parametrize(
    ("key", "attributes", "options", "message"),
    [
        ("author", {"x": torch.full((45, 2), torch.nan)}, {}, r"data\['author'\]: x is not finite"),
        ("place", {"num_nodes": 2}, {}, "'works_at', 'place'.*there are 2 nodes"),
        ("author", {"y": torch.zeros(45), "train_mask": torch.ones(45)}, {}, "'author' and 'paper' each have labels"),
        ("cites", {"w": torch.zeros(3)}, {"edge_attr": "w"}, "'cites'.*a row for each of the 240 edges"),
        ("cites", {"w": torch.full((240,), torch.inf)}, {"edge_attr": "w"}, "w is not finite"),
        ("paper", {"t": torch.zeros(3)}, {"time_attr": "t"}, "'paper'.*t must be 60 numbers"),
        ("paper", {"t": torch.full((60,), torch.inf)}, {"time_attr": "t"}, "too large"),
        ("paper", {}, {"time_attr": "year"}, "no nodes or edges have"),
        ("paper", {}, {"edge_attr": "x"}, "no edges have"),
        ("paper", {}, {"time_attr": torch.zeros(60)}, "name of an attribute"),
    ],
)
def test_a_bad_attribute_is_named(key, attributes, options, message):
    given = hetero_data()
    given[key].update(attributes)
    with pytest.raises(ft.InputError, match=message):
        ft.Dataset.from_pyg(given, **options)
