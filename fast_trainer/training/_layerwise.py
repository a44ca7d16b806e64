"""Exact inference, one layer at a time, in memory that does not grow with the graph."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, rows_per_chunk
from fast_trainer.data._contents import Contents
from fast_trainer.data._features import Features
from fast_trainer.loading._device import DevicePrefetcher
from fast_trainer.loading._producer import BatchProducer, Sources
from fast_trainer.sampling._hops import Hop
from fast_trainer.sampling._queue import Step

# Input rows of one step. A single node's neighbours may exceed it.
_STEP_BYTES = 128 << 20
_LEAST_ASSUMED_WIDTH = 256
_ALL_NEIGHBOURS = Hop(fanout=-1, replace=False, key=0)


@dataclass(frozen=True)
class LayerwisePass:
    contents: Contents
    scratch: Path
    loader_options: dict[str, Any]
    progress: bool

    def outputs(
        self, model: Any, num_layers: int, wanted: np.ndarray, recode: Callable[[Tensor], Tensor] | None
    ) -> Iterator[tuple[np.ndarray, list[Tensor]]]:
        """Yields chunks of `wanted`, each with every layer's output for it."""
        inputs, everything = self.contents.model_inputs, np.arange(self.contents.graph.num_nodes)
        tables: list[np.ndarray] = []
        for layer in range(num_layers):
            # Nothing reads the last layer's output for other nodes.
            nodes = wanted if layer == num_layers - 1 else everything
            tables.append(self._layer(model, layer, inputs, nodes, None if layer else recode))
            inputs = Features.of(tables[-1], "float32")
        step = rows_per_chunk(4 * sum(table.shape[1] for table in tables))
        for start in range(0, len(wanted), step):
            chunk = wanted[start : start + step]
            rows = [*(table[chunk] for table in tables[:-1]), tables[-1][start : start + step].copy()]
            yield chunk, [torch.from_numpy(values).to(self.loader_options["device"]) for values in rows]

    @torch.no_grad()
    def _layer(
        self, model: Any, layer: int, inputs: Features, nodes: np.ndarray, recode: Callable[[Tensor], Tensor] | None
    ) -> np.ndarray:
        options = self.loader_options
        prefetch = options["num_threads"] + 1 if options["prefetch"] is None else options["prefetch"]
        producer = BatchProducer(
            Sources(graph=self.contents.graph, features=inputs), 1, options["num_threads"], prefetch
        )
        prefetcher = DevicePrefetcher(options["device"], options["device_prefetch"])
        writer = None
        with (
            progress_bar(f"layer {layer + 1}", len(nodes), "node", disable=not self.progress) as bar,
            closing(prefetcher.batches(producer.batches(self._steps(nodes, inputs.width)))) as batches,
        ):
            for batch in batches:
                rows = model.layer(layer, batch.x if recode is None else recode(batch.x), batch.blocks[0])
                writer = writer or NpyWriter(self.scratch / f"layer-{layer}.npy", np.float32, rows.shape[1:])
                writer.append(rows[: batch.batch_size].float().cpu().numpy())
                bar.update(batch.batch_size)
        assert writer is not None
        return writer.finish()

    def _steps(self, nodes: np.ndarray, width: int) -> Iterator[Step]:
        most_rows = _STEP_BYTES // (4 * max(width, _LEAST_ASSUMED_WIDTH))
        rows_before = offsets_of(self.contents.graph.in_degrees(nodes) + 1)
        start = 0
        while start < len(nodes):
            stop = max(start + 1, int(np.searchsorted(rows_before, rows_before[start] + most_rows, "right")) - 1)
            yield Step(nodes[start:stop], [_ALL_NEIGHBOURS])
            start = stop
