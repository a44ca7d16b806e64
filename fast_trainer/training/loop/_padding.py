"""Batches of one fixed shape, which a CUDA graph needs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fast_trainer.core._batch import Batch
from fast_trainer.core._capture import NotCapturable
from fast_trainer.core._kernels import launch
from fast_trainer.data._labels import NO_CLASS
from fast_trainer.sampling._block import Block, Extra, lacks_extra
from fast_trainer.sampling._device_graph import DeviceExtras, DeviceGraph
from fast_trainer.sampling._room import Room

_UNIT_BYTES, _ARRAYS_A_LAUNCH = 16, 16
_TWO_NANS = 0x7FC000007FC00000


def sizes_of(batch: Batch) -> Room:
    """A fused hop's edges take no room, so they count as none."""
    blocks = batch.blocks[::-1]
    nodes = (blocks[0].num_dst, *(block.num_src for block in blocks if block.aggregate is None))
    return Room(nodes, tuple(len(block.indices) if block.aggregate is None else 0 for block in blocks))


class _Input(NamedTuple):
    """One buffer, and how it is filled from a batch."""

    buffer: Tensor
    source: Callable[[Batch], Tensor | int]
    """Gives the rows to copy, or a number to fill the buffer with."""
    filler: int | None
    """The 8 bytes that pad the rows. None repeats the last row."""


class PaddedBatch:
    """Buffers of fixed room that hold one batch after another. Padding has no label, so the loss ignores it.

    A buffer is added when the step first asks for it, until the batch is sealed for a capture.
    """

    def __init__(self, room: Room, graph: DeviceGraph) -> None:
        self.room, self.is_sealed, self._graph = room, False, graph
        self._inputs: dict[Hashable, _Input] = {}
        self._seed_ptr = torch.arange(room.nodes[0] + 1, device=graph.device)
        self._loaded: Batch

    def load(self, batch: Batch) -> None:
        self._loaded, inputs = batch, list(self._inputs.values())
        for start in range(0, len(inputs), _ARRAYS_A_LAUNCH):
            self._fill(inputs[start : start + _ARRAYS_A_LAUNCH])

    def batch(self) -> Batch:
        """The buffers as a batch. Its blocks are new, so they have cached nothing of an earlier batch."""
        num_nodes, num_seeds = self.room.nodes[-1], self.room.nodes[0]
        n_id = self._input("n_id", lambda batch: batch.n_id, num_nodes)
        no_label = _TWO_NANS if self._loaded.y.is_floating_point() else NO_CLASS
        return Batch(
            n_id=n_id,
            x=self._input("x", lambda batch: batch.x, num_nodes),
            y=self._input("y", lambda batch: batch.y, num_seeds, no_label),
            seed_ptr=self._seed_ptr,
            batch_size=num_seeds,
            global_batch_size=num_seeds,
            blocks=[self._block(hop, n_id) for hop in reversed(range(len(self.room.edges)))],
        )

    def real_rows(self, length: int) -> Tensor | None:
        """How many rows are not padding, in a tensor of this length. None if no buffer has that length."""
        if length not in (rooms := sum(self.room, ())):
            return None
        return self._input(("count", length), lambda batch: sum(sizes_of(batch), ())[rooms.index(length)], 2)[0]

    def edge_extra(self, hop: int, name: Extra) -> Tensor | None:
        if lacks_extra(self._graph.graph, name):
            return None
        if self._loaded.blocks[~hop].aggregate is not None:
            raise NotCapturable(f"it reads {name} of a fused block")
        return self._input((hop, name), lambda batch: getattr(batch.blocks[~hop], name), self.room.edges[hop])

    def _block(self, hop: int, n_id: Tensor) -> Block:
        num_dst, given = self.room.nodes[hop], self._loaded.blocks[~hop]
        # One entry more keeps the buffer a whole number of units.
        indptr = self._input((hop, "indptr"), lambda batch: batch.blocks[~hop].indptr, num_dst + 2, None)[:-1]
        num_src, indices, sums = num_dst, None, None
        if given.aggregate is None:
            num_src, num_edges = self.room.nodes[hop + 1], self.room.edges[hop]
            indices = self._input((hop, "indices"), lambda batch: batch.blocks[~hop].indices, num_edges, num_src - 1)
        else:
            sums = self._input("aggregate", lambda batch: batch.blocks[~hop].aggregate, num_dst)
        extras = DeviceExtras(self._graph, n_id[:num_src], num_dst, _EdgeExtras(self, hop))
        return Block(indptr, indices, num_src, extras, _aggregate=sums, _is_padded=True)

    def _input(
        self, key: Hashable, source: Callable[[Batch], Tensor | int], num_rows: int, filler: int | None = 0
    ) -> Tensor:
        if key not in self._inputs:
            if self.is_sealed:
                raise NotCapturable("it reads other parts of the batch from one step to the next")
            rows = source(self._loaded)
            like = rows if isinstance(rows, Tensor) else self._seed_ptr
            self._inputs[key] = _Input(like.new_empty(num_rows, *like.shape[1:]), source, filler)
            self._fill([self._inputs[key]])
        return self._inputs[key].buffer

    def _fill(self, inputs: list[_Input]) -> None:
        arrays: list[tuple[object, ...]] = []
        ends = list(accumulate(each.buffer.nbytes // _UNIT_BYTES for each in inputs))
        for (buffer, source, filler), end in zip(inputs, ends, strict=True):
            if isinstance(rows := source(self._loaded), Tensor):
                arrays.append((rows.contiguous(), buffer, rows.nbytes, end, filler or 0, filler is None))
            else:
                arrays.append((None, buffer, 0, end, rows, False))
        arrays += [(None, None, 0, ends[-1], 0, False)] * (_ARRAYS_A_LAUNCH - len(arrays))
        launch("PadArrays", self._graph.device, ends[-1], *arrays)


@dataclass(frozen=True)
class _EdgeExtras:
    """Gives a padded block the ids and weights of its edges, which are copied in with each batch."""

    padded: PaddedBatch
    hop: int

    def __getitem__(self, name: Extra) -> Tensor | None:
        return self.padded.edge_extra(self.hop, name)


class NormsIgnorePadding(TorchFunctionMode):
    """Makes every batch norm take its statistics from the real rows alone."""

    def __init__(self, padded: PaddedBatch) -> None:
        super().__init__()
        self._padded = padded

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_statistics = func is F.batch_norm and kwargs.get("training") and args[0].ndim == 2
        count = self._padded.real_rows(len(args[0])) if takes_statistics else None
        return func(*args, **kwargs) if count is None else _batch_norm(count, *args, **kwargs)


def _batch_norm(
    count: Tensor,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """F.batch_norm over the first `count` rows. For a single row it uses the running statistics, as our models do."""
    is_real, rows = (torch.arange(len(x), device=x.device) < count).unsqueeze(1), x.float()
    mean = (rows * is_real).sum(0) / count.clamp(min=1)
    variance = ((rows - mean) * is_real).square().sum(0) / count.clamp(min=1)
    if running_mean is not None and running_var is not None:
        is_batch = count > 1
        with torch.no_grad():
            running_mean += momentum * is_batch * (mean - running_mean)
            running_var += momentum * is_batch * (variance * count / (count - 1).clamp(min=1) - running_var)
        mean, variance = mean.where(is_batch, running_mean), variance.where(is_batch, running_var)
    scale = (variance + eps).rsqrt()
    out = (rows - mean) * (scale if weight is None else scale * weight)
    return (out if bias is None else out + bias).to(x.dtype)
