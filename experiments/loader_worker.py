"""One contender of loader_benchmark.py, in its own environment.

Reads a JSON request a line and answers each with one timed round. Peers get the
arrays copied into their own memory, which the tuned allocator puts on huge pages.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

Counts = tuple[int, int]
"""A batch's nodes and edges."""
Round = Callable[[torch.Tensor, bool], Iterator[Counts]]
"""Takes the seeds and whether to gather features."""


class PeerData:
    def __init__(self, folder: Path) -> None:
        self.indptr, self.indices, self.x, self.y = (
            torch.from_numpy(np.load(folder / f"{name}.npy"))
            for name in ("indptr", "indices", "features/00000", "labels")
        )
        self._rows = torch.empty_like(self.x)

    def gather(self, nodes: torch.Tensor, seeds: torch.Tensor) -> None:
        """Into a reused buffer, which is faster than the peers' own loaders do it."""
        torch.index_select(self.x, 0, nodes, out=self._rows[: len(nodes)])
        self.y.index_select(0, seeds)


def ours(folder: Path, fanouts: list[int], batch_size: int, threads: int) -> Round:
    import fast_trainer as ft

    dataset = ft.Dataset.open(folder)
    loaders: dict[bool, ft.Loader] = {}

    def run(seeds: torch.Tensor, features: bool) -> Iterator[Counts]:
        if features not in loaders:
            loaders[features] = ft.Loader(dataset, seeds, fanouts, batch_size, num_threads=threads, features=features)
        for batch in loaders[features]:
            yield len(batch.n_id), sum(len(block.indices) for block in batch.blocks)

    return run


def dgl_sampler(folder: Path, fanouts: list[int], batch_size: int, id_type: str) -> Round:
    import dgl

    data, dtype = PeerData(folder), getattr(torch, id_type)
    csc = (data.indptr.to(dtype), data.indices.to(dtype), torch.empty(0, dtype=dtype))
    graph = dgl.graph(("csc", csc), num_nodes=len(data.x), idtype=dtype).formats("csc")
    sampler = dgl.dataloading.NeighborSampler(fanouts[::-1], fused=True)

    def run(seeds: torch.Tensor, features: bool) -> Iterator[Counts]:
        for batch in seeds.to(dtype).split(batch_size):
            nodes, _, blocks = sampler.sample_blocks(graph, batch)
            if features:
                data.gather(nodes, batch)
            yield len(nodes), sum(block.num_edges() for block in blocks)

    return run


def pyg_sampler(folder: Path, fanouts: list[int], batch_size: int) -> Round:
    """The call that NeighborLoader makes, without its Python around it."""
    import pyg_lib

    data = PeerData(folder)
    indices = data.indices.long()

    def run(seeds: torch.Tensor, features: bool) -> Iterator[Counts]:
        for batch in seeds.split(batch_size):
            sources, _, nodes, *_ = pyg_lib.sampler.neighbor_sample(
                data.indptr, indices, batch, fanouts, csc=True, return_edge_id=False
            )
            if features:
                data.gather(nodes, batch)
            yield len(nodes), len(sources)

    return run


def main() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    torch.set_num_threads(1)
    setup: dict[str, Any] = json.loads(input())
    make: Any = {"ours": ours, "dgl": dgl_sampler, "pyg": pyg_sampler}[setup["kind"]]
    run = make(Path(setup["dataset"]), setup["fanouts"], setup["batch_size"], **setup["options"])
    seeds = torch.tensor(setup["seeds"])
    for line in sys.stdin:
        order = seeds[torch.randperm(len(seeds))]
        started = time.perf_counter()
        counts = list(run(order, json.loads(line)["features"]))
        milliseconds = (time.perf_counter() - started) * 1000 / len(counts)
        nodes, edges = np.mean(counts, axis=0).tolist()
        print(json.dumps({"ms": milliseconds, "nodes": nodes, "edges": edges}), file=answers, flush=True)


if __name__ == "__main__":
    main()
