"""Exact inference, one layer at a time, in memory that does not grow with the graph."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.core._batch import Batch
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, rows_per_chunk
from fast_trainer.data._examples import Seeds
from fast_trainer.data._features import Features
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import only
from fast_trainer.distributed._job import Job
from fast_trainer.features._exchange import FeatureExchange
from fast_trainer.features._host import HostStore
from fast_trainer.features._remote import RemoteStore
from fast_trainer.features._store import FeatureStore
from fast_trainer.loading._building import LoadingOptions, host_stream
from fast_trainer.sampling._step import Hop, Step

# Input rows of one step. A single node's neighbours may exceed it.
_STEP_BYTES = 128 << 20
_LEAST_ASSUMED_WIDTH = 256


@dataclass(frozen=True)
class _OneHop:
    """Steps that take all neighbours of each list of nodes."""

    data: GraphData
    chunks: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.chunks)

    def steps(self, epoch: int, first_step: int = 0) -> Iterator[Step]:
        hops = [dict.fromkeys(self.data.edge_sets, Hop(fanout=-1))]
        for nodes in self.chunks[first_step:]:
            yield Step(Seeds.of_nodes(self.data.examples.node_set, nodes), hops, 0, nodes, np.zeros_like(nodes))


@dataclass(frozen=True)
class LayerwisePass:
    """Each rank computes and keeps the rows of its own nodes, and fetches those of their neighbours."""

    data: GraphData
    scratch: Path
    options: LoadingOptions
    progress: bool
    job: Job

    def outputs(
        self, model: Any, num_layers: int, wanted: np.ndarray, recode: Callable[[Tensor], Tensor] | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, list[Tensor]]]:
        """Yields chunks of `wanted`, each with its nodes' ranks and every layer's output for this rank's."""
        job, inputs, book = self.job, only(self.data.model_inputs), self.data.book
        owners = book.merged(job.size) if len(book) > 1 else RangePartitionBook.even(book.total, job.size)
        own, ranks = owners[job.rank], owners.owners(wanted)
        tables: list[np.ndarray] = []
        for layer in range(num_layers):
            # Nothing reads the last layer's output for other nodes.
            nodes = wanted[ranks == job.rank] if layer == num_layers - 1 else np.arange(own.start, own.stop)
            tables.append(self._layer(model, layer, inputs, nodes, None if layer else recode))
            # The other ranks' parts are never read here.
            inputs = Features([tables[-1]] * job.size, owners, tables[-1].shape[1], "float32")
        step, done = rows_per_chunk(4 * sum(table.shape[1] for table in tables)), 0
        for start in range(0, len(wanted), step):
            chunk, chunk_ranks = wanted[start : start + step], ranks[start : start + step]
            places = chunk[chunk_ranks == job.rank] - own.start
            rows = [*(table[places] for table in tables[:-1]), tables[-1][done : done + len(places)].copy()]
            done += len(places)
            yield chunk, chunk_ranks, [torch.from_numpy(values).to(self.options.device) for values in rows]

    @torch.no_grad()
    def _layer(
        self, model: Any, layer: int, inputs: Features, nodes: np.ndarray, recode: Callable[[Tensor], Tensor] | None
    ) -> np.ndarray:
        writer, path = None, self.scratch / f"layer-{layer}.npy"
        with (
            progress_bar(f"layer {layer + 1}", len(nodes), "node", disable=not self.progress) as bar,
            closing(self._batches(inputs, nodes)) as batches,
        ):
            for batch in batches:
                if batch.batch_size:
                    rows = model.layer(layer, batch.x if recode is None else recode(batch.x), batch.blocks[0])
                    writer = writer or NpyWriter(path, np.float32, rows.shape[1:])
                    writer.append(rows[: batch.batch_size].float().cpu().numpy())
                    bar.update(batch.batch_size)
                # This keeps the ranks in step, so that none waits long enough at the end to be taken for hung.
                self.job.start_sum([0])()
        table = np.zeros((0, 0), np.float32) if writer is None else writer.finish()
        return table.reshape(len(nodes), max(self.job.gather(table.shape[1])))

    def _batches(self, inputs: Features, nodes: np.ndarray) -> Generator[Batch, None, None]:
        job, options, book = self.job, self.options, inputs.book
        fetches = job.size > 1 and len(book) > 1
        parts = book.parts_of(job.rank, job.size) if fetches else range(len(book))
        host = HostStore(inputs, parts, prefetch=options.prefetch)
        store: FeatureStore = host
        if fetches:
            exchange = FeatureExchange(inputs, job, None, options.prefetch)
            store = RemoteStore(host, exchange, FetchPlanner(book.merged(job.size), job.rank))
        chunks = list(self._chunks(nodes, inputs.width))
        chunks += [nodes[:0]] * (max(job.gather(len(chunks))) - len(chunks))
        stores = {self.data.examples.node_set: store}
        return host_stream(self.data, _OneHop(self.data, chunks), 1, stores, options).batches(0)

    def _chunks(self, nodes: np.ndarray, width: int) -> Iterator[np.ndarray]:
        most_rows = _STEP_BYTES // (4 * max(width, _LEAST_ASSUMED_WIDTH))
        rows_before = offsets_of(self.data.graph.in_degrees(nodes) + 1)
        start = 0
        while start < len(nodes):
            stop = max(start + 1, int(np.searchsorted(rows_before, rows_before[start] + most_rows, "right")) - 1)
            yield nodes[start:stop]
            start = stop
