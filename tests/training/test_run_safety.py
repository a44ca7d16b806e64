"""A run is never lost, and never mistaken for another."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

import fast_trainer as ft
from fast_trainer.core._files import scratch_folder, staged_file
from fast_trainer.core._tensor_files import load_tensors, save_tensors
from fast_trainer.training import _model_size
from tests.helpers import COMMAND, ROOT, from_edges, partitioned, random_dataset, read_metrics, write_subgraphs

QUICK = ("--epochs", 1, "--fanouts", "3,3", "--hidden", 4, "--device", "cpu", "--no-progress")
CONFIG = ft.TrainConfig(fanouts=[3, 3], hidden=4, epochs=1, device="cpu", progress=False)
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_channels, hidden_channels, out_channels, num_layers, aggr="mean"):
        super().__init__()
        self.linear, self.aggr = torch.nn.Linear(in_channels, out_channels), aggr

    def forward(self, x, blocks):
        (source, target), x = blocks[-1].edge_index, self.linear(x)
        return x[: blocks[-1].num_dst].scatter_reduce(0, target[:, None].expand(-1, x.shape[1]), x[source], self.aggr)

def summing(*sizes):
    return Net(*sizes, aggr="sum")

class Noisy(Net):
    def forward(self, x, blocks):
        return super().forward(x + torch.randn_like(x), blocks)
"""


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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(cli, *flags):
    cli("predict", "run", "--out", "out.parquet", "--overwrite", "--fanouts", "-1,-1", *flags)
    table = pyarrow.parquet.read_table("out.parquet").to_pydict()
    return np.column_stack([values for name, values in table.items() if name.startswith("score_")])


def expected_scores(model, dataset):
    (batch,) = ft.Loader(dataset, range(dataset.num_nodes), [-1, -1], shuffle=False)
    return model(batch.x, batch.blocks).softmax(1).detach().numpy()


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


@pytest.mark.parametrize("trials", [1, 2])
def test_a_finished_run_without_checkpoints_is_never_replaced(cli, tmp_path, trials):
    run, resume = tmp_path / "run", ("--out", "run", "--resume")
    cli("train", "data", "--out", run, *QUICK, "--trials", trials)
    for path in run.rglob("checkpoint.safetensors"):
        path.unlink()
    before = contents(run)
    random_dataset(60, seed=1).save("other")
    assert "other data" in cli.refuses("train", "other", *resume)
    assert "--lr" in cli.refuses("train", "data", *resume, "--lr", 1)
    assert "is missing" in cli.refuses("train", "data", *resume, "--epochs", 2)
    cli("train", "data", *resume, "--prefetch", 1)
    assert [path.name for path, content in contents(run).items() if before[path] != content] == ["config.json"]


def test_lost_weights_come_back_from_the_checkpoint(cli, run):
    before = contents(run)
    (run / "model.safetensors").unlink()
    cli("train", "data", "--out", run, "--resume")
    assert contents(run) == before


@pytest.mark.parametrize("record", ['{"name": "theirs"}', "[]", "not JSON"])
def test_another_tools_folder_is_left_alone(cli, tmp_path, record):
    (theirs := tmp_path / "theirs").mkdir()
    for name in ("run.json", "model.safetensors", "summary.json"):
        (theirs / name).write_text(record)
    before = contents(theirs)
    for flag in ("--resume", "--overwrite"):
        assert "not a run folder" in cli.refuses("train", "data", "--out", theirs, flag)
    assert contents(theirs) == before


def test_overwriting_keeps_what_only_looks_like_the_runs_own(cli, run):
    shutil.copytree(run, "copy")
    (run / ".notes.partial-list").write_text("mine")
    before = contents(kept := shutil.move("copy", run / "trial-1"))
    cli("train", "data", "--out", run, *QUICK, "--overwrite")
    assert "in the way" in cli.refuses("train", "data", "--out", run, *QUICK, "--overwrite", "--trials", 2)
    assert contents(kept) == before and (run / ".notes.partial-list").exists() and (run / "summary.json").exists()


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "model.safetensors"])
def test_zeroed_or_foreign_files_replace_nothing(cli, run, tmp_path, name):
    random_dataset(60, seed=1).save("other")
    cli("train", "other", "--out", "foreign", *QUICK)
    zeroed, foreign = (run / name).read_bytes()[:-200] + bytes(200), (tmp_path / "foreign" / name).read_bytes()
    for content, cause in ((zeroed, "is damaged"), (foreign, "belongs to another run")):
        (run / name).write_bytes(content)
        before = contents(run)
        for flags in ((), ("--epochs", 2)):
            assert f"{name} {cause}" in cli.refuses("train", "data", "--out", run, "--resume", *flags)
        assert name != "model.safetensors" or cause in cli.refuses("predict", run, "--out", "out.csv")
        assert contents(run) == before


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "model.safetensors"])
def test_a_change_of_any_byte_is_reported_or_harmless(cli, tmp_path, name):
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    path = tmp_path / "run" / name
    content, (tensors, facts) = path.read_bytes(), load_tensors(path)
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(content):
            for mask in (0x01, 1 << (1 + position % 7)):
                os.pwrite(file.fileno(), bytes([byte ^ mask]), position)
                try:
                    found, found_facts = load_tensors(path)
                except ft.InputError as error:
                    assert "damaged" in str(error)
                else:
                    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
                    assert found_facts.items() >= facts.items()
            os.pwrite(file.fileno(), bytes([byte]), position)


def test_tensors_of_every_kind_pass_their_checksum(tmp_path):
    tensors = {"none": torch.ones(0, 3), "one": torch.tensor(2), "flag": torch.tensor([True])}
    save_tensors(tmp_path / "file", tensors := tensors | {"é": torch.ones(3, 1, dtype=torch.bfloat16)}, a=(np.nan, 1))
    torch.testing.assert_close(load_tensors(tmp_path / "file")[0], tensors)


@pytest.mark.slow
def test_only_named_code_runs_from_the_working_directory(tmp_path):
    for name in ("org", "argparse", "colorama", "pickle", "triton"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'a').write(__name__)")
    (tmp_path / "mine.py").write_text("def build(*sizes):\n    import net\n    return net.Net(*sizes)")
    for arguments in (("info", "data"), ("train", "data", "--out=run", "--model=mine:build", "--nproc=2", *QUICK)):
        subprocess.run([*COMMAND, *map(str, arguments)], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert not (tmp_path / "ran").exists()


def test_stored_code_is_named_before_it_runs(cli, tmp_path):
    cli("train", "data", "--out", "run", *QUICK, "--model", "net.py:Net")
    assert "running" not in cli.warnings
    for number, command in enumerate((("predict", "run", "--out=x.csv"), ("train", "data", "--out=run", "--resume"))):
        (tmp_path / "net.py").write_text(f"{NET}\nimport sys\nprint('now {number}', file=sys.stderr)")
        cli(*command)
        assert cli.warnings.index(str(tmp_path / "net.py")) < cli.warnings.index(f"now {number}")


@pytest.mark.parametrize(
    ("launcher", "worker", "resumes"), [("first", "new", True), ("first", "old", False), ("second", "new", False)]
)
def test_only_new_workers_of_the_same_launcher_resume(cli, tmp_path, monkeypatch, launcher, worker, resumes):
    histories = []
    for member in (("first", "old"), (launcher, worker)):
        monkeypatch.setattr("fast_trainer.distributed._environment._launcher_and_worker", lambda m=member: m)
        cli("train", "data", "--out", "run", *QUICK, "--overwrite")
        histories.append(read_metrics(tmp_path / "run"))
    assert (histories[0] == histories[1]) == resumes


@pytest.mark.slow
def test_a_restart_that_nobody_counts_resumes(tmp_path):
    environment, histories = os.environ | {"PYTHONPATH": str(ROOT), "TORCHELASTIC_RESTART_COUNT": "0"}, []
    for _ in range(2):
        subprocess.run(
            [*COMMAND, "train", "data", "--out=run", "--overwrite", *map(str, QUICK)], env=environment, check=True
        )
        histories.append(read_metrics(tmp_path / "run"))
    assert histories[0] == histories[1] and json.loads((tmp_path / "run/run.json").read_text())["members"]


def test_the_next_prediction_removes_abandoned_scratch_but_not_what_is_in_use(cli, run, tmp_path):
    killed = """
import os, pathlib
from fast_trainer.core._files import scratch_folder, staged_file
with scratch_folder(pathlib.Path()) as scratch, staged_file(pathlib.Path("other.csv")):
    (scratch / "layer").touch()
    os.kill(os.getpid(), 9)
"""
    ended = subprocess.run([sys.executable, "-c", killed], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False)
    assert (ended.returncode, len(list(tmp_path.glob(".*")))) == (-signal.SIGKILL, 2)
    scores(cli)
    assert not list(tmp_path.glob(".*"))
    with scratch_folder(tmp_path) as scratch, staged_file(tmp_path / "out.parquet") as partial:
        scores(cli)
        assert set(tmp_path.glob(".*")) == {scratch, partial}


def test_what_cannot_fit_is_refused_before_anything_is_removed(cli, run, monkeypatch):
    before, command = contents(run), ("train", "data", "--out", run, "--overwrite")
    assert "trials" in cli.refuses(*command, "--trials", 1_000_000_000)
    assert "--hidden" in cli.refuses(*command, "--hidden", 1_000_000)
    monkeypatch.setattr(_model_size, "usable_memory", lambda: 4_000_000)
    assert "--hidden" in cli.refuses(*command, "--hidden", 400)
    assert contents(run) == before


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
