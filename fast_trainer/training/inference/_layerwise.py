"""Exact inference, one layer at a time, in host memory that does not grow with the graph."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.core._batch import Batch
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._devices import free_memory
from fast_trainer.core._kernels import is_gpu
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, rows_per_chunk
from fast_trainer.data._examples import Seeds
from fast_trainer.data._features import Features
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import only
from fast_trainer.distributed._job import Job
from fast_trainer.features._device_rows import DeviceRows
from fast_trainer.features._exchange import FeatureExchange
from fast_trainer.features._remote import RemoteStore
from fast_trainer.features._store import FeatureStore
from fast_trainer.loading._building import LoadingOptions, local_store, stream_of
from fast_trainer.sampling._gpu import Gpu
from fast_trainer.sampling._step import Hop, ListedSteps, Step

# Input rows of one step. A single node's neighbours may exceed it.
_STEP_BYTES = 128 << 20
_LEAST_ASSUMED_WIDTH = 256
_MOST_STEPS_JOINED, _FREE_BYTES_PER_STEP_BYTE = 16, 32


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
        tables: list[np.ndarray | Tensor] = []
        options, step_bytes = self.options, self._step_bytes()
        for layer in range(num_layers):
            # Nothing reads the last layer's output for other nodes.
            nodes = wanted[ranks == job.rank] if layer == num_layers - 1 else np.arange(own.start, own.stop)
            batches = self._batches(inputs, options, nodes, step_bytes)
            tables.append(table := self._layer(model, layer, batches, len(nodes), None if layer else recode))
            if isinstance(table, Tensor):
                inputs = Features([], owners, table.shape[1], "float32")
                resident, first = DeviceRows(table), self.options.resident
                resident.uses_kernels &= first is None or only(first).uses_kernels
                options = replace(self.options, resident={self.data.examples.node_set: resident})
            else:
                # The other ranks' parts are never read here.
                inputs = Features([table] * job.size, owners, table.shape[1], "float32")
                options = replace(self.options, sampler="cpu", resident=None)
        step, done = rows_per_chunk(4 * sum(table.shape[1] for table in tables)) * (step_bytes // _STEP_BYTES), 0
        for start in range(0, len(wanted), step):
            chunk, chunk_ranks = wanted[start : start + step], ranks[start : start + step]
            places = chunk[chunk_ranks == job.rank] - own.start
            last = self._taken(tables[-1], np.arange(done, done + len(places)))
            done += len(places)
            yield chunk, chunk_ranks, [*(self._taken(table, places) for table in tables[:-1]), last]

    def _taken(self, table: np.ndarray | Tensor, places: np.ndarray) -> Tensor:
        if isinstance(table, Tensor):
            return table.index_select(0, torch.from_numpy(places).to(table.device))
        return torch.from_numpy(table[places]).to(self.options.device)

    def _step_bytes(self) -> int:
        """With the GPU sampler, launches cost more than a small step's work. All ranks get the same size."""
        if self.options.sampler != "cuda":
            return _STEP_BYTES
        multiple = min(self.job.gather(free_memory(self.options.device) // (_FREE_BYTES_PER_STEP_BYTE * _STEP_BYTES)))
        return _STEP_BYTES * max(1, min(multiple, _MOST_STEPS_JOINED))

    @torch.no_grad()
    def _layer(
        self,
        model: Any,
        layer: int,
        batches: Generator[Batch, None, None],
        num_nodes: int,
        recode: Callable[[Tensor], Tensor] | None,
    ) -> np.ndarray | Tensor:
        """The layer's output, as a tensor on the GPU if it fits there, and else as a mapped file."""
        writer, kept, done = None, None, 0
        with progress_bar(f"layer {layer + 1}", num_nodes, "node", disable=not self.progress) as bar, closing(batches):
            for batch in batches:
                if count := batch.batch_size:
                    rows = model.layer(layer, batch.x if recode is None else recode(batch.x), batch.blocks[0])[:count]
                    if done == 0 and self._fits(4 * num_nodes * rows[0].numel()):
                        kept = rows.new_empty(num_nodes, *rows.shape[1:], dtype=torch.float32)
                    if kept is not None:
                        kept[done : done + count] = rows
                    else:
                        writer = writer or NpyWriter(self.scratch / f"layer-{layer}.npy", np.float32, rows.shape[1:])
                        writer.append(rows.float().cpu().numpy())
                    done += count
                    bar.update(count)
                # This keeps the ranks in step, so that none waits long enough at the end to be taken for hung.
                self.job.start_sum([0])()
        if kept is not None:
            return kept
        table = np.zeros((0, 0), np.float32) if writer is None else writer.finish()
        return table.reshape(num_nodes, max(self.job.gather(table.shape[1])))

    def _fits(self, num_bytes: int) -> bool:
        """Several ranks keep their outputs on the host, from where they serve each other."""
        return is_gpu(self.options.device) and self.job.size == 1 and num_bytes < free_memory(self.options.device) // 2

    def _batches(
        self, inputs: Features, options: LoadingOptions, nodes: np.ndarray, step_bytes: int
    ) -> Generator[Batch, None, None]:
        """`inputs` has no parts where all its rows are resident."""
        job, data, book = self.job, self.data, inputs.book
        fetches = job.size > 1 and len(book) > 1
        parts = book.parts_of(job.rank, job.size) if fetches else range(len(inputs.parts))
        # The steps are few and large, so a capture would gain nothing.
        gpu, options = Gpu(options.device) if options.sampler == "cuda" else None, replace(options, cuda_graph=False)
        node_set = data.examples.node_set
        host = local_store(node_set, inputs, parts, options, gpu)
        store: FeatureStore = host
        if fetches:
            exchange = FeatureExchange({node_set: inputs}, job, None, options.prefetch)
            store = RemoteStore({node_set: host}, exchange, {node_set: FetchPlanner(book.merged(job.size), job.rank)})
        chunks = list(self._chunks(nodes, inputs.width, step_bytes))
        chunks += [nodes[:0]] * (max(job.gather(len(chunks))) - len(chunks))
        hops = [dict.fromkeys(data.edge_sets, Hop(fanout=-1))]
        steps = [Step(Seeds.of_nodes(node_set, chunk), hops, 0, chunk, np.zeros_like(chunk)) for chunk in chunks]
        return stream_of(data, ListedSteps(steps), 1, {node_set: store}, options, gpu).batches(0)

    def _chunks(self, nodes: np.ndarray, width: int, step_bytes: int) -> Iterator[np.ndarray]:
        most_rows = step_bytes // (4 * max(width, _LEAST_ASSUMED_WIDTH))
        rows_before = offsets_of(self.data.graph.in_degrees(nodes) + 1)
        start = 0
        while start < len(nodes):
            stop = max(start + 1, int(np.searchsorted(rows_before, rows_before[start] + most_rows, "right")) - 1)
            yield nodes[start:stop]
            start = stop
