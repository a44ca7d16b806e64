"""The GPU sampler's buffers of fixed room, against the host's sampler."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fast_trainer as ft
from fast_trainer.core import _capture
from fast_trainer.data._examples import Seeds
from fast_trainer.data._sets import PLAIN_EDGES, only
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu
from fast_trainer.sampling._gpu_sampler import GpuSampler
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._room import Room
from fast_trainer.sampling._step import Hop, Step
from tests.helpers import random_dataset
from tests.typed_graphs import typed_dataset

NUM_NODES = 3000


def growing_steps(fanouts, **options):
    """Steps with few seeds, which set the room, and then others that outgrow it in their seeds or only further out."""
    random = np.random.default_rng(0)
    for number, count in enumerate([2] * 12 + [20, 31, 0, 30, 5, 200, 1, 200]):
        seeds = random.integers(NUM_NODES, size=count)
        hops = [
            {PLAIN_EDGES: Hop(fanout, key=2**64 - 1 - 7 * number - hop, **options)}
            for hop, fanout in enumerate(fanouts)
        ]
        yield Step(Seeds.of_nodes("node", seeds), hops, 0, seeds, np.zeros_like(seeds))


def listed(sample):
    arrays = [*sample.nodes.values(), *(part for hops in sample.hops for hop in hops.values() for part in hop)]
    return [array.tolist() if isinstance(array, torch.Tensor) else array for array in arrays]


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize(
    ("fanouts", "fuse", "options"),
    [
        ([5, 4, 3], None, {}),
        ([-1, -1], None, {}),
        ([4, 3], "gcn", {"labor": True}),
        ([3, -1], "mean", {"replace": True}),
    ],
)
def test_a_sample_that_outgrows_its_room_is_redone_whole(kernel_device, graphed, fanouts, fuse, options):
    data = random_dataset(NUM_NODES)._data
    first_hop, device = fuse and FirstHop.of(fuse, data), torch.empty(0, device=kernel_device).device
    sampler = GpuSampler(Gpu(device), data, first_hop, prefetch=2, graphed=graphed)
    found = list(sampler.samples(growing_steps(fanouts, **options)))
    expected = HostSampler(data, len(fanouts), first_hop=first_hop).samples(growing_steps(fanouts, **options))
    assert list(map(listed, found)) == list(map(listed, expected))


@pytest.mark.parametrize(("graphed", "options"), [(False, {"labor": True}), (True, {"replace": True})])
def test_the_kernels_sample_a_typed_graph_as_the_host_does(kernel_device, graphed, options):
    data, device = typed_dataset(papers=NUM_NODES)._data, torch.empty(0, device=kernel_device).device

    def typed_steps():
        for step in growing_steps([3, -1, 2], **options):
            draws = [only(hop) for hop in step.hops]
            hops = [
                {key: draw._replace(key=draw.key - 99 * n) for n, key in enumerate(data.edge_sets)} for draw in draws
            ]
            yield step._replace(seeds=Seeds.of_nodes("paper", step.examples), hops=hops)

    sampler = GpuSampler(Gpu(device), data, None, prefetch=2, graphed=graphed)
    assert list(map(listed, sampler.samples(typed_steps()))) == list(
        map(listed, HostSampler(data, 3).samples(typed_steps()))
    )


def test_a_sampler_that_cannot_be_captured_warns_and_goes_on(host_gpu, monkeypatch):
    monkeypatch.setattr(_capture, "capture", lambda work, device: lambda: None)
    data = random_dataset(NUM_NODES)._data
    sampler = GpuSampler(Gpu(torch.device("cpu")), data, None, prefetch=2, graphed=True)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        found = list(sampler.samples(growing_steps([3])))
    assert list(map(listed, found)) == list(map(listed, HostSampler(data, 1).samples(growing_steps([3]))))


def test_blocks_look_up_their_extras_on_the_device(kernel_device):
    weights = np.linspace(0, 1, random_dataset().num_edges)
    options = {"dataset": random_dataset(edge_weight=weights), "fanouts": [-1, 3], "batch_size": 50, "labor": True}
    for ours, theirs in zip(
        ft.Loader(**options, sampler="cuda", device=kernel_device), ft.Loader(**options), strict=True
    ):
        for name in ("src_id", "src_degree", "dst_degree", "e_id", "edge_weight"):
            for found, expected in zip(ours.blocks, theirs.blocks, strict=True):
                assert getattr(found, name).device == ours.x.device
                assert torch.equal(getattr(found, name).cpu(), getattr(expected, name))


@given(st.lists(st.lists(st.integers(0, 300), min_size=5, max_size=5), min_size=1, max_size=4))
def test_room_holds_its_batches_in_sizes_that_all_differ(rows):
    batches = [Room(tuple(sorted(row[:3])), tuple(row[3:])) for row in rows]
    for room in (Room.around(batches), Room.around(batches).times(1.25)):
        assert all(map(room.holds, batches))
        assert len({*room.nodes, *room.edges}) == 5 and list(room.nodes) == sorted(room.nodes)
