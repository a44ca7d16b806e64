import numpy as np
import pytest

import fast_trainer as ft
from tests.helpers import node_ids

COMMAND = ("partition", "data", "--parts", 2, "--out", "parts", "--assignment")


@pytest.fixture(autouse=True)
def data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("source,target\n007,7\n7,NA\nNA,x\n")
    cli("import", "edges.csv", "--out", "data")


def second_part():
    dataset = ft.Dataset.open("parts")
    return sorted(node_ids(dataset)[dataset._data.book[1]])


@pytest.mark.parametrize(
    "content",
    [
        "1\n0\n1\n0\n",
        "part\n1.0\n0.0\n1.0\n0.0",
        "1.000e+00\n0.000e+00\n1.000e+00\n0.000e+00\n",
        "x,0\nNA,1\n7,0\n007,1\n",
        "\ufeffuser;machine\r\nx;0\r\nNA;1\r\n7;0\r\n007;1\r\nx;0\r\n",
        "Part\tnote\tID\n0\ta\tx\n1\tb\tNA\n0\tc\t7\n1\td\t007\n",
        ",id,part\n0,x,0\n1,NA,1\n2,7,0\n3,007,1\n",
        ",part\nx,0\nNA,1\n7,0\n007,1\n",
    ],
)
def test_tables(content, cli, tmp_path):
    (tmp_path / "parts.txt").write_text(content)
    cli(*COMMAND, "parts.txt")
    assert second_part() == ["007", "NA"]


def test_an_array_also_as_the_strategy(cli):
    np.save("parts.npy", np.array([1, 0, 1, 0], np.uint8))
    cli(*COMMAND[:-1], "--strategy", "parts.npy")
    assert second_part() == ["007", "NA"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n0\n1\n", "has 3 rows, but there are 4 nodes"),
        ("1\n0\n2\n0\n", "line 3: the part is '2'"),
        ("id,part\nx,0\nNA,\n7,0\n007,1\n", "line 3: the part is ''"),
        ("id,part\nx,0\nNA,0.5\n7,0\n007,1\n", "line 3: the part is '0.5'"),
        ("id,part\nx,0\ny,1\n", "line 3: the dataset has no node 'y'"),
        ("id,part\nx,0\n7,1\nx,1\n", "line 4: the node 'x' is already in part 0"),
        ("id,part\nx,0\n7,1\n", "lacks 2 node(s), the first being '007'"),
        ("1,2,3\n4,5,6\n", "name two of them id and part"),
    ],
)
def test_faults_are_named(content, message, cli, tmp_path):
    (tmp_path / "parts.txt").write_text(content)
    assert message in cli.refuses(*COMMAND, "parts.txt")
    assert not (tmp_path / "parts").exists()
