"""Batches that the CUDA kernels sample and gather, ahead of compute."""

from collections.abc import Generator, Iterable
from contextlib import closing

import numpy as np
import torch

from fast_trainer.core._batch import Batch
from fast_trainer.features._gpu_assembly import GpuAssembler, GpuRows
from fast_trainer.features._tiers import FeatureTiers, Gathered
from fast_trainer.loading._device import handed_over
from fast_trainer.loading._producer import Meter, Sources, make_batch
from fast_trainer.sampling._gpu import Gpu
from fast_trainer.sampling._gpu_sampler import GpuSample, GpuSampler
from fast_trainer.sampling._queue import Step
from fast_trainer.sampling._workload import Workload


class GpuProducer:
    def __init__(self, sources: Sources, workload: Workload, hottest: np.ndarray, gpu: Gpu, prefetch: int) -> None:
        self.meter = Meter()
        self._sources, self._gpu, self._assembler = sources, gpu, None
        self._sampler = GpuSampler(gpu, workload.contents, sources.first_hop)
        if sources.features is not None:
            cache = None if sources.remote is None else sources.remote.filled_cache()
            self._assembler = GpuAssembler(
                gpu, sources.features, workload.local_nodes, hottest, cache, sources.first_hop
            )
        self._tiers = FeatureTiers(sources.remote, self._assembler or (lambda *_: None), prefetch)

    def batches(self, steps: Iterable[Step], num_steps: int) -> Generator[Batch, None, None]:
        with closing(self._tiers.gathered(self._sampler.samples(steps), num_steps)) as gathered:
            yield from map(self._wrap, gathered)

    def _wrap(self, gathered: Gathered) -> Batch:
        sample: GpuSample = gathered.sample
        rows: GpuRows | None = gathered.rows
        sources, device, examples = self._sources, self._gpu.device, sample.step.examples
        self.meter.add(gathered.seconds | {"sample": sample.seconds})
        self.meter.traffic.update(
            gathered.traffic or {"local_rows": len(sample.hops[-1].indices if sample.fused else sample.nodes)}
        )
        streams = {"n_id": sample.n_id, "seed_ptr": torch.arange(len(examples) + 1, device=device)}
        if rows is not None:
            streams["x"] = rows.x
        if sources.labels is not None:
            streams["y"] = torch.from_numpy(sources.labels[examples]).to(device, non_blocking=True)
        aggregate = None if rows is None else rows.aggregate
        batch = make_batch(sources, sample.step, sample.nodes, sample.hops, aggregate, streams)
        # Without rows, the sampler has already waited for its stream.
        return handed_over(batch, None if rows is None else rows.done, device) if device.type == "cuda" else batch
