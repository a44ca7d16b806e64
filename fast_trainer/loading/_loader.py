from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from fast_trainer.cache._choice import CacheChoice
from fast_trainer.cache._names import DEFAULT_CACHE, DEFAULT_SIZE, DEFAULT_WINDOW
from fast_trainer.core._batch import Batch
from fast_trainer.core._errors import InputError
from fast_trainer.core._options import fanout_list, one_of, random_seed, share, thread_count, whole
from fast_trainer.data._dataset import Dataset
from fast_trainer.distributed._job import ALONE, Job, current_job
from fast_trainer.features._owners import Owners
from fast_trainer.features._remote import RemoteRows
from fast_trainer.features._resident import ResidentRows, hottest_local
from fast_trainer.loading._device import DevicePrefetcher, usable_device
from fast_trainer.loading._gpu_producer import GpuProducer
from fast_trainer.loading._producer import BatchProducer, Sources, prefetch_depth
from fast_trainer.sampling import _gpu
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._workload import Workload


class Loader:
    """Sampled batches, prepared ahead by C++ threads. Each pass is the next epoch.

    Args:
        seeds: A split's name, ids, or a boolean mask.
        fanouts: Neighbours to draw at each hop, starting next to the seeds; -1 takes all.
        seed: Batches depend on this and the epoch, never on threads or the device.
        features: Whether batches carry `x`, which is float32 whatever the stored type.
        replace: Draw with replacement.
        drop_last: Leave out a last batch that is short.
        replay: Sample the first pass only, keep its edges in memory, and repeat it.
        prefetch: The most batches prepared ahead; by default one more than `num_threads`.
        device_prefetch: On a GPU, copy the next batch during compute.
        edge_ids: Give `e_id` when a block is unpacked.
        fuse: A model's `first_hop`. The loader then reduces the outermost hop into `blocks[0].aggregate`.
        labor: Destinations draw overlapping neighbours (LABOR-0), so that batches have fewer nodes.
        weighted: Draw in proportion to the edge weights. An edge of weight 0 is never drawn.
        sampler: With `cuda`, kernels on the device sample and gather the same batches.
        distributed: In a process group, `seeds` and `batch_size` are those of all ranks, and each rank
            gets its share of every batch. Off, this process works alone.
        cache, cache_size, cache_window: Which remote rows a rank keeps on a partitioned dataset.
        device_fraction: The share of the local rows, hottest first, that is kept on the device.
    """

    _evaluation = False

    def __init__(
        self,
        dataset: Dataset,
        seeds: Any = "train",
        fanouts: Sequence[int] = (15, 10, 5),
        batch_size: int = 1024,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_threads: int = 2,
        features: bool = True,
        device: torch.device | str = "cpu",
        replace: bool = False,
        drop_last: bool = False,
        replay: bool = False,
        prefetch: int | None = None,
        device_prefetch: bool = True,
        edge_ids: bool = False,
        fuse: str | None = None,
        labor: bool = False,
        weighted: bool = False,
        sampler: str = "cpu",
        distributed: bool = True,
        cache: str = DEFAULT_CACHE,
        cache_size: float = DEFAULT_SIZE,
        cache_window: int = DEFAULT_WINDOW,
        device_fraction: float = 0.0,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InputError(f"A Dataset is needed, not {type(dataset).__name__}; see Dataset.open and from_pyg.")
        contents, device = dataset._contents, usable_device(device)
        job = current_job() if distributed else ALONE
        self._epoch = 0
        workload = self._workload = Workload(
            contents=contents,
            fanouts=fanout_list("fanouts", fanouts),
            seed=random_seed("seed", seed),
            examples=contents.examples(seeds),
            batch_size=whole(1)("batch_size", batch_size),
            shuffle=shuffle,
            drop_last=drop_last,
            replace=bool(replace),
            labor=bool(labor),
            weighted=bool(weighted),
            replay=replay,
            evaluation=self._evaluation,
            rank=job.rank,
            num_ranks=job.size,
        )
        num_threads = thread_count("num_threads", num_threads)
        prefetch = prefetch_depth(prefetch, num_threads)
        choice = CacheChoice(cache, cache_size, cache_window)
        device_fraction = share("device_fraction", device_fraction)
        if one_of("cpu", "cuda")("sampler", sampler) == "cuda":
            check_gpu_sampler(workload, device)
        first_hop = None if fuse is None else FirstHop.of(fuse, contents)
        if first_hop is not None and not features:
            raise InputError("fuse needs the features; leave out fuse or features=False.")
        if job.size > 1:
            _check_alike(
                job, dataset, workload, {"features": bool(features), "fuse": fuse, "prefetch > 0": prefetch > 0}
            )
        inputs, remote = contents.model_inputs if features else None, None
        if inputs is not None and workload.fetches:
            remote = RemoteRows(Owners(inputs, job, first_hop, prefetch), choice.directory(workload))
        sources = Sources(
            graph=contents.graph,
            features=inputs,
            labels=None if contents.labels is None else contents.labels.values,
            subgraphs=contents.subgraphs,
            widen=device.type == "cpu",
            edge_ids=edge_ids,
            remote=remote,
            first_hop=first_hop,
        )
        hottest = hottest_local(workload, device_fraction) if features and device_fraction else np.zeros(0, np.int64)
        self._producer: BatchProducer | GpuProducer
        if sampler == "cuda":
            self._producer = GpuProducer(sources, workload, hottest, _gpu.Gpu(device), prefetch)
        else:
            resident = ResidentRows(inputs, hottest, device) if inputs is not None and len(hottest) else None
            self._producer = BatchProducer(sources, len(workload.fanouts), num_threads, prefetch, resident)
        self._prefetcher = DevicePrefetcher(device, bool(device_prefetch))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch, counted from 0."""
        self._epoch = whole(0)("epoch", epoch)

    def __len__(self) -> int:
        return len(self._workload)

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def _batches(self, epoch: int, first_step: int = 0) -> Generator[Batch, None, None]:
        steps = self._workload.steps(epoch, first_step)
        if isinstance(self._producer, GpuProducer):
            return self._producer.batches(steps, len(self) - first_step)
        return self._prefetcher.batches(self._producer.batches(steps, len(self) - first_step))

    def _take_stage_seconds(self) -> dict[str, float]:
        """The threads' time in each stage since the last call."""
        return self._producer.meter.take_seconds()

    def _take_traffic(self) -> dict[str, int]:
        """This rank's rows from each tier, and its bytes, since the last call."""
        return self._producer.meter.take_traffic()


def check_gpu_sampler(workload: Workload, device: torch.device) -> None:
    if workload.replay or workload.weighted or workload.contents.subgraphs is not None:
        raise InputError("The sampler cuda takes no subgraphs, replay or weighted sampling; choose the sampler cpu.")
    _gpu.cuda_runtime(device)


def check_same_dataset(job: Job, dataset: Dataset) -> None:
    job.agree({"their dataset's fingerprint": dataset._fingerprint}, "give all of them copies of one dataset")


def _check_alike(job: Job, dataset: Dataset, workload: Workload, more: dict[str, Any]) -> None:
    options = ("fanouts", "batch_size", "seed", "shuffle", "drop_last", "replace", "labor", "weighted", "replay")
    check_same_dataset(job, dataset)
    job.agree(
        {"seeds": f"{len(workload.examples)} ids ({xxhash.xxh3_64_hexdigest(workload.examples.tobytes())})"},
        "give every rank all seeds, which the loader shares out, or pass distributed=False",
    )
    job.agree({name: getattr(workload, name) for name in options} | more, "give all of them the same")


class EvaluationLoader(Loader):
    """Draws the same neighbours in every step and epoch, so a result does not depend on its batch."""

    _evaluation = True
