import json

import numpy as np

import fast_trainer as ft
from fast_trainer.data._dataset import data_of
from fast_trainer.importers._synthetic import RECIPES
from fast_trainer.importers._synthetic_nodes import communities
from tests.helpers import stored_edges
from tests.typed_graphs import edge_index_of


def test_arxiv_has_the_promised_size_and_structure(cli, tmp_path):
    cli("import", "synthetic:arxiv", "--out", tmp_path)
    dataset = ft.Dataset.open(tmp_path)
    assert (dataset.num_nodes, round(dataset.num_edges / 2e5), dataset.num_features) == (170_000, 12, 128)

    degrees = np.diff(dataset.indptr)
    assert 2.5 < (degrees > 100).sum() / (degrees > 200).sum() < 6
    sources, targets = dataset.indices, np.repeat(np.arange(dataset.num_nodes), degrees)
    community = communities(RECIPES["arxiv"], 0)
    assert (community[sources] == community[targets]).mean() > 0.8
    assert abs(np.corrcoef(sources, targets)[0, 1]) < 0.01


def test_the_seed_decides_the_graph(cli, tiny, tmp_path):
    for seed in (0, 1):
        cli("import", "synthetic:tiny", "--out", tmp_path / str(seed), "--seed", seed)
    prints = [json.loads(cli("info", path, "--json"))["fingerprint"] for path in (tiny, tmp_path / "0", tmp_path / "1")]
    assert prints[0] == prints[1] != prints[2]
    edges = stored_edges(ft.Dataset.open(tiny))
    assert sorted(edges) == sorted({(target, source) for source, target in edges if source != target})


def test_random_split_and_feature_dtype(cli, tmp_path):
    cli(
        "import",
        "synthetic:tiny",
        "--out",
        tmp_path,
        "--random-split",
        "0.5,0,0",
        "--feature-dtype",
        "bfloat16",
    )
    facts = json.loads(cli("info", tmp_path, "--json"))
    assert (facts["splits"], facts["feature_dtype"]) == ({"train": 1000, "valid": 0, "test": 0}, "bfloat16")
    assert (facts["parts"], facts["edge_cut"]) == (
        [{"nodes": 2000, "train": 1000, "edges": facts["num_edges"]}],
        0,
    )


def test_mag_has_four_relations_with_reverses_and_neighbours_share_a_class(cli, tmp_path):
    cli("import", "synthetic:mag-tiny", "--out", tmp_path)
    data = data_of(ft.Dataset.open(tmp_path))
    counts = {"affiliated_with": 1400, "writes": 5000, "cites": 4000, "has_topic": 4000}
    counts |= {f"rev_{name}": count for name, count in counts.items()}
    assert {key.name: edges.num_edges for key, edges in data.edge_sets.items()} == counts and data.clock is None
    for (source, name, target), edges in data.edge_sets.items():
        if not name.startswith("rev_"):
            assert np.array_equal(
                edge_index_of(edges)[::-1], edge_index_of(data.edge_sets[target, f"rev_{name}", source])
            )
    citing, cited = data.examples.labels.values[edge_index_of(data.edge_sets["paper", "cites", "paper"])]
    assert (citing == cited).mean() > 0.6


def test_timed_mag_is_the_same_graph_with_years(cli, tmp_path):
    for name in ("mag-tiny", "mag-tiny-timed"):
        cli("import", f"synthetic:{name}", "--out", tmp_path / name)
    untimed, timed = (data_of(ft.Dataset.open(tmp_path / name)) for name in ("mag-tiny", "mag-tiny-timed"))
    for key, edges in timed.edge_sets.items():
        assert np.array_equal(edge_index_of(edges), edge_index_of(untimed.edge_sets[key]))
    citing, cited = timed.nodes.times[edge_index_of(timed.edge_sets["paper", "cites", "paper"])]
    assert (citing >= cited).all()
    spans = json.loads(cli("info", tmp_path / "mag-tiny-timed", "--json"))["times"]["splits"]
    assert spans == {"train": ["2010", "2017"], "valid": ["2018", "2018"], "test": ["2019", "2019"]}
