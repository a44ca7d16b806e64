"""SALIENT++'s partitioned folder and OGB's split_dict.pt."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.helpers import all_features, stored_edges
from tests.importers.ogb_folders import write_ogb_folder

X = torch.arange(10).reshape(5, 2).half()


def salient_folder(folder, offsets=(0, 3, 5), **changes):
    last = len(offsets) - 2
    files = {
        "rowptr": torch.tensor([0, 1, 2, 3, 4, 4]),
        "col": torch.tensor([1, 2, 3, 4]),
        "y": torch.tensor([0, 1, 0, 1, 0]),
        "num_parts": torch.tensor(last + 1),
        "part_offsets": torch.tensor(offsets),
        "split_idx": {},
        "split_idx_parts": {
            0: {"train": torch.tensor([2]), "valid": torch.tensor([0]), "test": torch.tensor([1])},
            last: {"train": torch.tensor([4]), "valid": torch.tensor([], dtype=torch.long), "test": torch.tensor([3])},
        },
        **{f"x{part}": X[offsets[part] : offsets[part + 1]].clone() for part in range(last + 1)},
    }
    folder.mkdir()
    for name, value in (files | changes).items():
        if value is not None:
            torch.save(value, folder / f"{name}.pt")
    return folder


def splits(dataset):
    return {name: nodes.tolist() for name, nodes in dataset.splits.items()}


@pytest.mark.parametrize("offsets", [(0, 3, 5), (0, 3, 3, 5)])
def test_a_partitioned_salient_folder_keeps_its_features_parts_and_splits(importer, cli, tmp_path, offsets):
    dataset = importer(salient_folder(tmp_path / "salient", offsets))
    assert (all_features(dataset).tolist(), dataset._data.book.offsets) == (X.tolist(), offsets)
    assert stored_edges(dataset) == [(1, 0), (2, 1), (3, 2), (4, 3)]
    assert splits(dataset) == {"train": [2, 4], "valid": [0], "test": [1, 3]}
    assert len(json.loads(cli("info", tmp_path / "out", "--json"))["parts"]) == len(offsets) - 1
    cli("train", tmp_path / "out", "--out", tmp_path / "run", "--epochs", 1, "--hidden", 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x1": None}, "x1.pt is missing"),
        ({"x1": X}, "a row for each of the 2 nodes"),
        ({"x1": X[:2, :1]}, "differ in width"),
        ({"part_offsets": None}, "part_offsets.pt is missing"),
        ({"part_offsets": torch.tensor([0, 3, 4])}, "must ascend from 0 to the number of nodes"),
        ({"num_parts": 3}, "num_parts.pt says 3"),
        ({"split_idx_parts": {1: {"train": torch.tensor([0])}}}, "lists node 0 for part 1"),
    ],
)
def test_an_inconsistent_partitioned_folder_is_explained(importer, tmp_path, changes, message):
    assert message in importer.refuses(salient_folder(tmp_path / "salient", **changes))


def ogb_folder(folder, saved, place="split/time"):
    shutil.rmtree(write_ogb_folder(folder) / "split")
    (folder / place).mkdir(parents=True)
    torch.save(saved, folder / place / "split_dict.pt")
    return folder


@pytest.mark.parametrize("place", ["split/time", "split"])
@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, lambda nodes: np.array(nodes, "i4")[:, None]])
def test_ogb_splits_come_from_a_split_dict(importer, tmp_path, kind, place):
    wanted = {"train": [2, 0], "valid": [], "test": [1]}
    saved = {name: kind(nodes) for name, nodes in wanted.items()}
    assert splits(importer(ogb_folder(tmp_path / "ogb", saved, place))) == wanted


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: np.array([value])])
def test_a_split_dict_runs_no_code(importer, tmp_path, wrap):
    folder = ogb_folder(tmp_path / "ogb", {"train": wrap(MakesAFile(tmp_path / "made"))})
    assert "not unpickled" in importer.refuses(folder)
    assert not (tmp_path / "made").exists()
