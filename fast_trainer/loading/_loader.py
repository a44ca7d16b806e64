from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from fast_trainer.core._batch import Batch
from fast_trainer.core._errors import InputError
from fast_trainer.core._options import fanout_list, random_seed, thread_count, whole
from fast_trainer.data._dataset import Dataset
from fast_trainer.loading._device import DevicePrefetcher, usable_device
from fast_trainer.loading._producer import BatchProducer, Sources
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
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InputError(f"A Dataset is needed, not {type(dataset).__name__}; see Dataset.open and from_pyg.")
        contents, device = dataset._contents, usable_device(device)
        self._epoch = 0
        self._workload = Workload(
            contents=contents,
            fanouts=fanout_list("fanouts", fanouts),
            seed=random_seed("seed", seed),
            examples=contents.examples(seeds),
            batch_size=whole(1)("batch_size", batch_size),
            shuffle=shuffle,
            drop_last=drop_last,
            replace=bool(replace),
            replay=replay,
            evaluation=self._evaluation,
        )
        sources = Sources(
            graph=contents.graph,
            features=contents.model_inputs if features else None,
            labels=None if contents.labels is None else contents.labels.values,
            subgraphs=contents.subgraphs,
            widen=device.type == "cpu",
            edge_ids=edge_ids,
        )
        num_threads = thread_count("num_threads", num_threads)
        prefetch = num_threads + 1 if prefetch is None else whole(0)("prefetch", prefetch)
        self._producer = BatchProducer(sources, len(self._workload.fanouts), num_threads, prefetch)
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
        return self._prefetcher.batches(self._producer.batches(self._workload.steps(epoch, first_step)))

    def _take_stage_seconds(self) -> dict[str, float]:
        """The threads' time in each stage since the last call."""
        seconds = dict(self._producer.stage_seconds)
        self._producer.stage_seconds.clear()
        return seconds


class EvaluationLoader(Loader):
    """Draws the same neighbours in every step and epoch, so a result does not depend on its batch."""

    _evaluation = True
