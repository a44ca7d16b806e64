"""One contender of typed_benchmark.py, in its own environment and on one core.

Peers get the arrays copied into their own memory, which the tuned allocator puts on huge pages.
"""

import hashlib
import importlib
import json
import os
import resource
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from contender import serve

HIDDEN, DROPOUT = 256, 0.5


class PeerGraph:
    """A dataset's arrays. Each node's edges are stored in the order of time, which is what pyg-lib needs."""

    def __init__(self, folder):
        manifest = json.loads((folder / "dataset.json").read_text())

        def load(name):
            return torch.from_numpy(np.load(folder / manifest["arrays"][name]["path"]))

        nodes, edges, examples = manifest["node_sets"], manifest["edge_sets"], manifest["examples"]
        self.x = {each["name"]: load(each["features"][0]) for each in nodes}
        self.times = {each["name"]: load(each["times"]) for each in nodes if "times" in each} or None
        self.csc = {
            (e["source"], e["name"], e["target"]): (load(e["indptr"]), load(e["indices"]).long()) for e in edges
        }
        self.seed_type, self.y = examples["node_set"], load(examples["labels"])
        self._rows = {name: x[:0].clone() for name, x in self.x.items()}

    def gather(self, nodes):
        """Into reused buffers, which is faster than the peers' own loaders do it."""
        for name, ids in nodes.items():
            if len(ids) > len(self._rows[name]):
                self._rows[name] = torch.empty(len(ids) * 11 // 10, self.x[name].shape[1])
        return {n: torch.index_select(self.x[n], 0, ids, out=self._rows[n][: len(ids)]) for n, ids in nodes.items()}

    def hetero_data(self):
        from torch_geometric.data import HeteroData

        data = HeteroData({name: {"x": x} for name, x in self.x.items()})
        data[self.seed_type].y = self.y
        data.set_value_dict("time", self.times)
        for key, (indptr, indices) in self.csc.items():
            data[key].edge_index = torch.stack([indices, torch.repeat_interleave(indptr.diff())])
        return data


class PeerModel(torch.nn.Module):
    """The layers of our typed `sage` without its degree columns, and only for the types that reach the seeds."""

    def __init__(self, graph, num_layers):
        super().__init__()
        self._seed_type, self._into = graph.seed_type, {n: [k for k in graph.csc if k[2] == n] for n in graph.x}
        self.layers, targets = torch.nn.ModuleList(), {graph.seed_type}
        for layer in reversed(range(num_layers)):
            widths = {name: HIDDEN if layer else x.shape[1] for name, x in graph.x.items()}
            inputs = {name: widths[name] + sum(widths[key[0]] for key in self._into[name]) for name in sorted(targets)}
            self.layers.insert(
                0, torch.nn.ModuleDict({n: torch.nn.Linear(width, HIDDEN) for n, width in inputs.items()})
            )
            targets |= {key[0] for name in targets for key in self._into[name]}
        self.output = torch.nn.Linear(HIDDEN, int(graph.y.max()) + 1)

    def forward(self, x, means):
        """`means` has a function for each layer, which averages a relation's sources for each of its destinations."""
        for linears, mean in zip(self.layers, means, strict=True):
            outputs = {}
            for name, linear in linears.items():
                parts = [mean(key, x[key[0]]) for key in self._into[name]]
                rows = linear(torch.cat([x[name][: len(parts[0])], *parts], 1))
                # This dropout is twice as fast as torch's.
                outputs[name] = rows.relu_() * torch.rand_like(rows).ge_(DROPOUT).div_(1 - DROPOUT)
            x = outputs
        return self.output(x[self._seed_type])


# Each contender returns its model's maker, and a function that yields one round's batches as
# (rows by type, what the model takes for the edges, labels, number of edges).


def ours(folder, seeds, fanouts, batch_size):
    import fast_trainer as ft

    dataset = ft.Dataset.open(folder)
    loader = ft.Loader(dataset, seeds, fanouts, batch_size, num_threads=1, prefetch=0)

    def batches():
        for batch in loader:
            yield batch.x, batch.blocks, batch.y, sum(len(b.indices) for layer in batch.blocks for b in layer.values())

    sizes = dataset.in_channels, HIDDEN, dataset.num_classes, len(fanouts)
    return lambda: ft.build_model("sage", *sizes, dropout=DROPOUT, dataset=dataset), batches


def neighbor_loader(folder, seeds, fanouts, batch_size, module):
    """The same script for PyG's class and for the drop-in."""
    make, graph = importlib.import_module(module).NeighborLoader, PeerGraph(folder)
    options = {"batch_size": batch_size, "shuffle": True, "is_sorted": True, "time_attr": graph.times and "time"}
    seed_type = graph.seed_type
    loader = make(graph.hetero_data(), fanouts, (seed_type, seeds), **options)
    return None, lambda: ((batch.x_dict, None, batch[seed_type].y, batch.num_edges) for batch in loader)


def pyg_peer(folder, seeds, fanouts, batch_size, aggregation="embedding_bag"):
    """The call that NeighborLoader makes, without its Python around it. Each layer is trimmed to the hops it needs."""
    import pyg_lib
    from torch_sparse import SparseTensor

    graph = PeerGraph(folder)
    indptr, indices = ({key: arrays[i] for key, arrays in graph.csc.items()} for i in range(2))
    options = {"node_time_dict": graph.times, "disjoint": bool(graph.times), "csc": True, "return_edge_id": False}

    def trimmed(hops, sources, targets, node_counts, edge_counts):
        def mean(key, x):
            num_edges, num_targets = sum(edge_counts[key][:hops]), sum(node_counts[key[2]][:hops])
            starts = torch._convert_indices_from_coo_to_csr(targets[key][:num_edges], num_targets)
            if aggregation == "embedding_bag" and not x.requires_grad:
                return F.embedding_bag(sources[key][:num_edges], x, starts, mode="mean", include_last_offset=True)
            sizes = {"sparse_sizes": (num_targets, len(x)), "is_sorted": True, "trust_data": True}
            return SparseTensor(rowptr=starts, col=sources[key][:num_edges], **sizes).matmul(x, "mean")

        return mean

    def batches():
        for batch in seeds[torch.randperm(len(seeds))].split(batch_size):
            sources, targets, nodes, _, *counts = pyg_lib.sampler.hetero_neighbor_sample(
                indptr, indices, {graph.seed_type: batch}, dict.fromkeys(indptr, fanouts), **options
            )
            x = graph.gather({name: ids[:, 1].contiguous() if graph.times else ids for name, ids in nodes.items()})
            means = [trimmed(hops, sources, targets, *counts) for hops in range(len(fanouts), 0, -1)]
            yield x, means, graph.y[batch], sum(map(len, sources.values()))

    return lambda: PeerModel(graph, len(fanouts)), batches


def dgl_peer(folder, seeds, fanouts, batch_size):
    import dgl

    graph = PeerGraph(folder)
    relations = {key: ("csc", (*arrays, torch.empty(0, dtype=torch.int64))) for key, arrays in graph.csc.items()}
    whole = dgl.heterograph(relations, {name: len(x) for name, x in graph.x.items()}).formats("csc")
    sampler = dgl.dataloading.NeighborSampler(fanouts[::-1], fused=True)

    def mean_over(block):
        return lambda key, x: dgl.ops.copy_u_mean(block[key], x)

    def batches():
        for batch in seeds[torch.randperm(len(seeds))].split(batch_size):
            nodes, _, blocks = sampler.sample_blocks(whole, {graph.seed_type: batch})
            yield graph.gather(nodes), list(map(mean_over, blocks)), graph.y[batch], sum(b.num_edges() for b in blocks)

    return lambda: PeerModel(graph, len(fanouts)), batches


def digests(module, dataset):
    """Of a NeighborLoader's batches with all neighbours, up to the order of nodes and edges."""
    make, graph = importlib.import_module(module).NeighborLoader, PeerGraph(Path(dataset))
    data, seeds = graph.hetero_data(), (graph.seed_type, torch.arange(0, 400, 5))
    for store in data.edge_stores[1:]:
        store.stamp = store.edge_index.sum(0) % 7
    cases = {
        "directional": {},
        "disjoint": {"disjoint": True},
        "induced": {"subgraph_type": "induced"},
        "bidirectional": {"subgraph_type": "bidirectional"},
        "node times": {"time_attr": "time"},
        "edge times": {"time_attr": "stamp", "input_time": seeds[1] % 7},
    }

    def contents(batch):
        names = {n: s.n_id + (s.batch << 32 if "batch" in s else 0) for n, s in batch.node_items()}
        for name, store in batch.node_items():
            order = names[name].argsort()
            yield sorted(store), store.get("num_sampled_nodes"), names[name][order].tolist(), store.x[order].tolist()
        for (source, _, target), store in batch.edge_items():
            columns = names[source][store.edge_index[0]], names[target][store.edge_index[1]], *store.values("e_id")
            yield sorted(store), store.get("num_sampled_edges"), sorted(torch.stack(columns, 1).tolist())

    def digest(options):
        loader = make(data, [-1, -1], seeds, batch_size=16, **options)
        return hashlib.sha256(repr([list(contents(batch)) for batch in loader]).encode()).hexdigest()

    return lambda: {case: digest(options) for case, options in cases.items()}


def timed_rounds(kind, dataset, seeds, trains, **options):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    contender = {"ours": ours, "loader": neighbor_loader, "pyg": pyg_peer, "dgl": dgl_peer}[kind]
    make_model, batches = contender(Path(dataset), torch.tensor(seeds), **options)
    if trains:
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003, fused=kind != "dgl")

    def run_round():
        results, started = [], time.perf_counter()
        for x, edges, y, num_edges in batches():
            loss = torch.zeros(())
            if trains:
                loss = F.cross_entropy(model(x, edges), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            results.append((sum(map(len, x.values())), num_edges, loss.item()))
        milliseconds = 1000 * (time.perf_counter() - started) / len(results)
        means = dict(zip(("nodes", "edges", "loss"), np.mean(results, axis=0).tolist(), strict=True))
        return {"ms": milliseconds, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, **means}

    return run_round


if __name__ == "__main__":
    serve(lambda **setup: (timed_rounds if "kind" in setup else digests)(**setup))
