"""Files that earlier releases wrote must keep opening. Never write the fixtures again; add new ones beside them."""

import csv
import shutil
import subprocess
import sys

import pytest

import fast_trainer as ft
from tests.helpers import ROOT, node_ids, read_metrics


@pytest.fixture
def version_1(tmp_path):
    """`datasets/example` in two parts, a run of two epochs on it, and that run's predictions from all neighbours."""
    return shutil.copytree(ROOT / "tests" / "fixtures" / "version-1", tmp_path / "files")


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


def test_the_dataset_opens_whole(version_1):
    dataset = ft.Dataset.open(version_1 / "parts")
    dataset._check()
    assert sorted(node_ids(dataset)) == sorted(row[0] for row in rows_of(ROOT / "datasets" / "example" / "nodes.csv"))
    assert sorted(dataset.original_index) == list(range(60)) and dataset.features(range(60)).any()


def test_the_run_predicts_the_same_and_resumes(cli, version_1):
    run, dataset = version_1 / "run", version_1 / "parts"
    cli("predict", run, "--dataset", dataset, "--fanouts", "-1,-1", "--out", version_1 / "now.csv")
    for now, then in zip(rows_of(version_1 / "now.csv"), rows_of(version_1 / "predictions.csv"), strict=True):
        assert now[:2] == then[:2] and list(map(float, now[2:])) == pytest.approx(list(map(float, then[2:])), abs=1e-5)
    before = read_metrics(run)
    cli("train", dataset, "--out", run, "--resume", "--epochs", 3)
    assert read_metrics(run)[:-1] == before


def test_a_sweep_and_its_study_open(cli, tmp_path):
    sweep = shutil.copytree(ROOT / "tests" / "fixtures" / "sweep-version-1", tmp_path / "sweep")
    cli("report", sweep, "--out", tmp_path / "page.html")
    assert "1.45 ± 0.05" in (tmp_path / "page.html").read_text()
    driver = [sys.executable, ROOT / "experiments" / "sweep.py", sweep / "study.yaml"]
    subprocess.run([*driver, "--out", sweep, "--slurm"], check=True)
    assert len(list(sweep.glob("jobs/*/job.sh"))) == 12
