"""A small model and the options of a run that takes a moment."""

import numpy as np
import pyarrow.parquet

import fast_trainer as ft

QUICK = ("--epochs", 1, "--fanouts", "3,3", "--hidden", 4, "--device", "cpu", "--no-progress")
CONFIG = ft.TrainConfig(fanouts=[3, 3], hidden=4, epochs=1, device="cpu", progress=False)
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_channels, hidden_channels, out_channels, num_layers, aggr="mean"):
        super().__init__()
        self.linear, self.aggr = torch.nn.Linear(in_channels, out_channels), aggr

    def forward(self, x, blocks):
        (source, target), x = blocks[-1].edge_index, self.linear(x)
        return x[: blocks[-1].num_dst].scatter_reduce(0, target[:, None].expand(-1, x.shape[1]), x[source], self.aggr)

def summing(*sizes):
    return Net(*sizes, aggr="sum")

class Noisy(Net):
    def forward(self, x, blocks):
        return super().forward(x + torch.randn_like(x), blocks)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(cli, *flags):
    cli("predict", "run", "--out", "out.parquet", "--overwrite", "--fanouts", "-1,-1", *flags)
    table = pyarrow.parquet.read_table("out.parquet").to_pydict()
    return np.column_stack([values for name, values in table.items() if name.startswith("score_")])


def expected_scores(model, dataset):
    (batch,) = ft.Loader(dataset, range(dataset.num_nodes), [-1, -1], shuffle=False)
    return model(batch.x, batch.blocks).softmax(1).detach().numpy()
