import numpy as np
import pytest
import torch

import fast_trainer as ft
from tests.helpers import partitioned, random_dataset

IDS = ["a17", "007", "7", "Москва", "12", "x y"]


@pytest.fixture
def named(cli, tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\na17,7\n007,12\n")
    (tmp_path / "nodes.csv").write_text("id\n" + "".join(f"{name}\n" for name in IDS), encoding="utf-8")
    np.save(tmp_path / "x.npy", np.arange(6.0)[:, None])
    files = ("--nodes", tmp_path / "nodes.csv", "--features", tmp_path / "x.npy")
    cli("import", tmp_path / "edges.csv", *files, "--out", tmp_path / "data")
    return ft.Dataset.open(tmp_path / "data")


def test_ids_lead_to_their_own_rows(named, tmp_path):
    for dataset in (named, partitioned(named, tmp_path / "parts", 3, strategy="random")):
        nodes = dataset.index_of([*IDS[::-1], "7"], type="node")
        assert dataset.features(nodes)[:, 0].tolist() == [5, 4, 3, 2, 1, 0, 2]
        assert dataset.ids_of(nodes, type="node") == [*IDS[::-1], "7"]
        assert dataset.index_of([]).tolist() == dataset.ids_of([]) == []


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda ids: np.array(ids, float)])
def test_numbers_stand_for_their_text(named, form):
    assert named.index_of(form([12, 7])).tolist() == [4, 2]


def test_without_ids_a_node_is_known_by_its_original_number(tmp_path):
    whole = random_dataset(30, x=np.arange(30.0))
    for dataset in (whole, partitioned(whole, tmp_path / "parts", 3, strategy="random")):
        nodes = dataset.index_of([29, "4", 0])
        assert dataset.features(nodes)[:, 0].tolist() == dataset.ids_of(nodes) == [29, 4, 0]
        for unknown in (30, -1, "04", "a", 10**30):
            with pytest.raises(ft.InputError, match=f"id '{unknown}'"):
                dataset.index_of([1, unknown])


def test_what_cannot_be_looked_up_is_named(named):
    for ids, problem in (
        (["7", "a18"], "'a18'"),
        ("a17", "a list"),
        ([None], "None"),
        ([True], "True"),
        ([7.5], "7.5"),
    ):
        with pytest.raises(ft.InputError, match=problem):
            named.index_of(ids)
    with pytest.raises(ft.InputError, match="'user'"):
        named.index_of(["7"], type="user")
    with pytest.raises(ft.InputError, match="-1"):
        named.ids_of([-1])
