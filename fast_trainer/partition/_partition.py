"""From a dataset to a dataset in parts."""

import math
import tempfile
from pathlib import Path

import numpy as np

from fast_trainer.cache._access import access_probability
from fast_trainer.cache._ranking import highest_first
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._dataset import Dataset, check_dataset, data_of, verify_source
from fast_trainer.data._format import staged_dataset, write_data
from fast_trainer.data._graph_data import GraphData
from fast_trainer.partition._assignment_file import checked_parts, read_assignment
from fast_trainer.partition._config import STRATEGIES, PartitionConfig
from fast_trainer.partition._context import PartitionContext
from fast_trainer.partition._renumbering import renumbered
from fast_trainer.sampling._config import SamplingConfig, with_defaults
from fast_trainer.sampling._workload import Workload

_MOST_PARTS = 4096
_PROMISED = {"nodes": ("nodes", 1.05), "train": ("training examples", 1.05), "edges": ("edges", 1.10)}


def partition(dataset: Dataset, num_parts: int, out: Path, config: PartitionConfig, overwrite: bool = False) -> None:
    data = data_of(dataset)
    if not 1 <= num_parts <= min(dataset.num_nodes, _MOST_PARTS):
        raise InputError(
            f"--parts is {num_parts}, but for {dataset.num_nodes:,} nodes it must be from 1 to "
            f"{min(dataset.num_nodes, _MOST_PARTS)}."
        )
    with staged_dataset(out, overwrite) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        verify_source(dataset)
        check_dataset(dataset)
        data.open_parts(0, 1)
        parts = _assigned(data, num_parts, config, Path(scratch))
        book = RangePartitionBook.from_sizes(np.bincount(parts, minlength=num_parts))
        order = _hottest_first(data, parts, book, config)
        write_data(renumbered(data, order, book, Path(scratch)), folder)


def imbalances(parts: list[dict[str, int]]) -> list[str]:
    """Returns a warning for each quantity that is less balanced than promised."""
    found = []
    for key, (what, allowed) in _PROMISED.items():
        sizes = [part[key] for part in parts]
        largest, mean = max(sizes), sum(sizes) / len(sizes)
        if largest > max(allowed * mean, math.ceil(mean)):
            found.append(f"part {sizes.index(largest)} has {largest / mean:.2f} times the mean number of {what}")
    return found


def _assigned(data: GraphData, num_parts: int, config: PartitionConfig, scratch: Path) -> np.ndarray:
    name, num_nodes = config.strategy or "multilevel", data.graph.num_nodes
    if config.assignment is not None or (":" not in name and name not in STRATEGIES.names() and Path(name).is_file()):
        return read_assignment(Path(config.assignment or name), data, num_parts, scratch, config.encoding)
    strategy = STRATEGIES.get(name)
    if num_parts == 1:
        return np.zeros(num_nodes, np.int32)
    parts = strategy(PartitionContext(data, scratch, num_parts, config.seed))
    return checked_parts(parts, num_nodes, num_parts, f"The result of the strategy {name}")


def _hottest_first(data: GraphData, parts: np.ndarray, book: RangePartitionBook, config: PartitionConfig) -> np.ndarray:
    """Returns the nodes ordered by part, and within a part by how likely that part's batches are to hold them."""
    examples = data.examples.labelled("train")
    sampling = with_defaults(SamplingConfig(fanouts=config.fanouts, batch_size=config.batch_size), data.examples)
    workload = Workload(data=data, examples=examples, sampling=sampling)
    owners = data.examples.parts(examples, parts.take)
    order = np.argsort(parts, kind="stable")
    with progress_bar("ordering", len(book), "part", unit_scale=False) as bar:
        for part in range(len(book)):
            nodes = order[book[part]]
            heat = access_probability(workload, data.examples.seed_nodes(examples[owners == part]))
            nodes[:] = nodes[highest_first(np.abs(heat[nodes]))]
            bar.update()
    return order
