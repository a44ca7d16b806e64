import json

import numpy as np
import pytest
import torch

import fast_trainer as ft
from tests.helpers import all_features, named_labels, node_ids, shared_data, stored_edges

X = [[1, 0], [0, 2], [3, 0]]
CSR = {"indptr": [0, 1, 2, 2], "indices": [1, 2], "data": [1, 1], "shape": [3, 3]}
SPARSE_X = {"indptr": [0, 1, 2, 3], "indices": [0, 1, 0], "data": [1, 2, 3], "shape": [3, 2]}


def prefixed(prefix, arrays):
    return {prefix + name: values for name, values in arrays.items()}


def npz(folder, arrays):
    np.savez(folder / "graph.npz", **arrays)
    return folder / "graph.npz"


@pytest.mark.parametrize(
    "arrays",
    [
        prefixed("adj_", CSR) | prefixed("attr_", SPARSE_X) | {"labels": [0, 2, 5], "metadata": np.array({})},
        prefixed("adj_matrix.", CSR) | {"attr_matrix": X, "labels": ["0", "2", "5"]},
        {"edges": [[0, 1], [1, 2]], "node_features": X, "node_labels": [0, 2, 5]},
        {"edge_index": [[0, 1], [1, 2]], "x": X, "y": [[0], [2], [5]]},
    ],
)
def test_npz_dialects(importer, tmp_path, arrays):
    dataset = importer(npz(tmp_path, arrays))
    assert (stored_edges(dataset), all_features(dataset).tolist()) == ([(0, 1), (1, 2)], X)
    assert (named_labels(dataset), dataset.num_classes) == (["0", "2", "5"], 3)


def test_npz_masks_become_splits_and_must_not_overlap(importer, tmp_path):
    assert importer(npz(tmp_path, {"edges": [[0, 2]], "train_idx": [[0], [2]]})).splits["train"].tolist() == [0, 2]
    arrays = {"edges": [[0, 1]], "y": [0, 1, 0], "train_masks": [[1, 0, 0], [0, 0, 1]], "test_mask": [0, 0, 1]}
    assert importer(npz(tmp_path, arrays)).splits["train"].tolist() == [0]
    assert "train and test share 1" in importer.refuses(npz(tmp_path, arrays), "--split-name", 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "has no edges"),
        ({"edges": [[0, 3]], "x": X}, "names node 3"),
        ({"edges": [[0, 10**9]]}, "ids and not positions"),
        ({"edges": [[0, 1]], "y": np.array([{}, {}])}, "pickled"),
        (prefixed("adj_", CSR | {"indices": [1, 7]}), "outside its 3 columns"),
        (prefixed("adj_", CSR | {"indptr": [0, 2, 1, 2]}), "must not decrease"),
    ],
)
def test_a_bad_npz_is_explained(importer, tmp_path, arrays, message):
    assert message in importer.refuses(npz(tmp_path, arrays))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_salient_folder_and_no_unsafe_unpickling(importer, tmp_path):
    folder = tmp_path / "salient"
    folder.mkdir()
    for name, values in {"rowptr": [0, 1, 2, 2], "col": [1, 2], "y": [1, -1, 0]}.items():
        torch.save(torch.tensor(values), folder / f"{name}.pt")
    torch.save(torch.tensor(X).half(), folder / "x.pt")
    torch.save({"train": torch.tensor([0]), "test": torch.tensor([2])}, folder / "split_idx.pt")
    dataset = importer(folder)
    assert (stored_edges(dataset), all_features(dataset).tolist()) == ([(1, 0), (2, 1)], X)
    assert (dataset.y.tolist(), dataset._data.nodes.features.dtype) == ([1, -1, 0], "float16")
    torch.save(Trap(tmp_path / "sprung"), folder / "y.pt")
    assert "not unpickled" in importer.refuses(folder)
    assert not (tmp_path / "sprung").exists()


def members(dataset):
    subgraphs, ids = dataset._data.examples.members, node_ids(dataset)
    return [[ids[node] for node in subgraphs.take(np.array([i])).values] for i in range(len(subgraphs))]


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content)
    return folder


def test_a_subgnn_folder(importer, tmp_path):
    files = {"edge_list.txt": "0 1\n1 2\n", "subgraphs.pth": "2-0\tA-B\ttrain\n9-1-1\tB\tval\n"}
    dataset = importer(write_files(tmp_path / "subgnn", files))
    assert (members(dataset), dataset.num_edges) == ([["0", "2"], ["1", "9"]], 4)
    assert (dataset.task, dataset.y.tolist(), dataset.splits["valid"].tolist()) == ("multilabel", [[1, 1], [0, 1]], [1])


def test_an_elliptic2_folder(importer, tmp_path):
    files = {
        "background_nodes.csv": "clId,feat#1\n30,1\n10,2\n20,3\n",
        "background_edges.csv": "clId1,clId2,txId\n10,20,7\n30,20,8\n",
        "nodes.csv": "clId,ccId\n20,5\n30,4\n10,5\n",
        "connected_components.csv": "ccId,ccLabel\n5,suspicious\n4,licit\n",
    }
    dataset = importer(write_files(tmp_path / "elliptic2", files))
    assert (members(dataset), named_labels(dataset)) == ([["10", "20"], ["30"]], ["suspicious", "licit"])
    assert (stored_edges(dataset), dataset.in_channels) == ([(0, 2), (1, 2)], 2)
    folder = write_files(tmp_path / "elliptic2", {"nodes.csv": "clId,ccId\n20,5\n99,4\n"})
    assert "nodes.csv, line 3, '99'" in importer.refuses(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "arguments", "counts"),
    [
        (
            "facebook",
            "facebook_edges.csv --nodes facebook_target.csv --label-column page_type --features facebook.json",
            (22_470, 170_823, 4714, 4),
        ),
        (
            "twitch_en",
            "ENGB_edges.csv --nodes ENGB_target.csv --id-column new_id --label-column mature --features ENGB.json",
            (7126, 35_324, 3170, 2),
        ),
        ("cora_linqs", "cora.cites --nodes cora.content.gz --label-column -1", (2708, 5278, 1433, 7)),
        ("lastfm_asia", "lastfm_asia_edges.csv --labels lastfm_asia_target.csv", (7624, 27_806, 0, 18)),
        ("amazon_photo", "amazon_electronics_photo.npz", (7650, 119_081, 745, 8)),
        ("minesweeper", "minesweeper.npz", (10_000, 39_402, 7, 2)),
        ("pcg", "edges_undir.csv --features features.csv --labels labels.csv", (3233, 37_351, 32, 15)),
        ("com_dblp", "dblp.csv.gz", (317_080, 1_049_866, 0, 0)),
    ],
)
def test_the_shared_graphs_import_as_they_are(cli, tmp_path, monkeypatch, folder, arguments, counts):
    monkeypatch.chdir(shared_data(folder))
    cli("import", *arguments.split(), "--undirected", "--out", tmp_path)
    facts = json.loads(cli("info", tmp_path, "--json"))
    pairs = (facts["num_edges"] - facts["num_loops"]) / 2
    assert (facts["num_nodes"], pairs, facts["num_features"], facts["num_classes"]) == counts
    assert ft.Dataset.open(tmp_path).in_channels > 0
