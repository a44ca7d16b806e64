"""A seed must give the batches that release 0.1.0 gave, or its interrupted runs would resume to other weights.

`fixtures/version-1/expected/batches.json` holds a digest of each field of an epoch's batches, as that release made
them. These tests use only the public API.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import fast_trainer as ft
from fast_trainer.pyg import NeighborLoader

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"

# Each case is a dataset folder and the loader's options.
LOADERS = {
    "plain": ("weighted", {}),
    "another seed": ("weighted", {"seed": 2**40 + 1}),
    "in order": ("weighted", {"shuffle": False, "drop_last": True}),
    "repeated seeds": ("weighted", {"seeds": [5, 47, 5, 0, 9, 9]}),
    "all neighbours": ("weighted", {"fanouts": [-1, -1]}),
    "three hops": ("weighted", {"fanouts": [4, 1, 2]}),
    "without features": ("weighted", {"features": False}),
    "replace": ("weighted", {"replace": True}),
    "labor": ("weighted", {"labor": True}),
    "weighted": ("weighted", {"weighted": True}),
    "weighted, replace": ("weighted", {"weighted": True, "replace": True}),
    "replay": ("weighted", {"replay": True}),
    "fuse mean": ("weighted", {"fuse": "mean"}),
    "fuse sum": ("weighted", {"fuse": "sum"}),
    "fuse weighted-sum": ("weighted", {"fuse": "weighted-sum"}),
    "fuse gcn": ("weighted", {"fuse": "gcn"}),
    "subgraphs": ("subgraphs", {}),
    "subgraphs, replace": ("subgraphs", {"replace": True}),
    "subgraphs, labor": ("subgraphs", {"labor": True}),
    "partitioned": ("parts", {}),
    "partitioned, fuse mean": ("parts", {"fuse": "mean"}),
}
ON_TWO_RANKS = ["plain", "subgraphs", "partitioned", "partitioned, fuse mean"]

SEED_TIMES = torch.arange(48) * 5 % 23 + 8
PYG_LOADERS = {
    "directional": {},
    "in order": {"shuffle": False},
    "masked seeds": {"input_nodes": torch.arange(48) % 3 == 0},
    "all neighbours": {"num_neighbors": [-1, -1]},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "induced": {"subgraph_type": "induced"},
    "disjoint": {"disjoint": True},
    "replace": {"replace": True},
    "weights": {"weight_attr": "edge_weight"},
    "weights, replace": {"weight_attr": "edge_weight", "replace": True},
    "node times, uniform": {"time_attr": "node_time"},
    "node times, last": {"time_attr": "node_time", "temporal_strategy": "last"},
    "node times, seed times": {"time_attr": "node_time", "input_time": SEED_TIMES},
    "edge times, uniform": {"time_attr": "edge_time", "input_time": SEED_TIMES},
    "edge times, last": {"time_attr": "edge_time", "input_time": SEED_TIMES, "temporal_strategy": "last"},
    "edge times, weights": {"time_attr": "edge_time", "input_time": SEED_TIMES, "weight_attr": "edge_weight"},
}


@pytest.fixture(scope="module")
def released():
    return json.loads((VERSION_1 / "expected" / "batches.json").read_text())


def digest(values):
    """A short hash of the types, shapes and contents of a list of tensors, numbers or Nones."""
    hashed = hashlib.sha256()
    for value in values:
        array = np.asarray([] if value is None else value)
        hashed.update(f"{value is None} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()[:12]


def new_loader(case, **more):
    folder, options = LOADERS[case]
    options = {"fanouts": [3, 2], "batch_size": 8, "seed": 7} | options | more
    return ft.Loader(ft.Dataset.open(VERSION_1 / folder), **options)


def epoch_digests(loader, case):
    """Digests of one pass, by field. Fused sums depend on rounding, so they give a number to compare loosely."""
    fields, checksum = defaultdict(list), 0.0
    for batch in loader:
        for name in ("n_id", "y", "seed_ptr", "batch_size", "global_batch_size"):
            fields[name].append(getattr(batch, name))
        # The subgraphs' features are computed from degrees, so their last bits may depend on the CPU.
        fields["x"].append(batch.x.half() if LOADERS[case][0] == "subgraphs" else batch.x)
        for block in batch.blocks:
            fields["indptr"].append(block.indptr)
            fields["size"].append(block.size)
            if block.aggregate is None:
                for name in ("indices", "e_id", "edge_weight"):
                    fields[name].append(getattr(block, name))
            else:
                values = block.aggregate.double().flatten()
                checksum += float(values.abs() @ torch.linspace(1, 2, len(values), dtype=torch.float64))
    return {name: digest(values) for name, values in fields.items()} | {"aggregate": checksum}


def two_epochs(case, **more):
    loader = new_loader(case, **more)
    return [epoch_digests(loader, case) for _ in range(2)]


def approximately(epochs):
    """Allows for rounding in the fused sums. Digests still compare exactly."""
    return [epoch | {"aggregate": pytest.approx(epoch["aggregate"], rel=1e-5)} for epoch in epochs]


@pytest.mark.parametrize("threads", [{"num_threads": 1, "prefetch": 0}, {"num_threads": 3}], ids=["serial", "threads"])
@pytest.mark.parametrize("case", LOADERS)
def test_the_loader_gives_the_released_batches_for_two_epochs(released, case, threads):
    assert two_epochs(case, **threads) == approximately(released["loader"][case])


@pytest.mark.parametrize("case", ["plain", "subgraphs", "partitioned"])
def test_set_epoch_gives_the_released_second_epoch(released, case):
    loader = new_loader(case)
    loader.set_epoch(1)
    assert [epoch_digests(loader, case)] == approximately(released["loader"][case][1:])


@pytest.mark.parametrize("case", ON_TWO_RANKS)
def test_each_of_two_ranks_gets_its_released_share(released, on_ranks, case):
    assert on_ranks(2, two_epochs, case) == [approximately(share) for share in released["two ranks"][case]]


def pyg_graph():
    """The graph of the dataset `weighted`, with its edges out of order and with times, some of which are equal."""
    dataset = ft.Dataset.open(VERSION_1 / "weighted")
    nodes, edges = torch.arange(dataset.num_nodes), torch.arange(dataset.num_edges)
    targets = nodes.repeat_interleave(torch.tensor(np.diff(dataset.indptr)))
    order = (edges * 101 % 1009).argsort()
    return Data(
        x=torch.tensor(dataset.features(nodes)),
        y=torch.tensor(dataset.y),
        edge_index=torch.stack([torch.tensor(dataset.indices).long(), targets])[:, order],
        edge_weight=(edges * 3 % 7) / 4,
        node_time=nodes * 11 % 29,
        edge_time=edges * 13 % 31,
    )


def two_pyg_epochs(case, num_workers=0):
    options = {"num_neighbors": [3, 2], "batch_size": 10, "shuffle": True} | PYG_LOADERS[case]
    loader, epochs = NeighborLoader(pyg_graph(), num_workers=num_workers, **options), []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        for _ in range(2):
            batches = list(loader)
            names = set(batches[0].keys())
            if case == "bidirectional":
                # PyG merges an edge with its reverse by an unstable sort, so either one's id may be kept.
                names -= {"e_id", "edge_weight", "edge_time"}
            epochs.append({name: digest(batch[name] for batch in batches) for name in sorted(names)})
    return epochs


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("case", PYG_LOADERS)
def test_the_pyg_loader_gives_the_released_batches_for_two_epochs(released, case, num_workers):
    assert two_pyg_epochs(case, num_workers) == released["pyg"][case]
