"""Loaders and batches that are copied, pickled or sent to another process."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import fast_trainer as ft
from tests.helpers import as_lists, random_dataset

COPIES = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}


def weighted(num_nodes, least_weight=0.1):
    num_edges = random_dataset(num_nodes).num_edges
    return random_dataset(num_nodes, edge_weight=np.random.default_rng(0).uniform(least_weight, 1, num_edges))


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("options", [{}, {"replay": True}, {"device_fraction": 0.5, "cache": "degree"}], ids=str)
def test_a_copied_loader_goes_on_from_the_same_epoch_by_itself(copied, options):
    loader = ft.Loader(random_dataset(), "train", [3, 2], 50, seed=4, **options)
    list(loader)
    twin = copied(loader)
    assert len(twin) == len(loader)
    ahead = [list(map(as_lists, twin)) for _ in range(2)]
    assert [list(map(as_lists, loader)) for _ in range(2)] == ahead


def test_a_loader_of_a_saved_dataset_is_pickled_without_the_graph(tiny):
    assert len(pickle.dumps(ft.Loader(ft.Dataset.open(tiny), [1, 2]))) < 2000


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("fuse", [None, "gcn"])
def test_a_pickled_batch_is_small_and_keeps_all_that_models_read(copied, fuse):
    (batch,) = ft.Loader(weighted(50_000), [1, 2], [3, 3], fuse=fuse, edge_ids=True)
    assert len(pickle.dumps(batch)) < 20_000
    twin, model = copied(copied(batch)).to("cpu"), ft.build_model("gcn", 8, 8, 3, 2).eval()
    for name in ("src_id", "src_degree", "dst_degree", "e_id", "edge_weight"):
        assert all(
            torch.equal(getattr(a, name), getattr(b, name)) for a, b in zip(twin.blocks, batch.blocks, strict=True)
        )
    assert torch.equal(twin.blocks[1][1], batch.blocks[1].e_id)
    assert torch.equal(model(twin.x, twin.blocks), model(batch.x, batch.blocks))


def test_a_batch_with_negative_weights_can_be_pickled():
    (batch,) = ft.Loader(weighted(100, least_weight=-1), [1, 2], [3])
    twin = COPIES["pickle"](batch)
    assert torch.equal(twin.blocks[0].edge_weight, batch.blocks[0].edge_weight)
    with pytest.raises(ft.InputError, match="negative edge weights"):
        ft.build_model("gcn", 8, 8, 3, 1)(twin.x, twin.blocks)


class Seeds(IterableDataset):
    def __init__(self, new_loader):
        self._new_loader = new_loader

    def __iter__(self):
        return (batch.n_id[: batch.batch_size].tolist() for batch in self._new_loader())


def through_workers(new_loader, num_workers):
    options = {"batch_size": None, "num_workers": num_workers, "multiprocessing_context": "fork"}
    batches = iter(DataLoader(Seeds(new_loader), **options))
    try:
        return sorted(seed for seeds in batches for seed in seeds)
    finally:
        # After an error, the garbage collector would end the workers, and wait five seconds for each in a later test.
        batches._shutdown_workers()


def test_workers_that_would_each_give_every_batch_are_refused():
    loader = ft.Loader(random_dataset(), np.arange(40), [2], 8)
    with pytest.raises(ft.InputError, match="2 workers would give all batches"):
        through_workers(lambda: loader, 2)
    loader.set_epoch(1)
    assert through_workers(lambda: loader, 1) == list(range(40))


def test_each_worker_may_build_a_loader_of_its_own():
    def own_share():
        return ft.Loader(dataset, np.arange(torch.utils.data.get_worker_info().id, 40, 2), [2], 8)

    dataset = random_dataset()
    assert through_workers(own_share, 2) == list(range(40))
