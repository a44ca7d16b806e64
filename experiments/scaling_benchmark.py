"""The cost of a sampled edge on random graphs of degree 50, as the nodes grow tenfold. Needs 8 GiB."""

import argparse
import statistics
import time
from itertools import pairwise

import numpy as np

import fast_trainer as ft

DEGREE, BATCHES = 50, 20


def loader_of(num_nodes):
    random = np.random.default_rng(0)
    indices = random.integers(num_nodes, size=num_nodes * DEGREE, dtype=np.int32)
    dataset = ft.Dataset.from_csr(np.arange(num_nodes + 1) * DEGREE, indices)
    return ft.Loader(dataset, random.choice(num_nodes, BATCHES * 1024, replace=False), num_threads=1, features=False)


def nanoseconds_an_edge(loader):
    started = time.perf_counter()
    edges = sum(len(block.indices) for batch in loader for block in batch.blocks)
    return (time.perf_counter() - started) * 1e9 / edges


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[240_000, 2_400_000, 24_000_000])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    loaders = [loader_of(count) for count in arguments.nodes]
    rounds = [[nanoseconds_an_edge(loader) for loader in loaders] for _ in range(1 + arguments.rounds)][1:]
    medians = [statistics.median(costs) for costs in zip(*rounds, strict=True)]
    for count, (before, cost) in zip(arguments.nodes, pairwise([medians[0], *medians]), strict=True):
        print(f"{count:>12,} nodes: {cost:.1f} ns an edge, {cost / before:.2f}x the one before")


if __name__ == "__main__":
    main()
