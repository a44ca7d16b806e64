import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fast_trainer as ft
from fast_trainer.core._book import RangePartitionBook
from tests.helpers import from_edges, workload_of


@given(st.lists(st.integers(0, 40), min_size=4, max_size=4).filter(any), st.integers(1, 50), st.integers(0, 9))
def test_every_seed_is_used_once_on_any_number_of_ranks(sizes, batch_size, seed):
    book = RangePartitionBook.from_sizes(sizes)
    dataset = ft.Dataset(from_edges([], book.total)._data.with_nodes(parts=book))
    workload = workload_of(dataset, [1], batch_size, examples=np.arange(book.total)[::-1].copy(), seed=seed)

    def batches(rank, num_ranks):
        steps = dataclasses.replace(workload, rank=rank, num_ranks=num_ranks).steps(epoch=1)
        return [step.seeds.nodes["node"].tolist() for step in steps]

    whole = batches(0, 1)
    assert sorted(example for batch in whole for example in batch) == list(range(book.total))
    assert [len(batch) for batch in whole[:-1]] == [batch_size] * (len(whole) - 1)
    for num_ranks in (2, 4):
        for rank in range(num_ranks):
            own = book.merged(num_ranks)[rank]
            assert batches(rank, num_ranks) == [[e for e in batch if own.start <= e < own.stop] for batch in whole]
    for batch in whole:
        fair_shares = np.array(sizes) * len(batch) / book.total
        assert np.abs(np.bincount(book.owners(batch), minlength=4) - fair_shares).max() < 3


def test_ranks_split_each_batch_of_an_unpartitioned_dataset():
    workload = workload_of(from_edges([], 23), [1], 10, examples=np.arange(23))
    ranks = [dataclasses.replace(workload, rank=rank, num_ranks=4).steps(0) for rank in range(4)]
    for whole, *pieces in zip(workload.steps(0), *ranks, strict=True):
        assert np.array_equal(np.concatenate([piece.seeds.nodes["node"] for piece in pieces]), whole.examples)
        assert np.ptp([piece.seeds.num_examples for piece in pieces]) <= 1
