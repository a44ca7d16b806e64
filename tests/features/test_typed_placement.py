"""The GPU's sampler and rows on a typed graph. The host runs the kernels where there is no GPU."""

import pytest
import torch

import fast_trainer as ft
from fast_trainer.core._kernels import host_as_gpu
from fast_trainer.loading import _placement
from tests.helpers import partitioned
from tests.ranks import own_copy, refusal


def typed(**options):
    # The ranks import this module, and would take seconds to import PyG.
    from tests.typed_graphs import hetero_data

    data = hetero_data(**options)
    data["journal"].x = torch.ones(1, 5, dtype=torch.float16)
    data["journal", "prints", "paper"].edge_index = torch.tensor([[0] * 20, range(20)])
    edge_attr = "edge_attr" if options.get("edge_features") else None
    return ft.Dataset.from_pyg(data, edge_attr=edge_attr, time_attr=options.get("times") and "time")


def contents(loader):
    names = ("indptr", "indices", "src_id", "src_degree", "dst_degree", "e_id", "original_e_id")
    return [
        {
            "n_id": {name: nodes.tolist() for name, nodes in batch.n_id.items()},
            "x": {name: rows.tolist() for name, rows in batch.x.items()},
            "blocks": [
                {key: [getattr(block, name).tolist() for name in names] for key, block in layer.items()}
                for layer in batch.blocks
            ],
        }
        for batch in loader
    ]


def loader_of(dataset, **options):
    return ft.Loader(dataset, "train", [3, 2], 8, **options)


@pytest.fixture(scope="module")
def expected():
    return contents(loader_of(typed()))


@pytest.mark.parametrize("fraction", [0, 0.4, 1])
def test_the_gpu_sampler_gives_the_batches_of_the_cpu(expected, kernel_device, fraction):
    assert contents(loader_of(typed(), sampler="cuda", device=kernel_device, device_fraction=fraction)) == expected


@pytest.mark.parametrize("options", [{}, {"times": "edges"}, {"edge_features": True}])
def test_auto_leaves_times_and_edge_features_to_the_cpu(kernel_device, monkeypatch, options):
    monkeypatch.setattr(_placement, "free_memory", lambda device: 1 << 30)
    stream = loader_of(typed(**options), sampler="auto", device=kernel_device, device_fraction="auto")._stream
    assert type(stream.sampler).__name__ == ("HostSampler" if options else "GpuSampler")
    if options:
        assert "choose the sampler cpu" in refusal(loader_of, typed(**options), sampler="cuda", device=kernel_device)


def on_each_sampler(path):
    expected = contents(loader_of(own_copy(path)))
    with host_as_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_placement, "free_memory", lambda device: 1 << 30)
        loaders = [
            loader_of(own_copy(path), sampler="auto", device_fraction=1),
            loader_of(own_copy(path), sampler="cuda", device_fraction=0.5, cache="lookahead", cache_window=2),
        ]
        return [(type(loader._stream.sampler).__name__, contents(loader) == expected) for loader in loaders]


def test_ranks_sample_on_their_gpus_although_one_owns_no_journal(on_ranks, tmp_path):
    partitioned(typed(), tmp_path / "parts", 2, strategy="random")
    assert on_ranks(2, on_each_sampler, tmp_path / "parts") == [[("GpuSampler", True)] * 2] * 2
