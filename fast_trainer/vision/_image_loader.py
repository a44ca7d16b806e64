"""Gives a rank its slice of each batch of images. To the feature tiers, a file is a remote row."""

import math
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.cache._directory import Directory
from fast_trainer.cache._names import NONE
from fast_trainer.cache._ranking import capacity_of, ranking_of
from fast_trainer.core._batch import Batch
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._machine import usable_memory
from fast_trainer.core._timeline import record_span
from fast_trainer.data._contents import Contents
from fast_trainer.data._graph import Graph
from fast_trainer.features._assembly import HostAssembler
from fast_trainer.features._owners import Fetched, Planned
from fast_trainer.features._remote import RemoteRows
from fast_trainer.features._tiers import FeatureTiers, Gathered
from fast_trainer.loading._device import DevicePrefetcher
from fast_trainer.loading._producer import BATCHES_IN_USE, HostBatch, Meter
from fast_trainer.sampling._keys import Purpose, random_key
from fast_trainer.sampling._queue import Step
from fast_trainer.sampling._schedule import SeedSchedule
from fast_trainer.sampling._workload import Workload
from fast_trainer.vision._config import CnnConfig
from fast_trainer.vision._images import Images
from fast_trainer.vision._placement import BySamples

# ImageNet's, for colour and for any other channels.
_COLOUR, _GREY = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.449,), (0.226,))
# So that Ctrl-C or a broken image need not wait for a whole cache to fill.
_DECODED_TOGETHER = 256
# By default, the caches of all ranks together take one of so many parts of a machine's memory.
_MEMORY_PARTS = 8


class _Slice(NamedTuple):
    nodes: np.ndarray
    global_count: int
    epoch: int

    @property
    def step(self) -> Step:
        return Step(self.nodes, [])

    @property
    def reads(self) -> tuple[np.ndarray, None]:
        return self.nodes, None


class _Decoder:
    sum_cost, id_bytes = 1.0, 0

    def __init__(self, images: Images, num_threads: int) -> None:
        self._images, self._num_threads = images, num_threads

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        rows = np.empty((len(nodes), math.prod(self._images.stored_shape)), np.uint8)

        def decode(places: range) -> None:
            for place in places:
                rows[place] = self._images.decoded(int(nodes[place])).reshape(-1)

        with ThreadPoolExecutor(self._num_threads, "ft-decode") as threads:
            for start in range(0, len(nodes), _DECODED_TOGETHER):
                places = range(start, min(start + _DECODED_TOGETHER, len(nodes)))
                list(threads.map(decode, (places[k :: self._num_threads] for k in range(self._num_threads))))
        return rows

    def fetched(self, batches: Iterator[Planned], num_steps: int, together: int) -> Generator[Fetched, None, None]:
        for batch in batches:
            started, rows = time.perf_counter(), self.rows_of(batch.plan.requests())
            yield Fetched(*batch, rows, rows[:0], record_span("decode", started, "decode"))


def check_decodable(images: Images, nodes: np.ndarray, num_threads: int) -> None:
    for start in range(0, len(nodes), _DECODED_TOGETHER):
        _Decoder(images, num_threads).rows_of(nodes[start : start + _DECODED_TOGETHER])


def cached_images(images: Images, config: CnnConfig, batch_size: int) -> np.ndarray:
    """To a cache strategy, each image is a node with one loop, and the training images are the seeds."""
    count, examples = len(images.labels), images.splits["train"]
    contents = Contents(Graph(np.arange(count + 1), np.arange(count)))
    workload = Workload(contents=contents, examples=examples, fanouts=(1,), batch_size=batch_size, seed=config.seed)
    if config.cache_size is None:
        capacity = usable_memory() // (_MEMORY_PARTS * (config.nproc or 1) * math.prod(images.stored_shape))
    else:
        capacity = capacity_of(config.cache_size * len(examples) / count, workload)
    return ranking_of(config.cache if capacity else NONE, workload, local_nodes=slice(0, 0))[:capacity]


class ImageLoader:
    """Only the split train is shuffled, augmented and cached."""

    def __init__(
        self,
        images: Images,
        split: str,
        shares: BySamples,
        rank: int,
        seed: int,
        config: CnnConfig,
        device: torch.device,
    ) -> None:
        self._images, self._shares, self._rank, self._config = images, shares, rank, config
        self._is_training, batch_size = split == "train", sum(shares.counts)
        self._schedule = SeedSchedule(images.splits[split], batch_size, self._is_training, False, seed)
        has_cache = self._is_training and rank in shares.ranks
        kept = cached_images(images, config, batch_size) if has_cache else np.zeros(0, np.int64)
        files = RemoteRows(
            _Decoder(images, config.decode_threads),
            Directory(RangePartitionBook((0, 0, len(images.labels))), 0, kept, len(kept)),
        )
        self._rows = HostAssembler([], files.filled_cache(), None, "none", max_idle_buffers=1)
        self._tiers = FeatureTiers(files, self._assemble, config.prefetch)
        self._buffers = _native.BufferPool(config.prefetch + BATCHES_IN_USE)
        self._prefetcher, self._meter = DevicePrefetcher(device, config.device_prefetch), Meter()

    def __len__(self) -> int:
        return len(self._schedule)

    def _batches(self, epoch: int, first_step: int = 0) -> Generator[Batch, None, None]:
        return self._prefetcher.batches(self._host_batches(epoch, first_step))

    def _take_stage_seconds(self) -> dict[str, float]:
        return {
            "decode" if stage == "exchange" else stage: spent for stage, spent in self._meter.take_seconds().items()
        }

    def _take_traffic(self) -> dict[str, int]:
        return self._meter.take_traffic()

    def _host_batches(self, epoch: int, first_step: int) -> Generator[HostBatch, None, None]:
        slices = (
            _Slice(self._schedule.examples[places[self._shares.book(len(places))[self._rank]]], len(places), epoch)
            for _, places in self._schedule.steps(epoch, first_step)
        )
        with closing(self._tiers.gathered(slices, len(self) - first_step)) as gathered:
            yield from map(self._counted, gathered)

    def _counted(self, gathered: Gathered) -> HostBatch:
        self._meter.add(gathered.seconds)
        self._meter.traffic.update(gathered.traffic)
        return gathered.rows

    def _assemble(self, own: _Slice, fetched: Fetched | None) -> HostBatch:
        shape, count = self._images.input_shape, len(own.nodes)
        stored = self._rows(own, fetched).x.bytes().reshape(count, *self._images.stored_shape)
        buffer = self._buffers.acquire(4 * count * math.prod(shape))
        x = buffer.bytes().view(np.float32).reshape(count, *shape)
        key = random_key(self._schedule.seed, Purpose.AUGMENTATION, own.epoch)
        for out, image, sample in zip(x, stored, own.nodes.tolist(), strict=True):
            out[...] = self._view_of(image, _native.derive(key, sample)).transpose(2, 0, 1)
        mean, deviation = 255 * np.array(_COLOUR if shape[0] == 3 else _GREY, np.float32)[..., None, None]
        x -= mean
        x /= deviation
        streams = {"x": x, "y": self._images.labels[own.nodes], "sample": own.nodes}
        tensors = {name: torch.from_numpy(array) for name, array in streams.items()}
        return HostBatch(Batch(**tensors, batch_size=count, global_batch_size=own.global_count), buffer.allocations())

    def _view_of(self, image: np.ndarray, draw: int) -> np.ndarray:
        _, height, width = self._images.input_shape
        spare_rows, spare_columns = len(image) - height, image.shape[1] - width
        top, left = spare_rows // 2, spare_columns // 2
        if self._is_training and self._config.crop:
            top, left = (draw >> 32) % (spare_rows + 1), (draw >> 1 & 0x7FFFFFFF) % (spare_columns + 1)
        image = image[top : top + height, left : left + width]
        return image[:, ::-1] if self._is_training and self._config.flip and draw & 1 else image
