import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import fast_trainer as ft
from fast_trainer.models import _graph_shape
from fast_trainer.models._typed_gnns import embeddings_of
from tests.models.slow_typed_model import slow_output
from tests.typed_graphs import hetero_data, typed_dataset

MODELS = pytest.mark.parametrize("name", ["sage", "gat"])


def model_of(name, dataset, num_layers=2, **options):
    torch.manual_seed(0)
    return ft.build_model(name, dataset.in_channels, 8, 3, num_layers, dropout=0, dataset=dataset, **options)


def outputs_of(model, dataset, seeds, fanouts=(-1, -1), device="cpu"):
    (batch,) = ft.Loader(dataset, seeds, fanouts, len(seeds), shuffle=False, device=device)
    return model(batch.x, batch.blocks, batch.get("node_age"))


def gradients_of(model, outputs):
    """It fails if a parameter is not used."""
    weights = torch.linspace(-1, 1, outputs.numel(), device=outputs.device).view_as(outputs)
    return torch.autograd.grad((outputs * weights).sum(), list(model.parameters()))


def check_against_twin(model, dataset, data, seed_type, seeds, times):
    inputs = {name: torch.tensor(dataset.features(np.arange(n), type=name)) for name, n in dataset.node_types.items()}
    expected = torch.stack([slow_output(model, data, inputs, seed_type, *at) for at in zip(seeds, times, strict=True)])
    found = outputs_of(model, dataset, seeds, [-1] * len(model.convs))
    torch.testing.assert_close(found, expected)
    gradients = gradients_of(model, found)
    (expected * torch.linspace(-1, 1, expected.numel()).view_as(expected)).sum().backward()
    for gradient, parameter in zip(gradients, model.parameters(), strict=True):
        torch.testing.assert_close(gradient, torch.zeros_like(gradient) if parameter.grad is None else parameter.grad)


@MODELS
@pytest.mark.parametrize(
    ("times", "edge_features", "num_layers"), [(None, False, 3), (None, True, 2), ("both", True, 2)]
)
def test_outputs_and_gradients_equal_the_slow_twin(name, times, edge_features, num_layers):
    options, seeds = {"papers": 12, "times": times, "edge_features": edge_features}, [0, 3, 3, 7, 11]
    data, dataset = hetero_data(**options), typed_dataset(**options)
    now = data["paper"].time[seeds].tolist() if times else [None] * len(seeds)
    check_against_twin(model_of(name, dataset, num_layers), dataset, data, "paper", seeds, now)


@MODELS
def test_a_graph_without_types_reads_its_edge_features(name):
    cites = hetero_data(papers=12, edge_features=True)["cites"]
    flat, data = Data(x=torch.randn(12, 5), edge_index=cites.edge_index, edge_attr=cites.edge_attr), HeteroData()
    data["node", "edge", "node"].update(cites.to_dict())
    dataset = ft.Dataset.from_pyg(flat, edge_attr="edge_attr")
    check_against_twin(model_of(name, dataset), dataset, data, "node", [0, 5, 11], [None] * 3)


@MODELS
@pytest.mark.parametrize("seed_type", ["user", "item"])
def test_a_type_that_no_relation_leads_to_keeps_a_state(name, seed_type):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(3, 4), torch.randn(9, 2)
    data[seed_type].y = torch.arange(data[seed_type].num_nodes) % 3
    data["user", "buys", "item"].edge_index = torch.tensor([[0, 0, 1, 2, 2], [1, 2, 2, 5, 8]])
    dataset = ft.Dataset.from_pyg(data)
    check_against_twin(model_of(name, dataset), dataset, data, seed_type, [0, 1, 2], [None] * 3)


@MODELS
@pytest.mark.parametrize("times", [None, "both"])
def test_a_seed_alone_gets_the_same_output_and_gives_every_weight_a_gradient(name, times):
    dataset = typed_dataset(papers=12, times=times, edge_features=True)
    model = model_of(name, dataset)
    together = outputs_of(model, dataset, list(range(12)))
    for seed in (0, 4, 11):  # The last paper has no edges.
        alone = outputs_of(model, dataset, [seed])
        torch.testing.assert_close(alone[0], together[seed], rtol=0, atol=1e-6)
        assert all(gradient.isfinite().all() for gradient in gradients_of(model, alone))


@MODELS
def test_the_kernels_equal_the_cpu_operators(name, request):
    dataset, seeds = typed_dataset(papers=12, times="both", edge_features=True), list(range(12))
    model = model_of(name, dataset)
    expected = outputs_of(model, dataset, seeds)
    of_weights = gradients_of(model, expected)
    request.getfixturevalue("host_gpu")
    found = outputs_of(model, dataset, seeds)
    torch.testing.assert_close((found, gradients_of(model, found)), (expected, of_weights))


@pytest.mark.gpu
@MODELS
def test_a_gpu_equals_the_cpu(name):
    dataset, seeds = typed_dataset(times="both", edge_features=True), list(range(60))
    model = model_of(name, dataset)
    expected = outputs_of(model, dataset, seeds)
    of_weights = gradients_of(model, expected)
    found = outputs_of(model.cuda(), dataset, seeds, device="cuda")
    torch.testing.assert_close((found, gradients_of(model, found)), (expected, of_weights), check_device=False)


def test_only_small_bare_types_without_times_get_learned_rows(monkeypatch):
    def embedded(dataset, **options):
        return list(embeddings_of(model_of("sage", dataset, **options)))

    untimed, timed = typed_dataset(), typed_dataset(times="edges")
    assert (embedded(untimed), embedded(untimed, node_embeddings="off")) == (["place"], [])
    assert (embedded(timed), embedded(timed, node_embeddings="on")) == ([], ["place"])
    monkeypatch.setattr(_graph_shape, "MOST_EMBEDDED_NODES", 3)
    assert embedded(untimed) == []


def test_a_model_that_does_not_fit_the_batch_says_so():
    dataset = typed_dataset(times="both")
    batch = next(iter(ft.Loader(dataset, "train", [2, 2], 4)))
    with pytest.raises(ft.InputError, match="pass dataset="):
        ft.build_model("sage", dataset.in_channels, 8, 3, 2)
    with pytest.raises(ft.InputError, match="choose sage or gat"):
        model_of("gin", dataset)
    with pytest.raises(ft.InputError, match="The batch is typed"):
        ft.build_model("sage", 6, 8, 3, 2)(batch.x, batch.blocks)
    with pytest.raises(ft.InputError, match="node_age="):
        model_of("sage", dataset)(batch.x, batch.blocks)
