"""One small graph of each kind that is not plain."""

import dataclasses

import numpy as np
from torch_geometric.data import Data

import fast_trainer as ft
from fast_trainer.data._examples import RowExamples
from fast_trainer.data._features import Features
from fast_trainer.data._labels import Labels
from tests.typed_graphs import LAST_TIME, hetero_data, typed_dataset

KINDS = ["typed", "timed", "task table", "one type"]


def graph_of(kind, papers=120):
    if kind == "one type":
        typed = hetero_data(papers=papers, times="edges", edge_features=True)
        data = Data(**typed["paper"], **typed["cites"])
        return ft.Dataset.from_pyg(data, edge_attr="edge_attr", time_attr="time")
    data = typed_dataset(papers=papers, times=None if kind == "typed" else "both", edge_features=True)._data
    # Rows of 6 bytes beside rows of 24 leave the pieces of a message unaligned.
    authors = data.node_sets["author"]
    narrow = Features.of(authors.features.part(0)[:, :3].astype(np.float16), "float16")
    data = dataclasses.replace(
        data, node_sets=data.node_sets | {"author": dataclasses.replace(authors, features=narrow)}
    )
    return ft.Dataset(data.with_examples(_task_table(data)) if kind == "task table" else data)


def _task_table(data):
    """Some papers occur at many times, and others never."""
    random, count, labels = np.random.default_rng(0), 2 * data.nodes.count, data.examples.labels
    nodes = random.integers(0, data.nodes.count * 2 // 3, count)
    return RowExamples(
        node_set="paper",
        nodes=nodes,
        times=random.integers(0, LAST_TIME + 1, count) * data.clock.ticks_per_unit,
        labels=Labels(labels.values[nodes], labels.task, labels.names),
        splits=dict(
            zip(("train", "valid", "test"), np.split(np.arange(count), [count // 2, count * 3 // 4]), strict=True)
        ),
    )
