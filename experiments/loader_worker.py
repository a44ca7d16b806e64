"""One contender of loader_benchmark.py, in its own environment.

Peers get the arrays copied into their own memory, which the tuned allocator puts on huge pages.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contender import serve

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

    def gather(self, nodes: torch.Tensor, seeds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Into a reused buffer, which is faster than the peers' own loaders do it."""
        return torch.index_select(self.x, 0, nodes, out=self._rows[: len(nodes)]), self.y.index_select(0, seeds)


def ours(folder: Path, fanouts: list[int], batch_size: int, threads: int, fuse: str | None = None) -> Round:
    import fast_trainer as ft

    dataset = ft.Dataset.open(folder)
    loaders: dict[bool, ft.Loader] = {}

    def run(seeds: torch.Tensor, features: bool) -> Iterator[Counts]:
        if features not in loaders:
            loaders[features] = ft.Loader(
                dataset, seeds, fanouts, batch_size, num_threads=threads, features=features, fuse=fuse
            )
        for batch in loaders[features]:
            yield len(batch.n_id), sum(int(block.indptr[-1]) for block in batch.blocks)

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


def prepare(kind: str, dataset: str, seeds: list[int], options: dict[str, Any], **sampling: Any) -> Any:
    torch.set_num_threads(1)
    make: Any = {"ours": ours, "dgl": dgl_sampler, "pyg": pyg_sampler}[kind]
    run, all_seeds = make(Path(dataset), **sampling, **options), torch.tensor(seeds)

    def run_round(features: bool) -> dict[str, float]:
        order = all_seeds[torch.randperm(len(all_seeds))]
        started = time.perf_counter()
        counts = list(run(order, features))
        milliseconds = (time.perf_counter() - started) * 1000 / len(counts)
        nodes, edges = np.mean(counts, axis=0).tolist()
        return {"ms": milliseconds, "nodes": nodes, "edges": edges}

    return run_round


if __name__ == "__main__":
    serve(prepare)
