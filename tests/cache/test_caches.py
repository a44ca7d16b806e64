import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fast_trainer as ft
from fast_trainer.cache._access import access_probability
from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.cache._ranking import highest_first, ranking_of
from fast_trainer.core._book import RangePartitionBook
from tests.cache.slow_caches import slow_misses, slow_vip
from tests.helpers import from_edges, sampled_nodes, workload_of

NODE = st.integers(0, 11)


@given(
    st.lists(st.tuples(NODE, NODE), max_size=60),
    st.sets(NODE, min_size=1),
    st.integers(1, 12),
    st.lists(st.integers(-1, 4), min_size=1, max_size=3),
)
def test_vip_equals_its_formula(edges, seeds, batch_size, fanouts):
    workload = workload_of(from_edges(edges, 12, splits={"train": sorted(seeds)}), fanouts, batch_size)
    expected = slow_vip(edges, 12, seeds, min(1, batch_size / len(seeds)), fanouts)
    np.testing.assert_allclose(access_probability(workload)["node"], expected, rtol=1e-5, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("replace", [False, True])
def test_vip_is_exact_for_one_hop_with_independent_seeds(replace):
    random = np.random.default_rng(0)
    edges = [(u, v) for u in range(30) for v in range(30) if u != v and random.random() < 0.2]
    dataset, counts, trials = from_edges(edges, 30, splits={"train": np.arange(20)}), np.zeros(30), 3000
    for trial in range(trials):
        seeds = np.flatnonzero(random.random(20) < 0.25)
        for nodes in sampled_nodes(workload_of(dataset, [3], 20, examples=seeds, replace=replace), trial):
            counts[nodes] += 1
    expected = access_probability(workload_of(dataset, [3], 5, replace=replace))["node"]
    assert (np.abs(counts / trials - expected) <= 4 * np.sqrt(expected * (1 - expected) / trials)).all()


@given(
    st.lists(st.lists(st.lists(st.integers(0, 29), max_size=12), max_size=12), min_size=1, max_size=3),
    st.permutations([*range(8), *range(14, 30)]),
    st.integers(0, 25),
    st.integers(0, 6),
)
def test_the_caches_equal_a_slow_belady(epochs, ranking, capacity, window):
    book, ranking = RangePartitionBook((0, 8, 14, 14, 30)), ranking[:22]
    planner = FetchPlanner(book, 1, np.array(ranking), capacity, window)
    held, misses = planner.first_held.copy(), []
    for batches in epochs:
        planned = [entry for batch in batches for entry in planner.add(batch, np.array(batch, np.int64))]
        for batch, plan in [*planned, *planner.finish()]:
            requests = plan.requests()
            assert np.concatenate([np.arange(8, 14), held, requests])[plan.rows()].tolist() == batch
            assert np.array_equal(book.owners(requests), np.repeat(np.arange(4), plan.counts()))
            held[plan.slots()] = requests[plan.kept()]
            misses.append(sorted(requests))
    assert misses == list(map(sorted, slow_misses(epochs, book[1], ranking, capacity, window)))


@given(st.lists(st.sampled_from([0.0, 1e-40, 0.5, 1.0, 3e38, np.inf, -2.0])))
def test_the_fast_order_is_a_stable_sort(scores):
    assert highest_first(np.array(scores, np.float32)).tolist() == sorted(range(len(scores)), key=lambda i: -scores[i])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("none", []),
        ("halo", [3, 2]),
        ("degree", [5, 3, 2, 4]),
        ("paths", [3, 4, 5, 2]),
        ("random-walk", [3, 5, 4, 2]),
    ],
)
def test_each_strategy_follows_the_edges_that_can_be_drawn(name, expected):
    # Seeds 0 and 1 draw 2 and 3, which draw 4 and 5. Nothing within two hops draws 6 or 7.
    edges = [(2, 0), (3, 0), (3, 1), (4, 3), (5, 3), (0, 6), (1, 6), (6, 4), (5, 6), (5, 7), *[(7, 6)] * 5]
    edges += [(5, 2)] if name == "random-walk" else []
    contents = from_edges(edges, 8, splits={"train": [0, 1]})._data.with_nodes(parts=RangePartitionBook((0, 2, 8)))
    assert ranking_of(name, workload_of(ft.Dataset(contents), [2, 2], 1)).tolist() == expected
