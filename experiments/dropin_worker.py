"""One contender of dropin_benchmark.py. Both run this same PyG script, and differ in one import."""

import hashlib
import importlib
import time
from pathlib import Path

import numpy as np
import torch
from contender import serve
from torch_geometric.data import Data


def status_gib(key):
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 2**20


def read_graph(folder):
    """As PyG's datasets have it: edges in the order of their sources."""
    indptr, indices = np.load(folder / "indptr.npy"), np.load(folder / "indices.npy", mmap_mode="r")
    edges = np.empty((2, len(indices)), np.int64)
    edges[0], edges[1] = np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr)), indices
    x, y = (torch.from_numpy(np.load(folder / f"{name}.npy")) for name in ("features/00000", "labels"))
    return Data(x=x, y=y, edge_index=torch.from_numpy(edges))


def digest(loader):
    """Of the batches up to the order of nodes and edges. Parallel edges do not occur."""
    hashed = hashlib.sha256()
    for batch in loader:
        names = batch.n_id if batch.batch is None else batch.n_id + (batch.batch << 32)
        nodes, edges = names.argsort(), (batch.e_id + (names[batch.edge_index[1]] >> 32 << 40)).argsort()
        hashed.update(repr((batch.num_sampled_nodes, batch.num_sampled_edges, batch.input_id.tolist())).encode())
        for values in (
            names[nodes],
            batch.x[nodes],
            batch.y[nodes],
            batch.e_id[edges],
            names[batch.edge_index[:, edges]],
        ):
            hashed.update(values.numpy().tobytes())
    return hashed.hexdigest()


def prepare(module, dataset, batches):
    make, data, loaders = importlib.import_module(module).NeighborLoader, read_graph(Path(dataset)), []
    seeds = torch.from_numpy(np.random.default_rng(0).permutation(data.num_nodes)[: 1024 * batches])

    def build():
        """With all of torch's threads, which only the peer's sort uses."""
        Path("/proc/self/clear_refs").write_text("5")
        before, started = status_gib("VmRSS"), time.perf_counter()
        loaders.append(make(data, [15, 10, 5], seeds, batch_size=1024, shuffle=True))
        return {"seconds": time.perf_counter() - started, "extra_gib": status_gib("VmHWM") - before}

    def epoch():
        torch.set_num_threads(1)
        started = time.perf_counter()
        sizes = [len(batch.x) for batch in loaders[0]]
        return {"ms": 1000 * (time.perf_counter() - started) / len(sizes), "nodes": np.mean(sizes)}

    def digests():
        loaders.clear()
        part = Data(x=data.x, y=data.y, edge_index=data.edge_index[:, ::11].contiguous(), time=data.y * 3 % 7)
        cases = {"directional": {}, "disjoint": {"disjoint": True}, "temporal": {"time_attr": "time"}}
        return {
            case: digest(make(part, [-1, -1], seeds[:2048], batch_size=256, **more)) for case, more in cases.items()
        }

    return lambda task: {"build": build, "epoch": epoch, "digest": digests}[task]()


if __name__ == "__main__":
    serve(prepare)
