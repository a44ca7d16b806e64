import csv
import shutil
from itertools import pairwise

import numpy as np
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

import fast_trainer as ft
from fast_trainer.training.inference import _layerwise
from tests.helpers import ROOT, all_features, random_dataset, read_summary, stored_edges
from tests.models.full_graph import full_graph_outputs

EXAMPLE = ROOT / "datasets" / "example"
QUICK = ("--epochs", 3, "--fanouts", "3,3", "--hidden", 8)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(cli, *flags):
    cli("predict", "run", "--out", "out.parquet", "--overwrite", *flags)
    return pyarrow.parquet.read_table("out.parquet").to_pydict()


def scores_of(table):
    return np.column_stack([values for name, values in table.items() if name.startswith("score_")])


def write_rows(name, rows):
    with open(name, "w", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows(rows)


def read_rows(name):
    with open(name, newline="") as file:  # noqa: PTH123
        return list(csv.reader(file))


def train_on(cli, ids, labels, *flags, splits=("train", "train", "valid", "train", "test")):
    write_rows("edges.csv", [("source", "target"), *pairwise(ids)])
    write_rows("nodes.csv", [("id", "x", "label", "split"), *zip(ids, range(9), labels, splits, strict=False)])
    cli("import", "edges.csv", "--nodes", "nodes.csv", "--label-column", "label", "--out", "data", *flags)
    cli("train", "data", "--out", "run", *QUICK)


def test_ids_and_labels_come_back_as_written(cli, tmp_path):
    ids = ["007", "7", "NA", "null", "12345678901234567890"]
    train_on(cli, ids, [0, 2, 0, "", 5])
    table = predicted(cli)
    assert (list(table), table["id"]) == (["id", "prediction", "score_0", "score_2", "score_5"], ids)
    assert table["prediction"] == [["0", "2", "5"][best] for best in scores_of(table).argmax(axis=1)]
    assert predicted(cli, "--split", "Test")["id"] == ids[4:]
    assert read_summary(tmp_path / "run")["test"]["count"] == 1


def test_formulas_stay_text_in_csv_and_exact_in_parquet(cli):
    ids = ["=1+1", "@SUM(A1)", "-5", "+cmd|x", 'say "a,b"']
    train_on(cli, ids, ["=A1", "-x", "=A1", "-x", "=A1"])
    cli("predict", "run", "--out", "out.csv")
    _, *rows = read_rows("out.csv")
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(A1)", "-5", "'+cmd|x", 'say "a,b"']
    exact = predicted(cli)
    assert (exact["id"], [f"'{label}" for label in exact["prediction"]]) == (ids, [row[1] for row in rows])


def test_regression_predictions_are_in_the_users_units(cli, tmp_path):
    train_on(cli, list("abcde"), [1000.5, 1010, 1020, 1030, 1040])
    error = abs(predicted(cli)["prediction"][4] - 1040)
    assert error == pytest.approx(read_summary(tmp_path / "run")["test"]["mae"], abs=1e-3)
    assert error < 100


def test_multilabel_predictions_list_the_labels(cli):
    train_on(cli, list("abcde"), ["p;q", "q", "p", "p;q", "q"], "--task", "multilabel")
    table = predicted(cli)
    assert table["prediction"] == [";".join(np.array(["p", "q"])[row > 0.5]) for row in scores_of(table)]


@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "gin", "jknet", "sage-res-inception"])
def test_layerwise_inference_equals_the_full_graph(cli, tmp_path, monkeypatch, name):
    monkeypatch.setattr(_layerwise, "_STEP_BYTES", 50 << 10)
    dataset = random_dataset(60, degree=3, seed=6)
    dataset.save("data")
    cli("train", "data", "--out", "run", *QUICK, "--model", name, "--test-inference", "layerwise")
    model = ft.build_model(name, 8, 8, 3, 2).eval()
    model.load_state_dict(load_file("run/model.safetensors"))
    x, edge_index = torch.from_numpy(all_features(dataset)), torch.tensor(stored_edges(dataset)).T
    expected = full_graph_outputs(name, model, x, edge_index).softmax(dim=1).detach().numpy()

    np.testing.assert_allclose(scores_of(predicted(cli, "--embeddings", "exact.npy")), expected, atol=1e-5)
    test = dataset.splits["test"]
    table = predicted(cli, "--split", "test", "--fanouts", "-1,-1", "--embeddings", "sampled.npy")
    np.testing.assert_allclose(np.load("sampled.npy"), np.load("exact.npy")[test], atol=1e-5)
    assert (table["id"], np.load("exact.npy").shape) == (test.tolist(), (60, 8))
    loss = -np.log(expected[test, dataset.y[test]]).mean()
    assert read_summary(tmp_path / "run")["test"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert not list(tmp_path.rglob(".*"))


def test_sampled_predictions_reproduce_the_runs_test_in_any_batches(cli, tiny, tmp_path):
    cli("train", tiny, "--out", "run", *QUICK, "--trials", 2)
    table, summary = predicted(cli, "--split", "test", "--batch-size", 7), read_summary(tmp_path / "run")
    loss = -np.log(scores_of(table)[np.arange(400), ft.Dataset.open(tiny).y[table["id"]]]).mean()
    assert loss == pytest.approx(summary["trials"][summary["best_trial"] - 1]["test"]["loss"], abs=1e-5)


@pytest.mark.parametrize("inference", ["sampled", "layerwise"])
def test_another_dataset_is_scored_with_the_training_encodings(cli, inference):
    importing = ("import", EXAMPLE / "edges.csv", "--undirected", "--nodes")
    cli(*importing, EXAMPLE / "nodes.csv", "--label-column", "segment", "--out", "data")
    cli("train", "data", "--out", "run", *QUICK)
    expected = scores_of(predicted(cli, "--inference", inference))

    # Other means and categories, the columns in another order, and no labels.
    header, *rows = read_rows(EXAMPLE / "nodes.csv")
    rows.append(["new", 900, 1e4, "east", "true", ""])
    write_rows("other.csv", [[row[i] for i in (3, 2, 0, 4, 1)] for row in [list(map(str.upper, header)), *rows]])
    cli(*importing, "other.csv", "--out", "other")
    table = predicted(cli, "--dataset", "other", "--inference", inference)
    assert (table["id"][-1], "'east'" in cli.warnings) == ("new", True)
    np.testing.assert_allclose(scores_of(table)[:-1], expected, atol=1e-5)

    cli(*importing, "other.csv", "--ignore-columns", "orders", "--out", "lacking")
    assert "column 'orders'" in cli.refuses("predict", "run", "--dataset", "lacking", "--out", "x.csv")


def test_subgraphs_are_predicted_by_any_model_but_not_layerwise(cli, tmp_path):
    (tmp_path / "edge_list.txt").write_text("0 1\n1 2\n2 3\n")
    (tmp_path / "subgraphs.pth").write_text("0-1\tA\ttrain\n0-3\tB\ttrain\n1-2\tA\ttrain\n1-3\tB\ttest\n")
    cli("import", ".", "--out", "data")
    # Long enough for the readout's running statistics to catch up with the weights.
    cli("train", "data", "--out", "run", "--model=gcn", "--epochs=100", "--batch-size=3", "--hidden=8", "--lr=0.03")
    table = predicted(cli, "--embeddings", "e.npy", "--batch-size", 1)
    assert (table["id"], table["prediction"][:3], np.load("e.npy").shape) == ([0, 1, 2, 3], list("ABA"), (4, 8))
    assert "layer-wise" in cli.refuses("predict", "run", "--out", "x.csv", "--inference", "layerwise")


def test_a_users_ready_made_model_is_found_again(cli, tiny, tmp_path):
    (tmp_path / "net.py").write_text("""
import torch
class Net(torch.nn.Module):
    def __init__(self, in_channels, hidden_channels, out_channels, num_layers):
        super().__init__()
        self.first = torch.nn.Linear(in_channels, hidden_channels)
        self.second = torch.nn.Linear(hidden_channels, out_channels)
    def forward(self, x, blocks):
        return self.second(self.first(x[: blocks[-1].num_dst]))
""")
    model, dataset = ft.build_model("net.py:Net", 32, 5, 4, 1), ft.Dataset.open(tiny)
    ft.Trainer(dataset, model, ft.TrainConfig(fanouts=[2], epochs=1, device="cpu"), out="run").fit()
    expected = model.second(model.first(torch.from_numpy(all_features(dataset)))).softmax(1).detach()
    np.testing.assert_allclose(scores_of(predicted(cli)), expected, atol=1e-5)
    assert "layer(i, x, block)" in cli.refuses("predict", "run", "--out", "x.csv", "--inference", "layerwise")
    shutil.move("net.py", "moved.py")
    assert "--model" in cli.refuses("predict", "run", "--out", "x.csv")
    np.testing.assert_allclose(scores_of(predicted(cli, "--model", "moved.py:Net")), expected, atol=1e-5)


def test_bad_requests_are_explained_and_write_nothing(cli, tiny, tmp_path):
    random_dataset().save("data")
    cli("train", "data", "--out", "run", *QUICK)
    (tmp_path / "mine.csv").write_text("mine")
    assert "--overwrite" in cli.refuses("predict", "run", "--out", "mine.csv")
    assert ".csv or .parquet" in cli.refuses("predict", "run", "--out", "x.xlsx")
    assert "not a run folder" in cli.refuses("predict", "data", "--out", "x.csv")
    assert "no split 'x'" in cli.refuses("predict", "run", "--out", "x.csv", "--split", "x")
    assert "8 features, but the dataset has 32" in cli.refuses("predict", "run", "--out", "x.csv", "--dataset", tiny)
    random_dataset(seed=1).save("data", overwrite=True)
    assert "has changed" in cli.refuses("predict", "run", "--out", "x.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "mine.csv", "run"]
