import json
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import fast_trainer as ft
from fast_trainer.training.loop._selection import Standing
from tests.helpers import evaluation_batches, loader_threads, random_dataset, read_metrics, read_summary


def config(**options):
    defaults = {"fanouts": [3, 3], "hidden": 16, "batch_size": 50, "epochs": 3, "lr": 0.02}
    return ft.TrainConfig(**defaults | {"device": "cpu", "progress": False} | options)


def test_the_loop_equals_a_plain_one(tmp_path):
    dataset = random_dataset()
    ours, plain = (ft.build_model("sage", 8, 16, 3, 2, dropout=0) for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    ft.Trainer(dataset, ours, config(weight_decay=0.01), out=tmp_path).fit()

    optimizer = torch.optim.Adam(plain.parameters(), lr=0.02, weight_decay=0.01)
    loader, losses = ft.Loader(dataset, "train", [3, 3], 50), [0, 0, 0]
    for epoch in range(3):
        for batch in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(plain(batch.x, batch.blocks), batch.y)
            loss.backward()
            optimizer.step()
            losses[epoch] += loss.item() * batch.batch_size / 120
    assert [record["loss"] for record in read_metrics(tmp_path)] == pytest.approx(losses, abs=1e-5)


def test_the_run_folder_holds_the_best_epochs_weights_and_their_scores(tmp_path):
    dataset = random_dataset()
    options = config(epochs=12, lr=0.3, valid_fanouts=[2, 2], test_fanouts=[-1, -1], test_batch_size=7)
    trainer = ft.Trainer(dataset, "sage", options, out=tmp_path)
    summary, records = trainer.fit(), read_metrics(tmp_path)
    assert summary["valid"] == read_summary(tmp_path)["valid"] == records[summary["best_epoch"] - 1]["valid"]
    assert summary["valid"]["accuracy"] == max(record["valid"]["accuracy"] for record in records)
    assert summary["best_epoch"] < 12

    model = ft.build_model("sage", 8, 16, 3, 2).eval()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert all(map(torch.equal, model.parameters(), trainer.model.parameters()))
    for split, fanouts in [("valid", [2, 2]), ("test", [-1, -1])]:
        (batch,) = evaluation_batches(dataset, split, fanouts, 1000)
        loss = F.cross_entropy(model(batch.x, batch.blocks), batch.y).item()
        assert (summary[split]["count"], summary[split]["loss"]) == (40, pytest.approx(loss, rel=1e-4))

    stages = {"sample", "gather", "wait", "forward", "backward", "optimizer", "validation"}
    assert [record["epoch"] for record in records] == list(range(1, 13))
    assert all(set(record["stage_seconds"]) == stages and record["peak_memory_bytes"] > 1e7 for record in records)
    assert json.loads((tmp_path / "config.json").read_text())["test_fanouts"] == [-1, -1]
    assert json.loads((tmp_path / "run.json").read_text())["fingerprint"] == dataset._fingerprint


@pytest.mark.parametrize("ready_made", [False, True])
def test_trials_give_means_deviations_and_the_best_trials_weights(tmp_path, ready_made):
    model = ft.build_model("gat", 8, 16, 3, 2) if ready_made else "gat"
    summary = ft.Trainer(random_dataset(), model, config(trials=3), out=tmp_path).fit()
    trials = [read_summary(tmp_path / f"trial-{number}") for number in (1, 2, 3)]
    losses = [trial["test"]["loss"] for trial in trials]
    assert len(set(losses)) == 3
    assert summary["test"]["loss"] == pytest.approx(statistics.mean(losses))
    assert summary["std"]["test"]["loss"] == pytest.approx(statistics.stdev(losses))
    best = tmp_path / f"trial-{summary['best_trial']}"
    assert read_summary(best)["valid"]["accuracy"] == max(trial["valid"]["accuracy"] for trial in trials)
    assert (best / "model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
    if not ready_made:
        assert trials[1]["test"] == ft.Trainer(random_dataset(), "gat", config(seed=1)).fit()["test"]


def test_plateau_and_patience_follow_the_validation_score():
    standing, seen = Standing(config(lr=1, plateau_patience=2, patience=5), "accuracy"), []
    for accuracy in [0.5, 0.4, 0.6, 0.6, 0.5, 0.5, 0.5, 0.5]:
        standing.add({"valid": {"count": 1, "loss": 1, "accuracy": accuracy}})
        seen.append((standing.lr, standing.out_of_patience))
    assert seen == [(1, False)] * 4 + [(0.5, False)] * 2 + [(0.25, False), (0.25, True)]


def test_a_run_stops_early_and_lowers_its_rate(tmp_path):
    noise = random_dataset(y=np.random.default_rng(0).integers(0, 3, 200))
    summary = ft.Trainer(noise, None, config(epochs=200, patience=4, plateau_patience=2), out=tmp_path).fit()
    records = read_metrics(tmp_path)
    assert len(records) == summary["epochs"] == summary["best_epoch"] + 4
    assert records[-1]["lr"] == records[-3]["lr"] / 2


def test_unlabelled_examples_and_empty_splits_are_left_out():
    y = np.where(np.arange(200) % 2, -1, np.arange(200) % 3)
    summary = ft.Trainer(
        random_dataset(y=y, splits={"train": range(100), "test": range(100, 200)}), None, config()
    ).fit()
    assert (summary["valid"], summary["test"]["count"], summary["best_epoch"]) == ({"count": 0}, 50, 3)


def test_lazy_and_tied_weights_train_and_the_callers_state_is_restored():
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.LazyLinear(3), torch.nn.Linear(3, 3)
            self.third = self.second

        def forward(self, x, blocks):
            return self.third(self.second(self.first(x[: blocks[-1].num_dst])))

    torch.manual_seed(0)
    model = Odd()
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert ft.Trainer(random_dataset(), model, config(epochs=40, threads=1)).fit()["test"]["accuracy"] > 0.8
    assert (torch.equal(random_state, torch.get_rng_state()), torch.get_num_threads()) == (True, threads)


def test_a_loss_that_is_not_finite_stops_the_run(cli, tiny, tmp_path):
    message = cli.refuses("train", tiny, "--out", tmp_path, "--lr", "1e30", "--batch-size", 100, status=1)
    assert "not finite" in message
    assert "step 2 of epoch 1" in message
    assert (loader_threads(), (tmp_path / "summary.json").exists()) == (0, False)


def test_a_model_that_cannot_run_costs_no_earlier_run(tmp_path):
    dataset = random_dataset()
    summary = ft.Trainer(dataset, None, config(), out=tmp_path).fit()
    with pytest.raises(ft.InputError, match=r"returned shape \[2, 5\].*\[2, 3\]"):
        ft.Trainer(dataset, ft.build_model("sage", 8, 16, 5, 2), config(), out=tmp_path, overwrite=True).fit()
    assert read_summary(tmp_path)["test"] == summary["test"]
