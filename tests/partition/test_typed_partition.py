import numpy as np
import pytest
import torch

import fast_trainer as ft
from fast_trainer.data._describe import describe_parts
from fast_trainer.partition._partition import imbalances
from tests.helpers import evaluation_batches, partitioned
from tests.partition.typed_kinds import KINDS, graph_of
from tests.typed_graphs import hetero_data, typed_dataset

STRATEGIES = ["multilevel", "streaming", "random"]


def first_numbers(nodes):
    return np.arange(nodes.count) if nodes.original_index is None else nodes.original_index


def contents(dataset):
    """Everything in a dataset, under the nodes' first numbers. Each node's edges are listed in their stored order."""
    data, found = dataset._data, {}
    old = {name: first_numbers(nodes) for name, nodes in data.node_sets.items()}
    for name, nodes in data.node_sets.items():
        order = np.argsort(old[name])
        columns = [data.model_inputs[name].take(np.arange(nodes.count)), nodes.times, nodes.draw_keys]
        found[name] = [None if values is None else values[order].tolist() for values in columns]
    for key, edges in data.edge_sets.items():
        targets, rows = np.repeat(old[key.target], edges.in_degrees()), edges.original_ids(slice(None))
        attributes = edges.features and edges.features.take(rows)
        columns = [targets, old[key.source][edges.indices], rows, attributes, edges.times, edges.visible_from]
        order = np.argsort(targets, kind="stable")
        found[key] = [None if values is None else values[order].tolist() for values in columns]
    for split, rows in data.examples.splits.items():
        seeds = data.examples.seeds(rows)
        columns = [old[data.examples.node_set][seeds.nodes[data.examples.node_set]], seeds.y, seeds.times]
        found[split] = [None if values is None else values.tolist() for values in columns]
    return found, data.clock


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_lost_also_when_partitioned_again(kind, tmp_path):
    whole = graph_of(kind)
    parts = partitioned(whole, tmp_path / "parts", 3)
    again = partitioned(parts, tmp_path / "again", 2, strategy="streaming")
    assert contents(parts) == contents(whole) == contents(again)
    assert not np.array_equal(first_numbers(parts._data.nodes), first_numbers(whole._data.nodes))
    again._data.check()


@pytest.mark.parametrize("kind", ["timed", "task table"])
def test_a_timed_example_draws_the_same_edges_from_the_parts(kind, tmp_path):
    def drawn(dataset):
        (batch,) = evaluation_batches(dataset, "test", [2, 2], 1000)
        blocks = [block for layer in batch.blocks for block in layer.values()]
        return [
            sorted(zip(b.original_e_id.tolist(), b.edge_age.tolist(), strict=True))
            for b in blocks
            if b.edge_age is not None
        ]

    expected = drawn(graph_of(kind))
    assert drawn(partitioned(graph_of(kind), tmp_path / "parts", 3)) == expected and sum(map(len, expected)) > 100


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["typed", "task table"])
def test_each_type_and_the_training_examples_are_balanced(strategy, kind, tmp_path):
    data = partitioned(graph_of(kind, 900), tmp_path / "parts", 4, strategy=strategy)._data
    facts = describe_parts(data)
    training = np.bincount(data.parts_of(data.examples.splits["train"]))
    for sizes in (training, *(nodes.book.sizes for nodes in data.node_sets.values())):
        assert max(sizes) <= 1.05 * np.mean(sizes)
    assert imbalances(data, facts["parts"]) == []
    assert facts["edge_cut"] > 0.7 if strategy == "random" else facts["edge_cut"] < 0.55


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_types_with_fewer_nodes_than_parts(strategy, tmp_path):
    data = hetero_data(papers=30, times="edges")
    data["country"].x, data["nothing"].x = torch.ones(1, 2), torch.ones(0, 2)
    data["country", "has", "paper"].edge_index = torch.tensor([[0, 0], [1, 2]])
    data["nothing", "touches", "paper"].edge_index = torch.zeros(2, 0, dtype=torch.int64)
    data["paper", "touches", "nothing"].edge_index = torch.zeros(2, 0, dtype=torch.int64)
    whole = ft.Dataset.from_pyg(data, time_attr="time")
    assert contents(partitioned(whole, tmp_path / "parts", 6, strategy=strategy)) == contents(whole)


@pytest.fixture
def partition_command(tmp_path):
    typed_dataset(papers=8).save(tmp_path / "data")
    return "partition", tmp_path / "data", "--parts", 2, "--out", tmp_path / "parts"


def second_part(path):
    sets = ft.Dataset.open(path)._data.node_sets.items()
    return {name: sorted(nodes.original_index[nodes.book[1]].tolist()) for name, nodes in sets}


def test_a_strategy_of_ones_own_sees_one_graph_with_types(cli, partition_command, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np\n"
        "def next_to_seeds(context):\n"
        "    sources = np.split(context.indices, context.indptr[1:-1])\n"
        "    drawn = np.concatenate([sources[node] for node in context.seeds])\n"
        "    is_author = context.node_type == context.type_names.index('author')\n"
        "    return np.isin(np.arange(context.num_nodes), drawn) & is_author\n"
    )
    cli(*partition_command, "--strategy", f"{tmp_path}/own.py:next_to_seeds")
    data = hetero_data(papers=8)
    authors, papers = data["writes"].edge_index
    expected = authors[data["paper"].train_mask[papers]].unique().tolist()
    assert second_part(tmp_path / "parts") == {"author": expected, "paper": [], "place": []}
    assert "2.00 times the mean number of nodes of the type 'paper'" in cli.warnings


def test_nodes_are_ordered_for_fanouts_by_relation(cli, partition_command, tmp_path):
    assert "no list for" in cli.refuses(*partition_command, "--fanouts", "{writes: [1]}")
    lists = "{writes: [1], rev_writes: [0], cites: [2], works_at: [0], rev_works_at: [0]}"
    assert "part 1" in cli(*partition_command, "--fanouts", lists)


ROWS = [(name, node) for name, count in (("place", 4), ("paper", 8), ("author", 6)) for node in range(count)]
TABLE = "ID,Node type,part\n" + "".join(f"{node},{name},{int(node == len(name) - 3)}\n" for name, node in ROWS[::-1])


def test_an_assignment_names_types_and_ids(cli, partition_command, tmp_path):
    (tmp_path / "parts.csv").write_text(TABLE)
    cli(*partition_command, "--assignment", tmp_path / "parts.csv")
    assert second_part(tmp_path / "parts") == {"author": [3], "paper": [2], "place": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0\n1\n" * 9, "columns type, id and part"),
        ("id,part\n0,1\n", "several node types ('author', 'paper', 'place')"),
        (TABLE + "0,film,1\n", "line 20: the dataset has no node type 'film'"),
        (TABLE + "7,place,1\n", "line 20: the dataset has no 'place' node '7'"),
        (TABLE + "0,paper,1\n", "line 20: the 'paper' node '0' is already in part 0"),
        (TABLE.replace("1,paper,0\n", ""), "lacks 1 'paper' node(s), the first being '1'"),
        (None, "columns type, id and part"),
    ],
    ids=range(7),
)
def test_faults_of_an_assignment_are_named(cli, partition_command, tmp_path, content, message):
    path = tmp_path / ("parts.npy" if content is None else "parts.csv")
    np.save(path, np.zeros(18, int)) if content is None else path.write_text(content)
    assert message in cli.refuses(*partition_command, "--assignment", path)
