from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader
from torch_geometric.data import Data

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._splits import select
from fast_trainer.pyg._sampler import Sampler, new_key
from fast_trainer.pyg._slicing import Slicer

_BATCHES_IN_USE = 3
_Sliced = tuple[Any, dict[str, Tensor]]


@dataclass
class _Pass(Iterator[Any]):
    _batches: Iterator[Any]
    _count: Callable[[], int]

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return self._count()


class NeighborLoader(loader.NeighborLoader):
    """PyG's NeighborLoader for homogeneous graphs, on the C++ sampler. `num_workers` counts threads.

    The edges are always sorted, whatever `is_sorted` promises. Transforms run in the calling thread.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_sampler_output: Callable[..., Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, Data):
            raise InputError(
                f"{type(data).__name__} is not supported: for now this loader takes only a homogeneous Data, "
                "neither heterogeneous graphs nor feature stores."
            )
        input_nodes = _checked_inputs(input_nodes, input_time, data.num_nodes or 0)
        max_idle = kwargs.get("num_workers", 0) * (kwargs.get("prefetch_factor") or 2) + _BATCHES_IN_USE
        self._slicer = Slicer(max_idle)
        sampler = neighbor_sampler or Sampler(
            data,
            num_neighbors,
            replace=replace,
            subgraph_type=subgraph_type if directed else "induced",
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            input_time=input_time,
            max_idle_buffers=max_idle,
        )
        super().__init__(
            data,
            num_neighbors,
            input_nodes,
            None if input_time is None else torch.as_tensor(input_time),
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.node_sampler, Sampler):
            return super().__iter__()
        # Drawn now, so that what the loop's body draws cannot depend on how far the threads are ahead.
        key, positions = new_key(self.generator), iter(self._index_sampler)
        return _Pass(map(self._finished, self._samples(positions, key)), self.__len__)

    def filter_fn(self, out: Any) -> Any:
        return self._finished((out, {})) if isinstance(self.node_sampler, Sampler) else super().filter_fn(out)

    def _samples(self, positions: Iterator[Any], key: int) -> Iterator[_Sliced]:
        # A changed sample needs other rows.
        levels = {} if self.transform_sampler_output else self._slicer.levels(self.data)

        def sample(step: int, index: Any) -> _Sliced:
            out = self.node_sampler.sample_from_nodes(self.input_data[index], _native.derive(key, step))
            return out, self._slicer.plain_rows(self.data, levels, out)

        if self.num_workers == 0:
            yield from (sample(*step) for step in enumerate(positions))
            return
        pool = ThreadPoolExecutor(self.num_workers, "ft-pyg")
        ahead: deque[Future[_Sliced]] = deque()
        try:
            for step in enumerate(positions):
                ahead.append(pool.submit(sample, *step))
                if len(ahead) > self.num_workers * self.prefetch_factor:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _finished(self, sliced: _Sliced) -> Any:
        out, ready = sliced
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        ready = ready or self._slicer.plain_rows(self.data, self._slicer.levels(self.data), out)
        batch = self._slicer.batch(self.data, out, ready)
        batch = batch if self.transform is None else self.transform(batch)
        pins = self.pin_memory and torch.cuda.is_available() and hasattr(batch, "pin_memory")
        return batch.pin_memory() if pins else batch


def _checked_inputs(given: Any, times: Any, num_nodes: int) -> Tensor:
    """A mask stays a mask, because PyG then takes its nodes for `input_id`."""
    nodes = np.arange(num_nodes) if given is None else select(given, num_nodes, "input_nodes")
    if times is not None and len(times) != len(nodes):
        raise InputError(f"input_time has {len(times)} entries, but there are {len(nodes)} input nodes.")
    if given is not None and (mask := as_numpy(given, "input_nodes")).dtype == bool:
        return torch.tensor(mask.reshape(-1))
    return torch.tensor(nodes)
