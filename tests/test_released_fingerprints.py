"""The same data must keep the fingerprint that release 0.1.0 gave it, or its runs would be refused as "other data".

An opened dataset only reads its fingerprint. These tests make the package compute it again, through the public API.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import fast_trainer as ft

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"

INDPTR = np.array([0, 2, 2, 5, 6, 8, 9, 11, 12, 14, 15])
INDICES = np.array([1, 2, 0, 2, 9, 4, 3, 3, 8, 5, 7, 0, 6, 1, 4])
WEIGHTS = np.arange(15, dtype=np.float32) / 4
X = np.arange(30, dtype=np.float32).reshape(10, 3) / 8
Y = np.array([0, 1, 2, 0, 1, 2, 0, -1, 2, 1])
SPLITS = {"train": [0, 1, 2, 3, 4], "valid": [5, 6], "test": [8, 9]}


def from_csr(indices=INDICES, **arrays):
    return ft.Dataset.from_csr(INDPTR, indices, **arrays)


def from_pyg(**attributes):
    edge_index = torch.tensor(np.stack([INDICES, np.repeat(np.arange(10), np.diff(INDPTR))])).flip(1)
    tensors = {name: torch.tensor(values) for name, values in attributes.items()}
    return ft.Dataset.from_pyg(Data(edge_index=edge_index, num_nodes=10, **tensors))


IN_MEMORY = {
    "edges only": lambda: from_csr(),
    "int32 indices": lambda: from_csr(INDICES.astype(np.int32)),
    "weights": lambda: from_csr(edge_weight=WEIGHTS),
    "features": lambda: from_csr(x=X),
    "float16 features": lambda: from_csr(x=X.astype(np.float16)),
    "bfloat16 features": lambda: from_csr(x=torch.tensor(X).bfloat16()),
    "labels": lambda: from_csr(y=Y, splits=SPLITS),
    "random split": lambda: from_csr(x=X, y=Y),
    "binary": lambda: from_csr(x=X, y=np.arange(10) % 2, splits=SPLITS),
    "multilabel": lambda: from_csr(x=X, y=np.arange(30).reshape(10, 3) % 2, splits=SPLITS),
    "regression": lambda: from_csr(x=X, y=X[:, 1], splits=SPLITS),
    "everything": lambda: from_csr(x=X, y=Y, splits=SPLITS, edge_weight=WEIGHTS),
    "pyg, edges only": lambda: from_pyg(),
    "pyg, everything": lambda: from_pyg(
        x=X, y=Y, edge_weight=WEIGHTS, train_mask=np.arange(10) < 6, val_mask=np.arange(10) > 7
    ),
}


@pytest.fixture(scope="module")
def released():
    return json.loads((VERSION_1 / "expected" / "fingerprints.json").read_text())


def fingerprint_in(file):
    return json.loads(file.read_text())["fingerprint"]


@pytest.mark.parametrize("case", IN_MEMORY)
def test_a_dataset_in_memory_is_saved_with_the_released_fingerprint(released, tmp_path, case):
    IN_MEMORY[case]().save(tmp_path / "saved")
    assert fingerprint_in(tmp_path / "saved" / "dataset.json") == released[case]


@pytest.mark.parametrize("case", ["labels", "everything", "pyg, everything"])
def test_a_run_on_an_unsaved_dataset_records_the_released_fingerprint(released, tmp_path, case):
    config = ft.TrainConfig(hidden=4, fanouts=[2], epochs=1, device="cpu", progress=False)
    ft.Trainer(IN_MEMORY[case](), None, config, tmp_path / "run").fit()
    assert fingerprint_in(tmp_path / "run" / "run.json") == released[case]


@pytest.mark.parametrize("folder", ["parts", "subgraphs", "weighted"])
def test_a_released_dataset_saved_again_keeps_its_fingerprint(cli, tmp_path, folder):
    original = shutil.copytree(VERSION_1 / folder, tmp_path / "original")
    ft.Dataset.open(original).save(tmp_path / "again")
    described = json.loads(cli("info", tmp_path / "again", "--json"))
    assert described["fingerprint"] == fingerprint_in(VERSION_1 / folder / "dataset.json")
