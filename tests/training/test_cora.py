import json

import pytest

from tests.helpers import read_summary, shared_data

OPTIONS = "--fanouts 10,10 --hidden 64 --batch-size 64 --epochs 50 --lr 0.01 --weight-decay 5e-4".split()  # noqa: SIM905


@pytest.mark.slow
def test_sage_reaches_the_reference_accuracy(cli, cora, tmp_path):
    cli("train", cora, "--out", tmp_path, *OPTIONS, "--trials", 5)
    test = read_summary(tmp_path)["test"]
    assert test["count"] == 1000
    assert test["accuracy"] >= 0.79


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gcn", "gat", "gin", "jknet", "sage-res-inception"])
def test_the_other_models_learn(cli, cora, tmp_path, model):
    cli("train", cora, "--out", tmp_path, *OPTIONS, "--model", model)
    assert read_summary(tmp_path)["test"]["accuracy"] >= 0.70


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["cora_csv", "cora_bin"])
def test_both_ogb_layouts_import_and_train(cli, cora, tmp_path, layout):
    cli("import", shared_data(f"ogb_layout/{layout}"), "--undirected", "--out", tmp_path / "d")
    for dataset in (cora, tmp_path / "d"):
        facts = json.loads(cli("info", dataset, "--json"))
        assert [facts[f"num_{name}"] for name in ("nodes", "edges", "features", "classes")] == [
            2708,
            10556,
            1433,
            7,
        ]
        assert facts["splits"] == {"train": 140, "valid": 500, "test": 1000}
    cli("train", tmp_path / "d", "--out", tmp_path / "run", *OPTIONS, "--epochs", 10)
    assert read_summary(tmp_path / "run")["test"]["accuracy"] >= 0.70
