"""Trains PyG's GraphSAGE from PyG's loader or from the drop-in, and prints an epoch's times as JSON.

It reads the dataset's arrays itself, so that it also runs in an environment with pyg-lib and without fast-trainer.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn.models import GraphSAGE


def read_graph(folder: Path) -> tuple[Data, torch.Tensor]:
    manifest = json.loads((folder / "dataset.json").read_bytes())

    def array(name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(folder / manifest["arrays"][name]["path"]))

    (nodes,), (edges,), examples = manifest["node_sets"], manifest["edge_sets"], manifest["examples"]
    edge_index = torch.stack([array(edges["indices"]).long(), torch.repeat_interleave(array(edges["indptr"]).diff())])
    x, y = torch.cat([array(name) for name in nodes["features"]]), array(examples["labels"])
    seeds = array(examples["splits"]["train"])
    return Data(x=x, y=y, edge_index=edge_index), seeds[y[seeds] >= 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--loader", choices=["pyg", "drop-in"], required=True)
    parser.add_argument("--fanouts", type=lambda text: list(map(int, text.split(","))), required=True)
    for name in ("--hidden", "--batch-size", "--epochs", "--seed"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--out", help="not used")
    arguments = parser.parse_args()
    if arguments.loader == "pyg":
        from torch_geometric.loader import NeighborLoader
    else:
        from fast_trainer.pyg import NeighborLoader

    torch.manual_seed(arguments.seed)
    device, (data, seeds) = "cuda" if torch.cuda.is_available() else "cpu", read_graph(arguments.dataset)
    options = {"input_nodes": seeds, "batch_size": arguments.batch_size, "shuffle": True, "is_sorted": True}
    loader = NeighborLoader(data, arguments.fanouts, **options)
    layers, classes = len(arguments.fanouts), int(data.y.max()) + 1
    model = GraphSAGE(data.num_features, arguments.hidden, layers, classes, dropout=0.5).to(device)
    optimizer, stages, clock = torch.optim.Adam(model.parameters(), lr=0.003), Counter(), time.perf_counter()

    def record_span(stage: str) -> None:
        nonlocal clock
        if device == "cuda":
            torch.cuda.synchronize()
        stages[stage] -= clock - (clock := time.perf_counter())

    for epoch in range(arguments.epochs):
        if epoch == 1:
            stages.clear()
        for batch in loader:
            batch = batch.to(device)
            record_span("wait")
            # With the counts, each layer leaves out the nodes that later ones do not need.
            counts = {
                "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
                "num_sampled_edges_per_hop": batch.num_sampled_edges,
            }
            out = model(batch.x.float(), batch.edge_index, **counts)
            loss = F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])
            record_span("forward")
            optimizer.zero_grad()
            loss.backward()
            record_span("backward")
            optimizer.step()
            record_span("optimizer")
    means = {stage: seconds / max(1, arguments.epochs - 1) for stage, seconds in stages.items()}
    print(json.dumps({"seconds": sum(means.values()), "stage_seconds": means}))


if __name__ == "__main__":
    main()
