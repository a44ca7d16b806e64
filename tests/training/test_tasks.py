import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

import fast_trainer as ft
from fast_trainer.data._examples import SubgraphExamples
from fast_trainer.data._ragged import Ragged
from fast_trainer.training.objective._readout import SubgraphReadout
from fast_trainer.training.objective._tasks import Binary, Multiclass, Multilabel, Regression
from tests.helpers import all_features, random_dataset, read_summary, shared_data


def scored(task, outputs, y):
    return task.metrics(y.numpy(), task.for_metrics(outputs).numpy())


@pytest.fixture
def ogb_evaluator(monkeypatch):
    # Without this, importing ogb asks the network for its latest version.
    monkeypatch.setitem(sys.modules, "outdated", None)
    from ogb.nodeproppred import Evaluator

    torch.manual_seed(0)
    return Evaluator


def test_multiclass_metrics(ogb_evaluator):
    outputs, y = torch.randn(99, 5), torch.randint(5, (99,))
    predicted = outputs.argmax(1)
    accuracy = ogb_evaluator("ogbn-arxiv").eval({"y_true": y[:, None], "y_pred": predicted[:, None]})["acc"]
    expected = {"accuracy": accuracy, "micro_f1": metrics.f1_score(y, predicted, average="micro")}
    assert scored(Multiclass(5), outputs, y) == pytest.approx(expected)


def test_binary_metrics():
    outputs, y = torch.randn(99, 2).round(), torch.randint(2, (99,))
    predicted, odds = outputs.argmax(1), outputs[:, 1] - outputs[:, 0]
    assert scored(Binary(2), outputs, y) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predicted),
            "micro_f1": metrics.f1_score(y, predicted, average="micro"),
            "binary_f1": metrics.f1_score(y, predicted),
            "auroc": metrics.roc_auc_score(y, odds),
            "pr_auc": metrics.average_precision_score(y, odds),
        }
    )
    assert scored(Binary(2), outputs, torch.zeros_like(y))["auroc"] is None


def test_multilabel_metrics(ogb_evaluator):
    outputs, y = torch.randn(60, 112), torch.randint(2, (60, 112)).float()
    whole = scored(Multilabel(112), outputs, y)
    assert whole["micro_f1"] == pytest.approx(metrics.f1_score(y, outputs > 0, average="micro"))
    assert whole["pr_auc"] == pytest.approx(metrics.average_precision_score(y, outputs))
    y[torch.rand(60, 112) < 0.2], y[:, 3] = np.nan, 0
    expected = ogb_evaluator("ogbn-proteins").eval({"y_true": y, "y_pred": outputs})["rocauc"]
    assert scored(Multilabel(112), outputs, y)["auroc"] == pytest.approx(expected)


def test_regression_metrics():
    outputs, y = torch.randn(50, 2), torch.randn(50, 2)
    expected = {"rmse": metrics.root_mean_squared_error(y, outputs), "mae": metrics.mean_absolute_error(y, outputs)}
    assert scored(Regression(2), outputs, y) == pytest.approx(expected)


@pytest.mark.parametrize("task", [Multilabel(2), Regression(2)])
def test_missing_entries_give_no_loss_and_no_gradient(task):
    outputs = torch.ones(2, 2, requires_grad=True)
    loss, weight = task.loss(outputs, torch.tensor([[0, np.nan], [np.nan, 0]]))
    loss.backward()
    assert (weight, (outputs.grad != 0).tolist()) == (2, [[True, False], [False, True]])


def test_balanced_class_weights():
    task, outputs, y = Binary(2), torch.randn(4, 2), torch.tensor([0, 0, 0, 1])
    task.adapt(y.numpy(), "balanced")
    loss, weight = task.loss(outputs, y)
    torch.testing.assert_close(loss / weight, F.cross_entropy(outputs, y, torch.tensor([1.0, 3.0])))


def test_regression_learns_targets_in_any_unit():
    y = 1e6 + 1e4 * all_features(random_dataset(1000))[:, 0]
    config = ft.TrainConfig(fanouts=[2], epochs=15, lr=0.03, select_by="mae", progress=False)
    assert ft.Trainer(random_dataset(1000, y=y, task="regression"), None, config).fit()["test"]["rmse"] < 2e3


def test_subgraphs_are_sampled_apart_and_their_members_marked():
    nodes, members = random_dataset(), [[0, 1, 2], [2, 50], [7]]
    subgraphs = Ragged(np.array([0, 3, 5, 6]), np.concatenate(members))
    dataset = ft.Dataset(nodes._data.with_examples(SubgraphExamples(members=subgraphs)))
    (batch,) = ft.Loader(dataset, [0, 1, 2], [3, 3], 3, shuffle=False)
    assert (batch.batch_size, batch.seed_ptr.tolist()) == (3, [0, 3, 5, 6])

    model, expected, num_nodes = ft.build_model("glass", 9, 8, 4, 2).eval(), [], 0
    for seeds in members:
        (alone,) = ft.Loader(nodes, seeds, [3, 3], 9, shuffle=False)
        marks = torch.isin(alone.n_id, torch.tensor(seeds)).float()
        expected.append(model(torch.column_stack([alone.x, marks]), alone.blocks))
        num_nodes += len(alone.n_id)
    torch.testing.assert_close(model(batch.x, batch.blocks), torch.cat(expected))
    assert len(batch.n_id) == num_nodes


@pytest.mark.parametrize(("pooling", "expected"), [("sum", [-4, 5]), ("mean", [-2, 5]), ("max", [-1, 5])])
def test_pooling(pooling, expected):
    pooled = SubgraphReadout(pooling, 1, 1).pool(
        torch.tensor([[-1.0], [-3], [5]]), ft.Batch(seed_ptr=torch.tensor([0, 2, 3]))
    )
    assert pooled[:, 0].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "importing", "training", "metric", "least"),
    [
        ("subgnn_layout/cut_ratio", ".", "--model glass --epochs 100", "accuracy", 0.90),
        ("minesweeper", "minesweeper.npz --undirected", "", "auroc", 0.88),
        ("pcg", "edges_undir.csv --features features.csv --labels labels.csv --undirected", "", "auroc", 0.58),
    ],
)
def test_the_defaults_learn_real_data(cli, tmp_path, monkeypatch, source, importing, training, metric, least):
    monkeypatch.chdir(shared_data(source))
    cli("import", *importing.split(), "--out", tmp_path / "data")
    cli("train", tmp_path / "data", "--out", tmp_path / "run", *training.split())
    assert read_summary(tmp_path / "run")["test"][metric] >= least
