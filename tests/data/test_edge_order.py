"""`original_e_id` leads from a sampled edge back to the user's own."""

import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data

import fast_trainer as ft
from fast_trainer import _native
from fast_trainer.data import _arrays, _edge_sorter
from tests.helpers import ROOT, partitioned, random_dataset

EDGES = np.random.default_rng(0).integers(0, 12, (80, 2))


def whole_block(dataset, **options):
    (batch,) = ft.Loader(dataset, np.arange(dataset.num_nodes), [-1], dataset.num_nodes, **options)
    return batch.blocks[0]


def assert_leads_back(dataset, edges, undirected=False):
    block, edges = whole_block(dataset), list(map(tuple, edges.tolist()))
    ids = np.array(dataset.ids_of(block.src_id), int)
    found, positions = list(map(tuple, ids[block.edge_index.numpy()].T.tolist())), block.original_e_id.tolist()
    assert block.original_e_id.dtype == torch.int64
    if undirected:
        assert positions == [[set(edge) for edge in edges].index(set(edge)) for edge in found]
    else:
        assert [edges[position] for position in positions] == found
        assert len(set(positions)) == len(positions)


def from_pyg():
    return ft.Dataset.from_pyg(Data(edge_index=torch.tensor(EDGES.T), num_nodes=12))


def test_a_block_picks_the_users_own_weights():
    dataset = ft.Dataset.from_pyg(Data(edge_index=torch.tensor([[0, 1, 2], [3, 2, 1]]), num_nodes=4))
    (batch,) = ft.Loader(dataset, [3], [-1])
    for block in (batch.blocks[0], batch.to("cpu").blocks[0], pickle.loads(pickle.dumps(batch)).blocks[0]):
        assert torch.tensor([10, 20, 30])[block.original_e_id].tolist() == [10]


@pytest.mark.parametrize("source", ["pyg", "csr"])
def test_the_order_survives_saving_and_partitioning(tmp_path, source):
    dataset, edges = from_pyg(), EDGES
    if source == "csr":
        dataset = ft.Dataset.from_csr(dataset.indptr, dataset.indices)
        edges = EDGES[np.argsort(EDGES[:, 1], kind="stable")]
    dataset.save(tmp_path / "saved")
    opened = ft.Dataset.open(tmp_path / "saved")
    parts = partitioned(opened, tmp_path / "parts", 3, strategy="random")
    for each in (dataset, opened, parts, partitioned(parts, tmp_path / "again", 2, strategy="random")):
        assert_leads_back(each, edges)


@pytest.mark.parametrize("flags", [(), ("--undirected",), ("--undirected", "--weight-column", "w")])
@pytest.mark.parametrize("in_memory", [7, 1000])
def test_positions_are_the_rows_of_a_table_with_dropped_rows(cli, tmp_path, flags, in_memory):
    (tmp_path / "edges.csv").write_text("source,target,w\n" + "".join(f"{u},{v},1\n" for u, v in EDGES))
    (tmp_path / "nodes.csv").write_text("id\n" + "".join(f"{node}\n" for node in range(9, -1, -1)))
    flags = ("--nodes", tmp_path / "nodes.csv", "--dangling", "drop", *flags)
    with mock.patch.object(_edge_sorter, "_EDGES_IN_MEMORY", in_memory), mock.patch.object(_arrays, "CHUNK_BYTES", 80):
        cli("import", tmp_path / "edges.csv", *flags, "--out", tmp_path / "data")
    assert_leads_back(ft.Dataset.open(tmp_path / "data"), EDGES, "--undirected" in flags)


def test_positions_are_those_of_imported_arrays(cli, tmp_path):
    matrix = scipy.sparse.csr_matrix((np.ones(len(EDGES)), EDGES.T))
    scipy.sparse.save_npz(tmp_path / "csr.npz", matrix)
    np.savez(tmp_path / "listed.npz", edge_index=EDGES.T)
    data = Data(edge_index=torch.tensor(EDGES.T), num_nodes=12)
    sources = {tmp_path / "csr.npz": np.stack(matrix.nonzero(), 1), tmp_path / "listed.npz": EDGES, "pyg:Any": EDGES}
    for source, edges in sources.items():
        with mock.patch("fast_trainer.importers._pyg._load", return_value=data):
            cli("import", source, "--out", tmp_path / "data", "--overwrite")
        assert_leads_back(ft.Dataset.open(tmp_path / "data"), edges)


def test_a_released_dataset_has_no_order(tmp_path):
    released = ft.Dataset.open(ROOT / "tests/fixtures/version-1/weighted")
    for dataset in (released, partitioned(released, tmp_path / "parts", 2, strategy="random")):
        block = whole_block(dataset)
        assert block.original_e_id is pickle.loads(pickle.dumps(block)).original_e_id is None


def test_the_gpu_sampler_gives_the_same_positions(kernel_device):
    for dataset in (from_pyg(), random_dataset(12)):
        on_device = whole_block(dataset, sampler="cuda", device=kernel_device).original_e_id
        assert on_device.dtype == torch.int64
        assert on_device.tolist() == whole_block(dataset).original_e_id.tolist()


@pytest.mark.parametrize(("targets", "sources"), [(1, 1), (1, 2**32), (2**32, 1), (2**32, 2**32), (50, 3), (900, 900)])
@pytest.mark.parametrize("skew", [1, 12])
def test_the_radix_sort_equals_a_stable_sort(targets, sources, skew):
    high, low = (np.random.default_rng(0).random((2, 60_000)) ** skew * [[targets], [sources]]).astype(np.uint64)
    keys, values = (high + np.uint64(min(1000, 2**32 - targets))) << 32 | low, np.arange(len(low))
    out = np.empty_like(keys), np.empty_like(values)
    _native.sort_by_key(list(zip(np.split(keys, [0, 999]), np.split(values, [0, 999]), strict=True)), *out)
    assert np.array_equal(out[1], np.argsort(keys, kind="stable")) and np.array_equal(out[0], np.sort(keys))
