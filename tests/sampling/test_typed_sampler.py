import math
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import fast_trainer as ft
from fast_trainer.cli._flags import read_config_file
from fast_trainer.data._dataset import data_of
from fast_trainer.sampling._config import SamplingConfig
from tests.sampling import slow_typed_sampler as slow
from tests.typed_graphs import LAST_TIME, hetero_data, typed_dataset


def first_batch(dataset, seeds, fanouts, **options):
    return next(iter(ft.Loader(dataset, seeds, fanouts, len(seeds), shuffle=False, **options)))


def listed(batch):
    blocks = [{key: block.edge_index.tolist() for key, block in layer.items()} for layer in batch.blocks]
    return {name: nodes.tolist() for name, nodes in batch.n_id.items()}, blocks


def age(now, then):
    return 0 if then == -math.inf else max(0, now - then)


@pytest.mark.parametrize("case", range(24))
def test_typed_and_timed_batches_equal_the_slow_twin(case):
    random, timed = np.random.default_rng(case), [None, "nodes", "edges", "both"][case % 4]
    data = hetero_data(case, 24, times=timed, edge_features=True)
    dataset = ft.Dataset.from_pyg(data, edge_attr="edge_attr", time_attr=timed and "time")
    relations, seeds, clock = dataset.edge_types, random.permutation(24)[:4].tolist(), data_of(dataset).clock
    fanouts = {relation: random.choice([-1, 0, 1, 2, 3], 2 + case % 2).tolist() for relation in relations}
    replace, latest, frozen = (bool(random.integers(2)) for _ in range(3))
    options, frozen_at = {"replace": replace}, 12 if timed and frozen else math.inf
    if timed:
        options |= {"neighbours": "latest" if latest else "uniform", "freeze_at": 12 if frozen else None}
    times = timed and (data["paper"].time[seeds].tolist() if timed != "edges" else min(LAST_TIME, frozen_at))
    rules = {"latest": latest and timed, "frozen_at": frozen_at, "unit": clock and clock.ticks_per_unit}
    nodes, blocks = slow.sample(data, relations, seeds, times, fanouts, replace=replace, **rules)

    def now(group):
        return times[group] if isinstance(times, list) else times

    def degree(relation, group, node):
        return len(slow.visible_edges(data, relation, node, min(now(group), frozen_at) if timed else math.inf))

    batch = first_batch(dataset, seeds, fanouts, **options)
    batch = pickle.loads(pickle.dumps(batch)) if case % 3 == 0 else batch
    assert ("node_age" in batch) == bool(timed)
    for name, pairs in nodes.items():
        assert batch.n_id[name].tolist() == [node for _, node in pairs]
        assert np.array_equal(batch.x[name], dataset.features(batch.n_id[name], type=name))
        if timed:
            assert batch.node_age[name].tolist() == [age(now(g), slow.time_of(data[name], node)) for g, node in pairs]
    for layer, expected in zip(batch.blocks, blocks, strict=True):
        assert list(layer) == relations
        for relation, block in layer.items():
            store, targets, rows = data[relation], nodes[relation[2]], block.original_e_id
            assert list(zip(*block.edge_index.tolist(), rows.tolist(), strict=True)) == expected[relation]
            assert block.dst_degree.tolist() == [degree(relation, *pair) for pair in targets[: block.num_dst]]
            if relation[0] == relation[2]:
                assert block.src_degree.tolist() == [degree(relation, *pair) for pair in targets[: block.num_src]]
            assert torch.equal(block.edge_attr, store.edge_attr[rows]) if "edge_attr" in store else not block.edge_attr
            ages = [age(now(targets[to][0]), slow.time_of(store, row)) for _, to, row in expected[relation] if timed]
            assert block.edge_age.tolist() == ages if "time" in store else block.edge_age is None


def test_examples_of_one_batch_see_their_own_past_at_every_hop():
    """Cases T5 and T6: user 0 has edges at 3, 10 and 11, and two orders of hers are asked at 5 and at 10."""
    data = HeteroData()
    data["order"].update({"time": torch.tensor([5, 10]), "y": torch.tensor([0, 1]), "num_nodes": 2})
    data["user"].num_nodes, data["item"].num_nodes = 1, 3
    data["user", "places", "order"].edge_index = torch.tensor([[0, 0], [0, 1]])
    data["item", "seen_by", "user"].edge_index = torch.tensor([[2, 0, 1], [0, 0, 0]])
    data["item", "seen_by", "user"].time = torch.tensor([11, 3, 10])
    batch = first_batch(ft.Dataset.from_pyg(data, time_attr="time"), [0, 1], [-1, -1])
    block = batch.blocks[0]["item", "seen_by", "user"]
    assert batch.n_id["user"].tolist() == [0, 0]
    assert block.indptr.tolist() == [0, 1, 3]
    assert batch.n_id["item"][block.indices].tolist() == [0, 0, 1]
    assert block.edge_age.tolist() == [2, 7, 0]
    assert batch.blocks[1]["item", "seen_by", "user"].num_dst == 0


@pytest.mark.parametrize("times", [None, "both"])
def test_threads_and_replay_change_no_typed_batch(times):
    dataset = typed_dataset(times=times)
    expected = list(map(listed, ft.Loader(dataset, "train", [2, 2], 8, num_threads=1)))
    assert list(map(listed, ft.Loader(dataset, "train", [2, 2], 8, num_threads=3))) == expected
    replayed = ft.Loader(dataset, "train", [2, 2], 8, replay=True)
    assert [list(map(listed, replayed)) for _ in range(2)] == [expected, expected]


def test_a_timed_example_draws_the_same_edges_in_any_batch():
    dataset, relation = typed_dataset(times="nodes"), ("paper", "cites", "paper")
    blocks = [first_batch(dataset, seeds, [2]).blocks[0][relation] for seeds in (range(60), range(30, 60))]
    assert blocks[0].e_id[blocks[0].indptr[30] :].tolist() == blocks[1].e_id.tolist()


def test_a_plain_graph_with_times_and_edge_features_keeps_flat_batches():
    edges = {"edge_index": torch.tensor([[2, 1], [0, 0]]), "edge_attr": torch.tensor([[0.5], [2.0]])}
    data = Data(x=torch.eye(3), time=torch.tensor([1700000060, 1700000000]), **edges)
    batch = first_batch(ft.Dataset.from_pyg(data, edge_attr="edge_attr", time_attr="time"), [0], [-1])
    (block,) = batch.blocks
    assert (batch.n_id.tolist(), batch.node_age.tolist()) == ([0, 1, 2], [0, 0, 0])
    assert (block.edge_attr.tolist(), block.edge_age.tolist()) == ([[2.0], [0.5]], [60, 0])


def test_fanouts_by_relation_are_read_from_a_config_file(tmp_path):
    (path := tmp_path / "run.yaml").write_text("fanouts:\n  cites: [3, -1]\n  writes: [0, 2]\n")
    assert SamplingConfig(**read_config_file(path, SamplingConfig)).fanouts == {"cites": (3, -1), "writes": (0, 2)}


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        (None, {"fanouts": {"cites": [2]}}, "no list for writes"),
        (None, {"fanouts": {"likes": [2]}}, "names the relation 'likes'"),
        (None, {"fanouts": {"cites": [2], "writes": [2, 2]}}, "equally long"),
        (None, {"freeze_at": 3}, "needs times"),
        (None, {"neighbours": "latest"}, "needs times"),
        (None, {"fuse": "mean"}, "do not fuse"),
        (None, {"weighted": True}, "needs edge weights"),
        ("both", {"labor": True}, "share none"),
        ("both", {"freeze_at": "2010-01-01"}, "times are numbers"),
    ],
)
def test_options_that_do_not_fit_the_graph_are_refused(times, options, cause):
    with pytest.raises(ft.InputError, match=cause):
        ft.Loader(typed_dataset(times=times), **options)
