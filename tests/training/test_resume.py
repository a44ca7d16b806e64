import os
import random
import subprocess
import time

import pytest
import torch

import fast_trainer as ft
from fast_trainer.core._files import locked
from fast_trainer.training.loop import _loop
from tests.helpers import COMMAND, random_dataset, read_metrics, read_summary

OPTIONS = [
    "--model",
    "sage-res-inception",
    "--fanouts",
    "4,4",
    "--hidden",
    "16",
    "--batch-size",
    "64",
    "--lr",
    "0.05",
]
OPTIONS += ["--plateau-patience", "1", "--threads", "2", "--device", "cpu", "--no-progress"]


def results(run):
    history = [(r["epoch"], r["loss"], r["lr"], r["valid"]) for r in read_metrics(run)]
    return (run / "model.safetensors").read_bytes(), history, read_summary(run)


@pytest.mark.slow
def test_kill_9_at_random_moments_ends_with_identical_weights(cli, tiny, tmp_path):
    options = [*OPTIONS, "--epochs", "6", "--trials", "2"]
    cli("train", tiny, "--out", tmp_path / "whole", *options)

    run, delays = tmp_path / "killed", random.Random(0)
    command = [*COMMAND, "train", tiny, "--out", run, *options, "--checkpoint-steps", "1", "--resume"]

    def progress():
        return [path.stat().st_mtime_ns for path in run.glob("*/checkpoint.safetensors")]

    for _ in range(4):
        before = progress()
        with subprocess.Popen(command) as child:
            while progress() == before and child.poll() is None:
                time.sleep(0.01)
            time.sleep(delays.uniform(0, 0.4))
            child.kill()
    assert not (run / "summary.json").exists()
    cli("train", tiny, "--out", run, "--resume")
    assert results(run) == results(tmp_path / "whole")
    assert not list(run.rglob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_stopping_before_any_write_ends_with_identical_weights(tmp_path, monkeypatch, model):
    dataset = random_dataset()
    config = ft.TrainConfig(fanouts=[3, 3], batch_size=50, epochs=2, checkpoint_steps=2, device="cpu", progress=False)
    flushes, real_flush = [], os.fsync
    monkeypatch.setattr(os, "fsync", flushes.append)
    ft.Trainer(dataset, model, config, out=tmp_path / "whole").fit()

    for fatal in range(len(flushes)):
        countdown = iter(range(fatal, -1, -1))
        monkeypatch.setattr(os, "fsync", lambda _, countdown=countdown: 1 / next(countdown))
        with pytest.raises(ZeroDivisionError):
            ft.Trainer(dataset, model, config, out=tmp_path / str(fatal)).fit()
        monkeypatch.setattr(os, "fsync", real_flush)
        torch.manual_seed(fatal)
        ft.Trainer(dataset, model, config, out=tmp_path / str(fatal), resume=True).fit()
        assert results(tmp_path / str(fatal)) == results(tmp_path / "whole")


@pytest.mark.slow
def test_a_finished_run_can_be_extended(cli, tiny, tmp_path):
    cli("train", tiny, "--out", tmp_path / "whole", *OPTIONS, "--epochs", 3)
    cli("train", tiny, "--out", tmp_path / "grown", *OPTIONS, "--epochs", 1)
    cli("train", tiny, "--out", tmp_path / "grown", "--resume", "--epochs", 3)
    assert results(tmp_path / "grown") == results(tmp_path / "whole")


def test_a_run_with_its_own_cache_resumes_from_another_folder(cli, tiny, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def degree(context): return context.indptr[1:] - context.indptr[:-1]")
    monkeypatch.chdir(tmp_path)
    cli("train", tiny, "--out", "run", *OPTIONS, "--epochs", 1, "--cache", "mine.py:degree")
    monkeypatch.chdir(tmp_path / "run")
    cli("train", tiny, "--out", ".", "--resume", "--epochs", 2)
    assert len(read_metrics(tmp_path / "run")) == 2


@pytest.fixture
def run(cli, tiny, tmp_path):
    cli("train", tiny, "--out", tmp_path / "run", *OPTIONS, "--epochs", 1)
    return tmp_path / "run"


def test_other_options_or_data_are_refused_and_harm_nothing(cli, tiny, run, tmp_path):
    before = results(run)
    random_dataset().save(tmp_path / "other")
    assert "--resume" in cli.refuses("train", tiny, "--out", run)
    assert "--lr 0.05, not 0.1" in cli.refuses("train", tiny, "--out", run, "--resume", "--lr", 0.1)
    assert "other data" in cli.refuses("train", tmp_path / "other", "--out", run, "--resume")
    assert "not a run folder" in cli.refuses("train", tiny, "--out", tmp_path / "other", "--overwrite")
    with locked(run):
        assert "Another process" in cli.refuses("train", tiny, "--out", run, "--overwrite")
    assert results(run) == before


def test_overwrite_starts_afresh_but_keeps_the_users_files(cli, tiny, run):
    (run / "notes.txt").write_text("mine")
    cli("train", tiny, "--out", run, "--overwrite", "--epochs", 2, "--fanouts", 2)
    assert (len(read_metrics(run)), (run / "notes.txt").read_text()) == (2, "mine")


def test_a_damaged_checkpoint_is_named(cli, tiny, run):
    os.truncate(run / "checkpoint.safetensors", 1000)
    assert "checkpoint.safetensors is damaged" in cli.refuses("train", tiny, "--out", run, "--resume", "--epochs", 2)


def test_another_sampler_version_resumes_with_a_warning(cli, tiny, run, monkeypatch):
    monkeypatch.setattr(_loop, "SAMPLER_VERSION", 999)
    with pytest.warns(UserWarning, match="another version of the sampler"):
        cli("train", tiny, "--out", run, "--resume", "--epochs", 2)
    assert len(read_metrics(run)) == 2
