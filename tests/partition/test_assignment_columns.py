"""The ids of an assignment file are found under any name and in any place."""

import pytest

import fast_trainer as ft
from tests.helpers import node_ids

COMMAND = ("partition", "data", "--parts", 2, "--out", "parts", "--assignment", "parts.csv")


@pytest.fixture(autouse=True)
def data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("0,1\n1,2\n2,3\n")
    cli("import", "edges.csv", "--out", "data")


@pytest.mark.parametrize(
    "content",
    [
        "machine,user_id\n1,3\n0,1\n1,0\n0,2\n",
        "user,machine_id\n3,1\n1,0\n0,1\n2,0\n",
        "note,part,user\na,1,3\nb,0,1\nc,1,0\nd,0,2\n",
        "part:int,name:ID\n1,3\n0,1\n1,0\n0,2\n",
    ],
)
def test_the_ids_are_found(content, cli, tmp_path):
    (tmp_path / "parts.csv").write_text(content)
    cli(*COMMAND)
    dataset = ft.Dataset.open("parts")
    assert sorted(node_ids(dataset)[dataset._data.book[1]]) == ["0", "3"]


def test_two_columns_that_could_hold_the_ids_are_asked_about(cli, tmp_path):
    (tmp_path / "parts.csv").write_text("rank,user,part\n0,3,1\n1,1,0\n2,0,1\n3,2,0\n")
    assert "name one id" in cli.refuses(*COMMAND)
