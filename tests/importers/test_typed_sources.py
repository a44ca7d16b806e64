"""Typed graphs in OGB's layouts and from PyG's data set classes."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.datasets

import fast_trainer as ft
from fast_trainer.data._dataset import data_of, fingerprint_of
from tests.typed_graphs import FORWARD, edge_index_of, hetero_data

SPLITS = {"train": [0, 5, 2], "valid": [1], "test": [3, 4]}


def write_table(path, rows, header=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(f"{path}.csv.gz", header=header, index=False)


def write_text_layout(folder):
    given, raw = hetero_data(times="nodes", edge_features=True), folder / "raw"
    write_table(raw / "num-node-dict", [given.num_nodes_dict], header=True)
    write_table(raw / "triplet-type-list", FORWARD)
    write_table(raw / "nodetype-has-label", [{name: name == "paper" for name in given.node_types}], header=True)
    for key in FORWARD:
        write_table(raw / "relations" / "___".join(key) / "edge", given[key].edge_index.T.numpy())
        write_table(raw / "relations" / "___".join(key) / "num-edge-list", [given[key].num_edges])
    write_table(raw / "relations" / "paper___cites___paper" / "edge-feat", given["cites"].edge_attr.numpy())
    for name in ("author", "paper"):
        write_table(raw / "node-feat" / name / "node-feat", given[name].x.numpy())
    write_table(raw / "node-feat" / "paper" / "node_year", given["paper"].time.numpy())
    write_table(raw / "node-label" / "paper" / "node-label", given["paper"].y.numpy())
    write_table(folder / "split" / "time" / "nodetype-has-split", [{"author": False, "paper": True}], header=True)
    for name, ids in SPLITS.items():
        write_table(folder / "split" / "time" / "paper" / name, ids)
    return folder


@pytest.fixture
def ogb_io(monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # Otherwise ogb asks PyPI for its latest version.
    return pytest.importorskip("ogb.io")


def test_both_layouts_hold_what_ogb_reads(cli, tmp_path, ogb_io):
    from ogb.io import read_graph_raw

    raw = write_text_layout(tmp_path / "text") / "raw"
    (graph,), labels = read_graph_raw.read_csv_heterograph_raw(raw), read_graph_raw.read_node_label_hetero(raw)
    splits = dict(zip(SPLITS, read_graph_raw.read_nodesplitidx_split_hetero(raw.parent / "split/time"), strict=True))
    saver = ogb_io.DatasetSaver("ogbn-binary", is_hetero=True, version=1, root=str(tmp_path / "saved"))
    saver.save_graph_list([graph | {"edge_feat_dict": None}])
    saver.save_target_labels(labels)
    saver.save_split(splits, "time")

    cli("import", tmp_path / "text", "--out", tmp_path / "a")
    cli("import", saver.dataset_dir, "--out", tmp_path / "b")
    dataset = ft.Dataset.open(tmp_path / "a")
    assert fingerprint_of(dataset) == fingerprint_of(ft.Dataset.open(tmp_path / "b"))
    data = data_of(dataset)
    assert dataset.node_types == graph["num_nodes_dict"] and len(dataset.edge_types) == 6
    for (source, name, target), edge_index in graph["edge_index_dict"].items():
        assert np.array_equal(edge_index_of(data.edge_sets[source, name, target]), edge_index)
        assert np.array_equal(edge_index_of(data.edge_sets[target, f"rev_{name}", source]), edge_index[::-1])
    for name, rows in graph["node_feat_dict"].items():
        assert np.array_equal(dataset.features(np.arange(len(rows)), type=name), rows)
    assert np.array_equal(dataset.y, labels["paper"][:, 0])
    assert {name: ids.tolist() for name, ids in dataset.splits.items()} == SPLITS
    assert data.clock is None and all(edges.features is None for edges in data.edge_sets.values())


def test_ogbn_mag_is_unpacked_from_its_archive(cli, tmp_path):
    write_text_layout(tmp_path / "packed" / "mag")
    shutil.make_archive(tmp_path / "root" / "mag", "zip", tmp_path / "packed")
    cli("import", "ogb:ogbn-mag", "--root", tmp_path / "root", "--out", tmp_path / "d", "--undirected")
    names = [name for _, name, _ in ft.Dataset.open(tmp_path / "d").edge_types]
    assert names == ["works_at", "writes", "cites", "rev_works_at", "rev_writes"]


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("relations/author___works_at___place/edge", [[0, 7]] * 60, "names place 7, but those run from 0 to 6"),
        ("relations/author___works_at___place/edge", [[0, 1]], "has 1 edges, but"),
        ("relations/author___writes___paper/edge", None, "author___writes___paper/edge.csv.gz is missing"),
        ("triplet-type-list", [["author", "reads", "book"]], "its node types are"),
        ("num-node-dict", [["author"], ["many"]], "a row of node types"),
        ("node-feat/author/node-feat", [[1.0]], "each of the 45 nodes"),
        ("node-label/paper/node-label", None, "node-label.csv.gz is missing"),
    ],
)
def test_a_damaged_file_is_named(cli, tmp_path, file, rows, message):
    path = write_text_layout(tmp_path / "mine") / "raw" / file
    path.with_suffix(".csv.gz").unlink()
    if rows is not None:
        write_table(path, rows)
    assert message in cli.refuses("import", tmp_path / "mine", "--out", tmp_path / "d")


@pytest.mark.parametrize("flags", [[], ["--undirected"]])
def test_a_pyg_class_may_hold_a_typed_graph(cli, tmp_path, monkeypatch, flags):
    given = hetero_data()
    del given["rev_works_at"]
    monkeypatch.setattr(torch_geometric.datasets, "DBLP", lambda root: [given])
    cli("import", "pyg:DBLP", "--root", tmp_path / "root", "--out", tmp_path / "d", *flags)
    dataset = ft.Dataset.open(tmp_path / "d")
    assert dataset.edge_types == given.edge_types + [("place", "rev_works_at", "author")] * len(flags)
    assert np.array_equal(edge_index_of(data_of(dataset).edge_sets[FORWARD[0]]), given["writes"].edge_index)
    assert np.array_equal(dataset.features(torch.arange(45), type="author"), given["author"].x)
    assert np.array_equal(dataset.splits["test"], np.flatnonzero(given["paper"].test_mask))


def test_gaps_are_filled_in_every_type(cli, tmp_path):
    rows = np.arange(90.0).reshape(45, 2)
    rows[0, 1] = np.nan
    write_table(write_text_layout(tmp_path / "mine") / "raw" / "node-feat" / "author" / "node-feat", rows)
    cli("import", tmp_path / "mine", "--out", tmp_path / "d", "--fill-missing", "mean")
    dataset = ft.Dataset.open(tmp_path / "d")
    assert dataset.features([0], type="author").tolist() == [[0, 46]]
    assert np.array_equal(dataset.features(np.arange(60), type="paper"), hetero_data()["paper"].x)
