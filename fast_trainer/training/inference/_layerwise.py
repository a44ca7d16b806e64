"""Exact inference, one layer at a time, in memory that does not grow with the graph."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.cache._directory import Directory
from fast_trainer.core._batch import Batch
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, rows_per_chunk
from fast_trainer.data._contents import Contents
from fast_trainer.data._features import Features
from fast_trainer.distributed._job import Job
from fast_trainer.features._owners import Owners
from fast_trainer.features._remote import RemoteRows
from fast_trainer.loading._device import DevicePrefetcher
from fast_trainer.loading._producer import BatchProducer, Sources, prefetch_depth
from fast_trainer.sampling._hops import Hop
from fast_trainer.sampling._queue import Step

# Input rows of one step. A single node's neighbours may exceed it.
_STEP_BYTES = 128 << 20
_LEAST_ASSUMED_WIDTH = 256
_ALL_NEIGHBOURS = Hop(fanout=-1, replace=False, key=0)


@dataclass(frozen=True)
class LayerwisePass:
    """Each rank computes and keeps the rows of its own nodes, and fetches those of their neighbours."""

    contents: Contents
    scratch: Path
    loader_options: dict[str, Any]
    progress: bool
    job: Job

    def outputs(
        self, model: Any, num_layers: int, wanted: np.ndarray, recode: Callable[[Tensor], Tensor] | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, list[Tensor]]]:
        """Yields chunks of `wanted`, each with its nodes' ranks and every layer's output for this rank's."""
        job, inputs, book = self.job, self.contents.model_inputs, self.contents.book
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
            yield chunk, chunk_ranks, [torch.from_numpy(values).to(self.loader_options["device"]) for values in rows]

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
                # Kept in step, no rank waits long enough at the end to be taken for hung.
                self.job.start_sum([0])()
        table = np.zeros((0, 0), np.float32) if writer is None else writer.finish()
        return table.reshape(len(nodes), max(self.job.gather(table.shape[1])))

    def _batches(self, inputs: Features, nodes: np.ndarray) -> Generator[Batch, None, None]:
        job, options, remote = self.job, self.loader_options, None
        prefetch = prefetch_depth(options["prefetch"], options["num_threads"])
        if job.size > 1 and len(inputs.book) > 1:
            directory: Directory[Any] = Directory(inputs.book.merged(job.size), job.rank)
            remote = RemoteRows(Owners(inputs, job, None, prefetch), directory)
        sources = Sources(graph=self.contents.graph, features=inputs, remote=remote)
        steps = list(self._steps(nodes, inputs.width))
        steps += [Step(nodes[:0], [_ALL_NEIGHBOURS])] * (max(job.gather(len(steps))) - len(steps))
        batches = BatchProducer(sources, 1, options["num_threads"], prefetch).batches(steps, len(steps))
        return DevicePrefetcher(options["device"], options["device_prefetch"]).batches(batches)

    def _steps(self, nodes: np.ndarray, width: int) -> Iterator[Step]:
        most_rows = _STEP_BYTES // (4 * max(width, _LEAST_ASSUMED_WIDTH))
        rows_before = offsets_of(self.contents.graph.in_degrees(nodes) + 1)
        start = 0
        while start < len(nodes):
            stop = max(start + 1, int(np.searchsorted(rows_before, rows_before[start] + most_rows, "right")) - 1)
            yield Step(nodes[start:stop], [_ALL_NEIGHBOURS])
            start = stop
