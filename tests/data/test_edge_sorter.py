import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fast_trainer.data import _edge_sorter

nodes = st.integers(0, 6)


@given(
    chunks=st.lists(st.lists(st.tuples(nodes, nodes, st.integers(1, 9)), max_size=15), max_size=6),
    undirected=st.booleans(),
    weighted=st.booleans(),
    edges_in_memory=st.sampled_from([1, 5, 1000]),
)
def test_the_external_sort_equals_a_plain_one(chunks, undirected, weighted, edges_in_memory):
    expected = [(target, source, weight) for chunk in chunks for source, target, weight in chunk]
    if undirected:
        sums = Counter()
        for target, source, weight in expected:
            sums.update(dict.fromkeys({(target, source), (source, target)}, weight))
        expected = [(*pair, weight) for pair, weight in sums.items()]
    expected.sort(key=lambda edge: edge[:2])

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(_edge_sorter, "_EDGES_IN_MEMORY", edges_in_memory),
    ):
        sorter = _edge_sorter.EdgeSorter(Path(scratch), undirected, weighted)
        for chunk in chunks:
            sources, targets, weights = np.array(chunk, np.int64).reshape(-1, 3).T
            sorter.add(sources, targets, weights.astype(np.float32) if weighted else None)
        graph = sorter.finish(8)

    assert np.repeat(np.arange(8), graph.in_degrees()).tolist() == [edge[0] for edge in expected]
    assert graph.indices.tolist() == [edge[1] for edge in expected]
    assert not weighted or graph.weights.tolist() == [edge[2] for edge in expected]
    assert sorter.num_merged == undirected * (sum(map(len, chunks)) - sum(t >= s for t, s, _ in expected))
