import math
from collections import Counter
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fast_trainer as ft
from tests.helpers import as_lists, evaluation_batches, from_edges, random_dataset
from tests.sampling import slow_sampler


def one_batch(dataset, seeds, fanouts, **options):
    (batch,) = ft.Loader(dataset, seeds, fanouts, batch_size=10**6, shuffle=False, **options)
    return batch


@given(
    num_nodes=st.sampled_from([1, 2, 7, 64, 65, 300]),
    degree=st.sampled_from([0, 1, 4, 60, 200]),
    fanouts=st.lists(st.sampled_from([-1, 0, 1, 2, 5, 15, 70]), min_size=1, max_size=3),
    replace=st.booleans(),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.integers(0, 5),
    narrow_ids=st.booleans(),
)
def test_batches_equal_the_slow_samplers(
    each_instruction_set, num_nodes, degree, fanouts, replace, seed, epoch, narrow_ids
):
    dataset = random_dataset(num_nodes, degree, seed=seed)
    if narrow_ids:
        dataset = ft.Dataset.from_csr(dataset.indptr, dataset.indices.astype(np.int32))
    seeds = np.random.default_rng(seed).integers(0, num_nodes, 7).tolist()
    loader = ft.Loader(dataset, seeds, fanouts, 4, shuffle=False, seed=seed, replace=replace)
    loader.set_epoch(epoch)
    graph = (dataset.indptr.tolist(), dataset.indices.tolist())
    for step, batch in enumerate(loader):
        nodes, blocks = slow_sampler.sample(*graph, seeds[4 * step :][:4], fanouts, replace, seed, epoch, step)
        assert batch.n_id.tolist() == nodes
        found = [list(zip(*b.edge_index.tolist(), b.e_id.tolist(), strict=True)) for b in batch.blocks]
        assert found == blocks
        assert np.array_equal(batch.x, dataset.features(nodes))
    assert step == 1


def test_node_ids_far_apart_are_relabelled():
    nodes = [0, 63, 64, 4095, 4096, 262_143, 262_144, 299_999]
    batch = one_batch(from_edges(list(product(nodes, nodes)), 300_000), [4096], [-1, -1])
    assert batch.n_id.tolist() == [4096, *(node for node in nodes if node != 4096)]
    assert batch.n_id[batch.blocks[0].indices].tolist() == nodes * 8


def draws_of_many_nodes(degree, fanout, trials, **options):
    """Every node has the in-neighbours 0 to degree - 1."""
    dataset = ft.Dataset.from_csr(np.arange(trials + 1) * degree, np.tile(np.arange(degree), trials))
    batch = one_batch(dataset, np.arange(trials), [fanout], features=False, **options)
    return batch.n_id[batch.blocks[0].indices].view(trials, -1).tolist()


def assert_uniform(counts, outcomes, trials, p):
    assert set(counts) == set(outcomes)
    assert all(abs(n - trials * p) <= 5 * math.sqrt(trials * p * (1 - p)) for n in counts.values())


def test_every_pair_is_equally_likely_across_nodes():
    pairs = Counter(tuple(sorted(draw)) for draw in draws_of_many_nodes(5, 2, 50_000))
    assert_uniform(pairs, combinations(range(5), 2), 50_000, 0.1)


@pytest.mark.slow
def test_every_pair_is_equally_likely_across_seeds():
    star = from_edges([(source, 5) for source in range(5)], 6)
    pairs = Counter(tuple(one_batch(star, [5], [2], seed=seed).n_id[1:].tolist()) for seed in range(2000))
    assert_uniform(pairs, combinations(range(5), 2), 2000, 0.1)


@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (12, 11), (64, 5), (65, 15), (200, 64), (256, 150), (300, 70)])
def test_edges_are_distinct_and_equally_likely(degree, fanout):
    draws = draws_of_many_nodes(degree, fanout, 5000)
    assert {len(set(draw)) for draw in draws} == {fanout}
    assert_uniform(Counter(edge for draw in draws for edge in draw), range(degree), 5000, fanout / degree)


def test_draws_that_share_a_random_word_are_independent():
    subsets = Counter(tuple(sorted(draw)) for draw in draws_of_many_nodes(9, 6, 50_000))
    assert_uniform(subsets, combinations(range(9), 6), 50_000, 1 / 84)


def test_draws_with_replacement_are_independent_and_may_exceed_the_degree():
    triples = Counter(map(tuple, draws_of_many_nodes(2, 3, 20_000, replace=True)))
    assert_uniform(triples, product(range(2), repeat=3), 20_000, 1 / 8)


def test_shuffles_are_uniform():
    loader = ft.Loader(from_edges([], 3), [0, 1, 2], [1], 3)
    orders = Counter(tuple(next(iter(loader)).n_id.tolist()) for _ in range(1200))
    assert_uniform(orders, permutations(range(3)), 1200, 1 / 6)


def test_a_repeated_seed_gets_a_row_each():
    batch = one_batch(from_edges([(1, 0), (2, 0)], 3), [0, 0], [-1])
    assert (batch.batch_size, batch.n_id.tolist()) == (2, [0, 0, 1, 2])
    assert batch.blocks[0].edge_index.tolist() == [[2, 3, 2, 3], [0, 0, 1, 1]]


def test_only_in_edges_are_followed():
    dataset = from_edges([(3, 1)], 4)
    assert one_batch(dataset, [3], [5]).blocks[0].edge_index.shape == (2, 0)
    assert one_batch(dataset, [1], [5]).n_id.tolist() == [1, 3]


def test_the_last_isolated_node_is_predicted_and_ids_beyond_raise():
    dataset = from_edges([(0, 1), (4, 3)], 6, x=np.eye(6))
    batch = one_batch(dataset, [5], [2, 2])
    assert ft.build_model("sage", 6, 4, 3, 2)(batch.x, batch.blocks).isfinite().tolist() == [[True] * 3]
    for seed in (6, -1, 2**40, np.uint64(2**64 - 1)):
        with pytest.raises(ft.InputError, match=f"id {seed}, but ids run from 0 to 5"):
            one_batch(dataset, [seed], [2])


def test_a_mask_is_not_read_as_ids():
    dataset, mask = from_edges([], 4), [False, True, False, True]
    for form in (mask, np.array(mask), torch.tensor(mask)):
        assert one_batch(dataset, form, [1]).n_id.tolist() == [1, 3]
    with pytest.raises(ft.InputError, match="must have 4 entries"):
        one_batch(dataset, np.array(mask[:3]), [1])
    with pytest.raises(ft.InputError, match="must hold integers"):
        one_batch(dataset, [1.0], [1])


def test_threads_and_prefetch_do_not_change_batches():
    dataset = random_dataset(500)
    epochs = [
        [as_lists(b) for b in ft.Loader(dataset, "train", [3, 2], 16, num_threads=threads, prefetch=prefetch)]
        for threads, prefetch in [(1, None), (2, None), (5, None), (2, 0), (5, 100)]
    ]
    assert all(epoch == epochs[0] for epoch in epochs)


def test_each_pass_has_another_order_and_other_neighbours():
    dataset = random_dataset()
    shuffled = ft.Loader(dataset, "train", [2], 1000)
    first, second = (next(iter(shuffled)).n_id[:120].tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == dataset.splits["train"].tolist()
    in_order = ft.Loader(dataset, "train", [2], 1000, shuffle=False)
    assert next(iter(in_order)).blocks[0].e_id.tolist() != next(iter(in_order)).blocks[0].e_id.tolist()


def test_evaluation_does_not_depend_on_batch_or_epoch():
    dataset, model = random_dataset(), ft.build_model("sage", 8, 8, 3, 2).eval()

    def outputs(loader):
        return torch.cat([model(batch.x, batch.blocks) for batch in loader])

    small, large = (evaluation_batches(dataset, "test", [2, 2], size) for size in (3, 100))
    for _ in range(2):
        torch.testing.assert_close(outputs(small), outputs(large))


def test_a_block_unpacks_and_knows_the_whole_graph():
    edges = [(1, 0), (2, 0), (0, 2), (3, 2), (3, 2)]
    dataset = from_edges(edges, 4, edge_weight=[0.5, 1.5, 2.5, 3.5, 4.5])
    (block,) = one_batch(dataset, [2], [-1]).blocks
    edge_index, e_id, size = block
    assert (edge_index.tolist(), e_id, size) == ([[1, 2, 2], [0, 0, 0]], None, (3, 1))
    assert (block[0] is edge_index, block[2]) == (True, (3, 1))
    assert (block.src_id.tolist(), block.e_id.tolist()) == ([2, 0, 3], [2, 3, 4])
    assert (block.src_degree.tolist(), block.dst_degree.tolist()) == ([3, 2, 0], [3])
    assert block.edge_weight.tolist() == [2.5, 3.5, 4.5]
    assert one_batch(dataset, [2], [-1], edge_ids=True).blocks[0][1].tolist() == [2, 3, 4]
