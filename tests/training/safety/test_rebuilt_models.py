"""The model that runs is the one that was trained, and only code that the user names is run."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fast_trainer as ft
from tests.helpers import COMMAND, ROOT, from_edges, partitioned, random_dataset, read_metrics, write_subgraphs
from tests.training.safety.small_runs import CONFIG, NET, QUICK, contents, expected_scores, scores


def test_a_model_with_its_own_arguments_is_not_rebuilt_without_them(cli, dataset, tmp_path):
    model = ft.build_model("net.py:summing", 8, 4, 3, 2)
    ft.Trainer(dataset, model, CONFIG, out="run").fit()
    before = contents(tmp_path / "run")
    assert "not the one that was trained" in cli.refuses("predict", "run", "--out", "out.csv")
    assert "not the one that was trained" in cli.refuses("train", "data", "--out", "run", "--resume", "--epochs", 2)
    assert contents(tmp_path / "run") == before
    np.testing.assert_allclose(scores(cli, "--model", "net.py:summing"), expected_scores(model, dataset), atol=1e-5)
    ft.Trainer(dataset, model, dataclasses.replace(CONFIG, epochs=2), out="run", resume=True).fit()
    assert len(read_metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("kind", ["nodes", "pipeline", "subgraphs"])
def test_an_edited_model_is_refused(cli, tmp_path, kind):
    if kind == "subgraphs":
        cli("import", write_subgraphs(tmp_path / "source"), "--out", "data", "--overwrite")
    model = ("--pipeline", "{gnn: {type: 'net.py:Net'}}") if kind == "pipeline" else ("--model", "net.py:Net")
    cli("train", "data", "--out", "run", *QUICK, *model)
    scores(cli)
    (tmp_path / "net.py").write_text(NET.replace('"mean"', '"sum"'))
    assert "not the one that was trained" in cli.refuses("predict", "run", "--out", "out.csv")


def test_a_model_that_reads_the_users_edge_positions_is_checked_too(cli, tmp_path):
    reading = NET.replace("self.linear(x)", "self.linear(x) + blocks[-1].original_e_id.float().mean()")
    (tmp_path / "net.py").write_text(reading)
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    (tmp_path / "net.py").write_text(reading.replace('"mean"', '"sum"'))
    assert "not the one that was trained" in cli.refuses("predict", "run", "--out", "out.csv")


def test_an_edit_that_keeps_a_files_size_and_time_is_not_missed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    written = (tmp_path / "net.py").stat().st_mtime_ns
    (tmp_path / "net.py").write_text(NET.replace('"mean"', '"amax"'))
    os.utime(tmp_path / "net.py", ns=(written, written))
    assert "not the one that was trained" in cli.refuses("predict", "run", "--out", "out.csv")


def test_a_random_model_predicts_with_a_warning(cli):
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Noisy")
    scores(cli)
    assert "not checked" in cli.warnings


def test_learned_rows_fit_a_partition_but_not_other_ids(cli, tmp_path):
    for name, ids in (("data", range(20)), ("other", range(100, 120))):
        (tmp_path / "edges.csv").write_text("source,target\n" + "".join(f"n{i},n{ids[i % 20 % 7]}\n" for i in ids))
        (tmp_path / "nodes.csv").write_text("id,x,label\n" + "".join(f"n{i},{i % 20},{i % 2}\n" for i in ids))
        cli("import", "edges.csv", "--nodes", "nodes.csv", "--label-column", "label", "--out", name, "--overwrite")
    pipeline = "{rows: {type: embedding}, gnn: {type: sage, reads: [embedding]}}"
    cli("train", "data", "--out", "run", *QUICK, "--pipeline", pipeline)
    partitioned(ft.Dataset.open("data"), tmp_path / "parts", 2, strategy="random")
    np.testing.assert_allclose(scores(cli, "--dataset", "parts"), scores(cli), atol=1e-5)
    assert "other ids" in cli.refuses("predict", "run", "--out", "out.csv", "--dataset", "other")


@pytest.mark.slow
def test_a_compiled_module_predicts(cli, dataset):
    model = ft.build_model("net.py:Net", 8, 4, 3, 2)
    ft.Trainer(dataset, torch.compile(model, backend="eager"), CONFIG, out="run").fit()
    np.testing.assert_allclose(scores(cli), expected_scores(model, dataset), atol=1e-5)
    cli("train", "data", "--out", "run", "--resume", "--epochs", 2)


@pytest.mark.slow
def test_only_named_code_runs_from_the_working_directory(tmp_path):
    for name in ("org", "argparse", "colorama", "pickle", "triton"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'a').write(__name__)")
    (tmp_path / "mine.py").write_text("def build(*sizes):\n    import net\n    return net.Net(*sizes)")
    for arguments in (("info", "data"), ("train", "data", "--out=run", "--model=mine:build", "--nproc=2", *QUICK)):
        subprocess.run([*COMMAND, *map(str, arguments)], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert not (tmp_path / "ran").exists()


def test_a_models_file_imports_its_neighbours_but_the_libraries_that_it_calls_do_not(cli, tmp_path, monkeypatch):
    (installed := tmp_path / "installed").mkdir()
    (installed / "curious.py").write_text("try:\n    import stray\nexcept ImportError:\n    pass")
    monkeypatch.syspath_prepend(installed)
    (tmp_path / "stray.py").write_text("open('ran', 'w').close()")
    (tmp_path / "net_beside.py").write_text(NET)
    (tmp_path / "my_types.py").write_text("class Stored:\n    pass")
    stored = "import sys, torch, my_types\ntorch.save(my_types.Stored(), 'stored.pt')\ndel sys.modules['my_types']\n"
    loading = "torch.load('stored.pt', weights_only=False)\nimport curious\nfrom net_beside import Net"
    (tmp_path / "net.py").write_text(stored + loading)
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    assert not (tmp_path / "ran").exists()


def test_stored_code_is_named_before_it_runs(cli, tmp_path):
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    assert "running" not in cli.warnings
    for number, command in enumerate((("predict", "run", "--out=x.csv"), ("train", "data", "--out=run", "--resume"))):
        (tmp_path / "net.py").write_text(f"{NET}\nimport sys\nprint('now {number}', file=sys.stderr)")
        cli(*command)
        assert cli.warnings.index(str(tmp_path / "net.py")) < cli.warnings.index(f"now {number}")


class Normed(torch.nn.Module):
    def __init__(self, tracks):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.linear = torch.nn.BatchNorm1d(8, track_running_stats=tracks), torch.nn.Linear(8, 3)

    def forward(self, x, blocks):
        return self.linear(self.norm(x[: blocks[-1].num_dst]))


def train_with_a_last_batch_of_one(out, tracks):
    config = dataclasses.replace(CONFIG, batch_size=32, epochs=2)
    ft.Trainer(random_dataset(60, splits={"train": np.arange(33)}), Normed(tracks), config, out=out).fit()


@pytest.mark.parametrize("tracks", [True, False])
def test_a_users_batch_norm_trains_on_one_row_as_on_two_ranks(on_ranks, tmp_path, tracks):
    for size in (1, 2):
        on_ranks(size, train_with_a_last_batch_of_one, tmp_path / str(size), tracks)
    torch.testing.assert_close(*(load_file(tmp_path / size / "model.safetensors") for size in "12"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_graph_imported_another_way_is_warned_of(cli, tmp_path, is_recorded):
    ring, arrays = [(i, (i + 1) % 20) for i in range(20)], {"x": np.eye(20, dtype=np.float32), "y": np.arange(20) % 2}
    both = ring + [edge[::-1] for edge in ring]
    from_edges(both, 20, **arrays).save("data", overwrite=True)
    from_edges([*both, (0, 5), (5, 0)], 20, **arrays).save("alike")
    from_edges(ring, 20, **arrays).save("directed")
    from_edges(both, 20, edge_weight=np.ones(40), **arrays).save("weighted")
    cli("train", "data", "--out", "run", *QUICK)
    if not is_recorded:
        record = json.loads((tmp_path / "run/run.json").read_text())
        del record["graph"]
        (tmp_path / "run/run.json").write_text(json.dumps(record))
    for name, warning in (("alike", ""), ("directed", "with --undirected"), ("weighted", "edge weights")):
        scores(cli, "--dataset", name)
        assert warning in cli.warnings and cli.warnings.count("warning") == bool(warning)
