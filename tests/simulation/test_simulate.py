import json
import shutil
from collections import Counter

import pytest

import fast_trainer as ft
from fast_trainer.cache._ownership import own_nodes
from fast_trainer.cache._ranking import ranking_of
from tests.cache.slow_caches import slow_misses
from tests.helpers import partitioned, sampled_nodes, shared_data, workload_of
from tests.partition.test_partition import assert_balanced
from tests.typed_graphs import hetero_data

CACHES = ["none", "degree", "halo", "paths", "random-walk", "simulation", "vip", "oracle", "lookahead"]
SMALL = ("--fanouts", "4,3", "--batch-size", 64, "--epochs", 2, "--seed", 5, "--fuse", "off")


def simulated(cli, *arguments):
    return {(row["cache"], row["cache_size"]): row for row in json.loads(cli("simulate", *arguments, "--json"))}


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_count_equals_a_slow_one(cli, tiny_in_parts, ranks):
    sweep = ("--cache", ",".join(CACHES), "--cache-size", "0,0.1,9", "--cache-window", 5, "--ranks", ranks)
    results, dataset = simulated(cli, tiny_in_parts, *SMALL, *sweep), ft.Dataset.open(tiny_in_parts)
    expected, local, total = Counter(), 0, 0
    for rank in range(ranks):
        workload = workload_of(dataset, [4, 3], 64, seed=5, rank=rank, num_ranks=ranks)
        epochs, own = [sampled_nodes(workload, epoch) for epoch in range(2)], own_nodes(workload, "node")
        nodes = [node for batches in epochs for batch in batches for node in batch]
        remote = Counter(node for node in nodes if not own.start <= node < own.stop)
        local, total = local + len(nodes) - remote.total(), total + len(nodes)
        for name, size in results:
            best = (
                [node for node, _ in remote.most_common()] if name == "oracle" else ranking_of(name, workload).tolist()
            )
            misses = slow_misses(epochs, own, best, int(size * 2000 / ranks), 5 * (name == "lookahead"))
            expected[name, size] += sum(map(len, misses))
    assert {key: row["remote_rows"] for key, row in results.items()} == expected
    for row in results.values():
        assert (row["local_rows"], row["local_rows"] + row["cached_rows"] + row["remote_rows"]) == (local, total)
        assert row["remote_bytes"] == row["remote_rows"] * (32 * 4 + 4)
    assert expected["vip", 9] == 0 < expected["oracle", 0.1] < expected["simulation", 0.1] < expected["none", 0.1]


def test_costs_need_no_features(cli, tiny_in_parts, tmp_path):
    shutil.copytree(tiny_in_parts, tmp_path / "parts", ignore=shutil.ignore_patterns("features"))
    (row,) = simulated(cli, tmp_path / "parts", *SMALL, "--row-bytes", 1000, "--bandwidth", 0.008).values()
    largest = max(ft.Dataset.open(tiny_in_parts)._data.book.sizes)
    assert (row["fill_rows"], row["fill_bytes"], row["memory_bytes"]) == (400, 400 * 1004, (largest + 100) * 1000)
    assert row["remote_bytes"] / 4 <= row["busiest_rank_bytes"] < row["remote_bytes"] / 2
    assert row["transfer_seconds"] == pytest.approx(row["busiest_rank_bytes"] / 1e6)


def test_one_rank_or_one_part_fetches_nothing(cli, tiny, tiny_in_parts):
    for arguments in ((tiny_in_parts, "--ranks", 1), (tiny, "--ranks", 3)):
        (row,) = simulated(cli, *arguments, *SMALL).values()
        assert row["remote_rows"] == row["fill_rows"] == 0 < row["local_rows"]
    assert "one part" in cli.warnings


def test_a_strategy_of_ones_own_in_a_table_and_a_plot(cli, tiny_in_parts, tmp_path):
    own = tmp_path / "_$own$.py"
    own.write_text(
        "import numpy as np\n"
        "def degree(context):\n    print('scoring')\n    return np.diff(context.indptr)\n"
        "def short(context):\n    return [1]\n"
        "def undefined(context):\n    return np.full(context.num_nodes, np.nan)\n"
    )
    command = (tiny_in_parts, *SMALL, "--cache")
    results = simulated(cli, *command, f"none,{own}:degree")
    assert results[f"{own}:degree", 0.2]["remote_rows"] < results["none", 0.2]["remote_rows"]
    table = cli("simulate", *command, f"none,{own}:degree", "--plot", tmp_path / "plot.svg")
    assert f"{results['none', 0.2]['remote_rows']:,}" in table and "_$own$.py" in (tmp_path / "plot.svg").read_text()
    assert "--overwrite" in cli.refuses("simulate", *command, "none", "--plot", tmp_path / "plot.svg")
    assert "each of the 2000 nodes" in cli.refuses("simulate", *command, f"{own}:short")
    assert "NaN for node 0" in cli.refuses("simulate", *command, f"{own}:undefined")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ranks", 3), "use 1 or 2 or 4 ranks"),
        (("--cache", "lru"), "no cache 'lru'"),
        (("--cache-size", "0,-1"), "-1"),
    ],
)
def test_bad_options(cli, tiny_in_parts, flags, message):
    assert message in cli.refuses("simulate", tiny_in_parts, *flags)


@pytest.mark.slow
def test_com_dblp(cli, tmp_path):
    source, data, parts = shared_data("com_dblp/dblp.csv.gz"), tmp_path / "data", tmp_path / "parts"
    cli("import", source, "--undirected", "--random-split", "0.5,0,0", "--out", data)
    cli("partition", data, "--parts", 4, "--out", parts)
    facts = json.loads(cli("info", parts, "--json"))
    assert_balanced(facts)
    assert facts["edge_cut"] <= 0.11
    results = simulated(cli, parts, "--epochs", 1, "--fuse", "off", "--cache", "degree,vip,oracle,lookahead")
    degree, vip, oracle, lookahead = (row["remote_rows"] for row in results.values())
    assert vip <= 1.05 * oracle and vip < degree and 1.25 * lookahead <= vip

    wide = ("--epochs", 1, "--row-bytes", 512)
    (fused,) = simulated(cli, parts, *wide, "--cache", "lookahead").values()
    assert 1.6 * fused["remote_bytes"] <= vip * (512 + 4)


def test_fusing_follows_the_model_and_never_costs_bytes(cli, tiny_in_parts):
    sweep = (tiny_in_parts, *SMALL, "--cache", "none,vip,oracle")
    plain, fused = simulated(cli, *sweep), simulated(cli, *sweep, "--fuse", "auto")
    for key, row in fused.items():
        assert (
            plain[key]["partial_sums"] == 0 < row["partial_sums"] and row["remote_bytes"] < plain[key]["remote_bytes"]
        )
    assert simulated(cli, *sweep, "--fuse", "auto", "--model", "gat") == plain
    assert "names no first_hop" in cli.refuses("simulate", *sweep, "--fuse", "on", "--model", "gat")


def test_a_typed_graph_is_not_fused_and_may_have_no_rows_to_fetch(cli, tmp_path):
    data = hetero_data()
    partitioned(ft.Dataset.from_pyg(data), tmp_path / "parts", 2)
    command = ("simulate", tmp_path / "parts", *SMALL[:-2])
    assert "fuse" in cli.refuses(*command, "--fuse", "on")
    assert "choose sage or gat" in cli.refuses(*command, "--model", "gcn")
    (row,) = simulated(cli, *command[1:], "--row-bytes", 96).values()
    assert row["remote_bytes"] == 100 * row["remote_rows"] > 0 == row["partial_sums"]

    for name in ("author", "paper"):
        data[name].num_nodes = len(data[name].pop("x"))
    partitioned(ft.Dataset.from_pyg(data), tmp_path / "bare", 2)
    for row in simulated(cli, tmp_path / "bare", *SMALL, "--cache", "vip,oracle").values():
        assert row["remote_rows"] == row["memory_bytes"] == 0 < row["local_rows"]
