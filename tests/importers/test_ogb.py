import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fast_trainer as ft
from tests.helpers import all_features, stored_edges
from tests.importers.ogb_folders import write_ogb_folder


@pytest.mark.parametrize("binary", [False, True])
def test_both_layouts_import_with_a_hint_about_direction(cli, tmp_path, binary):
    source = write_ogb_folder(tmp_path / "mine", binary)
    printed = cli("import", source, "--out", tmp_path / "d")
    assert "2 nodes have no in-edges" in printed
    assert "--undirected" in printed
    dataset = ft.Dataset.open(tmp_path / "d")
    assert stored_edges(dataset) == [(0, 1), (3, 1), (1, 2)]
    assert all_features(dataset).tolist() == [[0.5, 1], [2, 3], [4, 5], [6, 7]]
    assert dataset.y.tolist() == [0, 2, 1, -1]
    assert {name: ids.tolist() for name, ids in dataset.splits.items()} == {
        "train": [0],
        "valid": [1],
        "test": [2],
    }

    assert "--undirected" not in cli("import", source, "--out", tmp_path / "u", "--undirected")
    assert ft.Dataset.open(tmp_path / "u").num_edges == 6


def test_proteins_gets_reverse_edges_and_features_from_its_edges(cli, tmp_path):
    changes = {"node-feat": None, "edge-feat": [[1.0], [2.0], [6.0]], "node-label": [[0, 1]] * 4}
    cli(
        "import",
        write_ogb_folder(tmp_path / "ogbn_proteins", split="species", **changes),
        "--out",
        tmp_path / "d",
    )
    dataset = ft.Dataset.open(tmp_path / "d")
    assert (dataset.num_edges, dataset.task) == (6, "multilabel")
    assert all_features(dataset).tolist() == [[1], [3], [2], [6]]


def test_several_splits_need_a_choice(cli, tmp_path):
    source = write_ogb_folder(tmp_path / "mine")
    shutil.copytree(source / "split" / "time", source / "split" / "other")
    assert "--split-name" in cli.refuses("import", source, "--out", tmp_path / "d")
    assert "'other'" in cli("import", source, "--out", tmp_path / "d", "--split-name", "other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge": [[0, 1], [1, 4], [3, 1]]}, "edge.csv.gz names node 4"),
        ({"edge": [[0, 1], [1, "x"], [3, 1]]}, "edge.csv.gz could not be read"),
        ({"edge": [[0, 1]]}, "has 1 edges, but"),
        ({"node-feat": [[1], [2]]}, "each of the 4 nodes"),
        ({"node-feat": [[1], [np.nan], [3], [4]]}, "row 1, column 0"),
        ({"num-node-list": [[2], [2]]}, "one graph"),
        ({"num-node-list": [[4 * 10**9]]}, "each of the 4000000000 nodes"),
        ({"num-node-list": None}, "num-node-list.csv.gz is missing"),
    ],
)
def test_inconsistent_raw_files_are_named_and_leave_nothing(cli, tmp_path, changes, message):
    source = write_ogb_folder(tmp_path / "mine", **changes)
    assert message in cli.refuses("import", source, "--out", tmp_path / "d")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(("binary", "name"), [(False, "node-feat.csv.gz"), (True, "data.npz")])
def test_a_truncated_raw_file_is_named(cli, tmp_path, binary, name):
    source = write_ogb_folder(tmp_path / "mine", binary)
    os.truncate(source / "raw" / name, (source / "raw" / name).stat().st_size - 12)
    assert name in cli.refuses("import", source, "--out", tmp_path / "d")


@pytest.mark.slow
@pytest.mark.parametrize("binary", [False, True])
def test_importing_needs_no_prompt_no_network_and_no_unpickling(tmp_path, binary):
    write_ogb_folder(tmp_path / "ogbn_arxiv", binary)
    script = """
import os, sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "builtins.input", "pickle.find_class"):
        print("forbidden:", event, arguments, file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(guard)
os.close(0)
from fast_trainer.cli._main import main
for _ in range(2):
    assert main("import ogb:ogbn-arxiv --root . --out d --overwrite".split()) == 0
    assert main("info d".split()) == 0
for _ in range(2):
    assert main("train d --out run --epochs 1 --resume".split()) == 0
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_pickled_arrays_are_refused(cli, tmp_path):
    source = write_ogb_folder(tmp_path / "mine", binary=True)
    np.savez(source / "raw" / "node-label.npz", node_label=np.array([{}, {}, {}, {}]))
    assert "pickled" in cli.refuses("import", source, "--out", tmp_path / "d")
