import json

import numpy as np

import fast_trainer as ft
from fast_trainer.importers._synthetic import RECIPES, communities
from tests.helpers import stored_edges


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
