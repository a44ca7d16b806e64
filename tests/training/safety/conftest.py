import pytest

import fast_trainer as ft
from tests.helpers import random_dataset
from tests.training.safety.small_runs import NET, QUICK


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    random_dataset(60).save("data")
    return ft.Dataset.open("data")


@pytest.fixture
def run(cli, tmp_path):
    cli("train", "data", "--out", "run", *QUICK)
    return tmp_path / "run"
