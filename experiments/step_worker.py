"""One contender of step_benchmark.py: whole training steps, from the seeds to Adam's update."""

import itertools
import resource
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from contender import serve
from loader_worker import PeerData

HIDDEN, DROPOUT, FANOUTS, BATCH_SIZE = 256, 0.5, [15, 10, 5], 1024


def ours(folder, seeds, model_name, fuse=True, **options):
    import fast_trainer as ft

    dataset = ft.Dataset.open(folder)
    model = ft.build_model(model_name, dataset.in_channels, HIDDEN, dataset.num_classes, 3, dropout=DROPOUT)
    options = {"num_threads": 1, "fuse": model.first_hop if fuse else None} | options
    loader = ft.Loader(dataset, seeds, FANOUTS, BATCH_SIZE, **options)
    return model, lambda: ((batch.x, batch.blocks, batch.y) for batch in loader)


class DglModel(torch.nn.Module):
    def __init__(self, model_name, widths):
        from dgl.nn import GATConv, SAGEConv

        super().__init__()
        self.convs = torch.nn.ModuleList(
            SAGEConv(before, after, "mean")
            if model_name == "sage"
            else GATConv(before, after // heads, heads, allow_zero_in_degree=True)
            for (before, after), heads in zip(itertools.pairwise(widths), (4, 4, 1), strict=True)
        )

    def forward(self, x, blocks):
        for conv, block in zip(self.convs, blocks, strict=True):
            x = conv(block, x).flatten(1)
            x = x if conv is self.convs[-1] else F.dropout(x.relu_(), DROPOUT)
        return x


def dgl_peer(folder, seeds, model_name, reuse_buffer):
    import dgl

    data = PeerData(folder)
    # With int32 ids, DGL 2.3 crashes on the blocks of its fused sampler.
    csc = (data.indptr, data.indices.long(), torch.empty(0, dtype=torch.int64))
    graph = dgl.graph(("csc", csc), num_nodes=len(data.x)).formats("csc")
    sampler = dgl.dataloading.NeighborSampler(FANOUTS[::-1], fused=True)

    def batches():
        for batch in seeds[torch.randperm(len(seeds))].split(BATCH_SIZE):
            nodes, _, blocks = sampler.sample_blocks(graph, batch)
            x, y = data.gather(nodes, batch) if reuse_buffer else (data.x.index_select(0, nodes), data.y[batch])
            yield x, blocks, y

    return DglModel(model_name, [data.x.shape[1], HIDDEN, HIDDEN, int(data.y.max()) + 1]), batches


def prepare(kind, dataset, seeds, model_name, threads, options):
    torch.set_num_threads(threads)
    precision = options.pop("precision", "float32")
    make = {"ours": ours, "dgl": dgl_peer}[kind]
    model, batches = make(Path(dataset), torch.tensor(seeds), model_name, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def run_round():
        losses, started, faults = [], time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for x, blocks, y in batches():
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                loss = F.cross_entropy(model(x, blocks), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        loss = np.mean([value.item() for value in losses])
        seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
        return {
            "ms": 1000 * seconds / len(losses),
            "loss": loss,
            "peak_gib": usage.ru_maxrss / 2**20,
            "faults": (usage.ru_minflt - faults) / len(losses),
        }

    return run_round


if __name__ == "__main__":
    serve(prepare)
