"""Steps that are replayed as CUDA graphs: emulated on the host, and for real where there is a GPU."""

import dataclasses
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import SAGEConv

import fast_trainer as ft
from fast_trainer.sampling._gpu_sampler import GpuSampler
from fast_trainer.sampling._room import Room
from fast_trainer.training.loop._loop import Loop
from tests.emulation import Graph, Launches, emulated_gpu
from tests.helpers import random_dataset, read_metrics, write_subgraphs
from tests.ranks import refusal

CONFIG = ft.TrainConfig(
    fanouts=[4, 3], batch_size=32, hidden=16, epochs=3, lr=0.01, device="cpu", threads=1, progress=False
)


class Losses(list):
    def __init__(self, stop_after=None):
        self.stop_after = stop_after

    def on_step(self, record):
        self.append(record["loss"])
        if len(self) == self.stop_after:
            raise KeyboardInterrupt


def trained(dataset, model, out=None, resume=False, losses=None, **options):
    """Each step's loss, and the best weights."""
    losses = Losses() if losses is None else losses
    trainer = ft.Trainer(dataset, model, dataclasses.replace(CONFIG, **options), out, resume=resume, callbacks=[losses])
    trainer.fit()
    return list(losses), {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}


def little_room(monkeypatch):
    """Buffers that batches outgrow, in the sampler and in the step. Returns a list of the samples that were redone."""
    redone, if_it_fitted = [], GpuSampler._if_it_fitted

    def watched(sampler, launched):
        sample = if_it_fitted(sampler, launched)
        redone.extend([launched.step] * (sample is None))
        return sample

    def too_small(batches):
        return Room.around(batches).times(0.7)

    monkeypatch.setattr("fast_trainer.training._stepping.Room", type("Small", (Room,), {"around": too_small}))
    monkeypatch.setattr("fast_trainer.sampling._gpu_sampler.BATCHES_SEEN_AHEAD", 1)
    monkeypatch.setattr("fast_trainer.sampling._room._MARGIN", 1.0)
    monkeypatch.setattr("fast_trainer.sampling._room._GRANULE", 4)
    monkeypatch.setattr(GpuSampler, "_if_it_fitted", watched)
    return redone


@pytest.fixture(params=["generated", pytest.param("cora", marks=pytest.mark.slow)])
def dataset(request):
    return (
        ft.Dataset.open(request.getfixturevalue("cora")) if request.param == "cora" else random_dataset(240, width=12)
    )


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_replayed_steps_equal_eager_ones_through_all_that_varies(
    request, monkeypatch, tmp_path, dataset, model, kernel_name
):
    """With dropout, a short last batch, batches that outgrow their room, a falling rate and a resumed run."""
    options = {"seed": 1, "plateau_patience": 1, "epochs": 4, "checkpoint_steps": 1, "device": kernel_name}
    # Every epoch after the first counts as no better, so the rate falls.
    monkeypatch.setattr("fast_trainer.training.loop._selection.merit", lambda scores, metric: (0, 0))
    assert len(dataset.splits["train"]) % CONFIG.batch_size
    # On the host, the reference is the CPU's ordinary path, with no kernel at all.
    expected, _ = trained(dataset, model, cuda_graph="off", sampler="cpu", **options)

    graphs = request.getfixturevalue("host_gpu") if kernel_name == "cpu" else None
    redone = little_room(monkeypatch)
    options |= {"cuda_graph": "on", "sampler": "cuda", "device_fraction": 1}
    losses, _ = trained(dataset, model, tmp_path / "whole", **options)
    assert losses == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert [epoch["lr"] for epoch in read_metrics(tmp_path / "whole")] == [0.01, 0.01, 0.005, 0.0025]
    assert redone
    if graphs is not None:
        steps = [graph for graph in graphs if any("adam" in name for name in graph.names)]
        assert sum(graph.replays for graph in steps) >= len(losses) and len(steps) > 1

    with pytest.raises(KeyboardInterrupt):
        trained(dataset, model, tmp_path / "resumed", losses=Losses(stop_after=13), **options)
    rest, _ = trained(dataset, model, tmp_path / "resumed", resume=True, **options)
    assert 0 < len(rest) < len(losses) and rest == losses[-len(rest) :]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_name(request):
    return request.param


def test_a_sage_step_needs_at_most_90_launches_and_no_host_read(host_gpu, monkeypatch):
    """From the seeds to the update, with the sampler, the gather and the padding."""
    launches, marks, train_epoch, step = Launches(), [], Loop._train_epoch, Loop._step

    def counted(loop, on_step):
        with launches.counting() if loop.epochs_done else warnings.catch_warnings():
            train_epoch(loop, on_step)

    monkeypatch.setattr(Loop, "_train_epoch", counted)
    monkeypatch.setattr(Loop, "_step", lambda *arguments: (step(*arguments), marks.append(len(launches.names))))
    options = {"cuda_graph": "on", "sampler": "cuda", "device_fraction": 1, "fanouts": [4, 3, 2], "epochs": 2}
    ft.Trainer(random_dataset(500, width=12), "sage", dataclasses.replace(CONFIG, **options)).fit()
    names = launches.names[marks[-6] : marks[-5]]
    assert {"PlaceSeeds", "PadArrays"} < set(names) and any("adam" in name for name in names)
    # A GPU also copies the labels, the seed offsets and the sample's sizes.
    assert len(names) + 3 <= 90, names
    assert not any("_local_scalar" in name or "nonzero" in name for name in names)


@pytest.mark.parametrize("model", ["jknet", "sage-res-inception", "glass"])
@pytest.mark.parametrize("sampler", ["cpu", "cuda"])
def test_the_other_models_are_replayed_too(kernel_device, model, sampler):
    options = {"device": kernel_device, "sampler": sampler, "epochs": 1}
    losses, weights = trained(random_dataset(), model, cuda_graph="on", **options)
    expected, eager_weights = trained(random_dataset(), model, cuda_graph="off", **options)
    assert losses == pytest.approx(expected, rel=1e-3)
    for name in filter(lambda name: "running_var" in name, weights):
        torch.testing.assert_close(weights[name], eager_weights[name], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ({"y": np.random.default_rng(0).random(200)}, {"fuse": "off", "labor": True}),
        ({"y": np.random.default_rng(0).integers(2, size=(200, 3))}, {"class_weights": "balanced", "replace": True}),
        ({"edge_weight": np.linspace(0.1, 1, random_dataset().num_edges)}, {"fanouts": [-1, 2]}),
        ({}, {"precision": "tf32"}),
        ({}, {"precision": "bfloat16"}),
    ],
    ids=["regression", "multilabel", "weights", "tf32", "bfloat16"],
)
def test_every_task_ignores_the_padding(kernel_device, labels, options):
    options |= {"device": kernel_device, "sampler": "cuda", "epochs": 1}
    losses, expected = (
        trained(random_dataset(**labels), "gcn", cuda_graph=when, **options)[0] for when in ("on", "off")
    )
    assert losses == pytest.approx(expected, rel=3e-2 if "precision" in options else 1e-3)
    assert not torch.backends.cuda.matmul.allow_tf32


class PygModel(nn.Module):
    """As users write it: PyG's layers on edge_index, with torch's batch norm and dropout."""

    def __init__(self, dropout=0.0, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.convs, self.norm = nn.ModuleList([SAGEConv(8, 8), SAGEConv(8, 3)]), nn.BatchNorm1d(8)
        self.register_buffer("average", torch.zeros(8))
        self.dropout, self.fault, self.calls, self.scale = dropout, fault, 0, 1.0

    def forward(self, x, blocks):
        x = F.dropout(self.norm(self._conv(0, x * self.scale, blocks[0])).relu(), self.dropout, self.training)
        return self._conv(1, self.fault(self, x) if self.fault and self.training else x, blocks[1])

    def _conv(self, i, x, block):
        edge_index, _, size = block
        return self.convs[i]((x, x[: size[1]]), edge_index)


def test_a_users_model_is_replayed(kernel_device):
    losses, expected = (
        trained(random_dataset(), PygModel(), device=kernel_device, cuda_graph=w)[0] for w in ("on", "off")
    )
    assert losses == pytest.approx(expected, rel=2e-3)
    first, second = (
        trained(random_dataset(), PygModel(0.5), device=kernel_device, cuda_graph="on")[0] for _ in range(2)
    )
    assert first == pytest.approx(second, rel=2e-3) and first != pytest.approx(losses, rel=2e-3)


def count_calls(model, x):
    model.calls += 1
    return x * min(1, model.calls / 5)


def move_a_buffer(model, x):
    model.average = 0.5 * model.average + x[0].detach()
    return x - model.average


FAULTS = {
    "reads a tensor's value": lambda model, x: x / float(x[0].detach().abs().max() + 1),
    "padding the batch changes": lambda model, x: x - x.mean(0),
    "changes the attribute calls": count_calls,
    "changes the attribute average": move_a_buffer,
    "from Python or NumPy": lambda model, x: x if random.random() < 2 else -x,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_model_that_cannot_be_replayed_runs_eagerly_and_unharmed(kernel_device, reason):
    def losses(when):
        return trained(
            random_dataset(), PygModel(fault=FAULTS[reason]), device=kernel_device, cuda_graph=when, epochs=1
        )[0]

    with pytest.warns(UserWarning, match=f"without a CUDA graph.*{reason}"):
        assert losses("auto") == pytest.approx(losses("off"), rel=1e-4)
    assert reason in refusal(losses, "on", kind=ft.TrainingError)


@pytest.mark.gpu
def test_training_goes_on_after_cuda_breaks_a_capture_off():
    def wait(model, x):
        torch.cuda.current_stream().synchronize()
        return x

    with pytest.warns(UserWarning, match="without a CUDA graph"):
        losses, _ = trained(random_dataset(), PygModel(0.5, wait), device="cuda")
    expected, _ = trained(random_dataset(), PygModel(0.5), device="cuda", cuda_graph="off")
    assert losses == pytest.approx(expected, rel=2e-3)
    torch.cuda.empty_cache()


def test_a_parameter_that_is_not_contiguous_resumes(kernel_device, tmp_path):
    def losses(folder, **options):
        model = PygModel()
        model.convs[0].lin_l.weight.data = model.convs[0].lin_l.weight.data.T
        options |= {"device": kernel_device, "cuda_graph": "off", "checkpoint_steps": 1}
        return trained(random_dataset(), model, tmp_path / folder, **options)[0]

    with pytest.raises(KeyboardInterrupt):
        losses("resumed", losses=Losses(stop_after=3))
    rest = losses("resumed", resume=True)
    assert rest == pytest.approx(losses("whole")[-len(rest) :], rel=1e-4)


def test_a_replay_that_differs_is_noticed(host_gpu, monkeypatch):
    """The counter lies outside the model, so only the comparison can find that the graph froze it."""
    ticks = iter(range(10**6))
    model = PygModel(fault=lambda model, x: x * (1 + next(ticks) // 4))
    with pytest.warns(UserWarning, match="a replayed step gives other results"):
        trained(random_dataset(), model, epochs=1)


def test_a_change_by_a_callback_is_captured_anew(kernel_device):
    class Rescale(Losses):
        def on_epoch(self, record):
            self.model.scale = 3.0

    def losses(when):
        callback = Rescale()
        callback.model = PygModel()
        return trained(random_dataset(), callback.model, losses=callback, device=kernel_device, cuda_graph=when)[0]

    assert losses("on") == pytest.approx(losses("off"), rel=2e-3)


def test_the_emulation_freezes_scalars_misses_moved_buffers_and_refuses_reads():
    state = {"scale": 2.0, "x": torch.ones(3), "total": torch.zeros(3)}
    graph, first_x = Graph(lambda: state["total"].add_(state["x"] * state["scale"])), state["x"]
    assert state["total"].tolist() == [0, 0, 0]
    state |= {"scale": 10.0, "x": torch.zeros(3)}
    first_x[0] = 4
    graph.replay()
    assert state["total"].tolist() == [8, 2, 2]
    for read in (float, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.nonzero, lambda x: x[x > 0]):
        assert "on the host" in refusal(Graph, lambda read=read: read(torch.ones(1)), kind=RuntimeError)


def test_what_rules_graphs_out_is_named(cli, tiny, tmp_path, host_gpu):
    cli("import", write_subgraphs(tmp_path / "folder"), "--out", tmp_path / "subgraphs")
    train = ("train", tmp_path / "subgraphs", "--out", tmp_path / "run", "--epochs", 1)
    assert "subgraphs are pooled" in cli.refuses(*train, "--cuda-graph", "on") and not (tmp_path / "run").exists()
    cli(*train)
    assert "without a CUDA graph, because subgraphs" in cli.warnings


def test_a_cpu_takes_no_graph_and_says_nothing(cli, tiny, tmp_path):
    train = ("train", tiny, "--out", tmp_path / "run", "--epochs", 1, "--device", "cpu", "--no-progress")
    assert "not a GPU" in cli.refuses(*train, "--cuda-graph", "on")
    cli(*train, "--precision", "tf32")
    assert cli.warnings == ""


def replayed_on_a_rank(batch_size):
    with emulated_gpu() as graphs:
        _, weights = trained(random_dataset(), "sage", cuda_graph="on", dropout=0, batch_size=batch_size, epochs=2)
    return weights, len(graphs)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [32, 17])
def test_two_ranks_replay_their_passes_and_equal_one(on_ranks, batch_size):
    """With 17, the last batch has one example, and so a rank without any."""
    (expected, _), ranks = replayed_on_a_rank(batch_size), on_ranks(2, replayed_on_a_rank, batch_size)
    for weights, num_graphs in ranks:
        assert num_graphs > 0
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)
