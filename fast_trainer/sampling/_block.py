from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.data._graph import Graph
from fast_trainer.sampling._hops import Hop


@dataclass(frozen=True, eq=False)
class BlockOrigin:
    """Enough to work out on demand whatever a batch does not carry. It stays on the host."""

    graph: Graph
    hop: Hop
    sources: np.ndarray
    unpacks_edge_ids: bool
    is_fused: bool = False


class Block:
    """One layer's sampled edges, in positions of `batch.n_id`.

    Destination i is also source i, and its edges come from `indices[indptr[i]:indptr[i + 1]]`.
    A block unpacks as `(edge_index, e_id, (num_src, num_dst))`. A fused one has `aggregate` in place of edges.
    """

    def __init__(self, _indptr: Tensor, _content: Tensor, _origin: BlockOrigin, /) -> None:
        """The content is the indices, or the aggregate."""
        self._indptr, self._content, self._origin = _indptr, _content, _origin

    @property
    def indptr(self) -> Tensor:
        return self._indptr

    @property
    def indices(self) -> Tensor:
        if self._origin.is_fused:
            raise InputError("A fused block has no edges; read its `aggregate`, or do not fuse.")
        return self._content

    @property
    def aggregate(self) -> Tensor | None:
        """Each destination's neighbours, reduced as the model's `first_hop` says. None unless fused."""
        return self._content if self._origin.is_fused else None

    @property
    def num_src(self) -> int:
        return len(self._origin.sources)

    @property
    def num_dst(self) -> int:
        return len(self._indptr) - 1

    @property
    def size(self) -> tuple[int, int]:
        return self.num_src, self.num_dst

    @cached_property
    def edge_index(self) -> Tensor:
        """[2, edges]: sources, then destinations."""
        return torch.stack([self.indices, self._destinations])

    @cached_property
    def src_id(self) -> Tensor:
        return self._beside_edges(self._origin.sources)

    @cached_property
    def src_degree(self) -> Tensor:
        """Each source's in-degree in the whole graph."""
        return self._beside_edges(self._origin.graph.in_degrees(self._origin.sources))

    @cached_property
    def dst_degree(self) -> Tensor:
        """Each destination's in-degree in the whole graph."""
        return self._beside_edges(self._origin.graph.in_degrees(self._origin.sources[: self.num_dst]))

    @cached_property
    def e_id(self) -> Tensor:
        """Each edge's position in `dataset.indices`."""
        return self._beside_edges(self._stored_positions)

    @cached_property
    def edge_weight(self) -> Tensor | None:
        weights = self._origin.graph.weights
        return None if weights is None else self._beside_edges(weights[self._stored_positions])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Block":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def __len__(self) -> int:
        return 3

    def __iter__(self) -> Iterator[Any]:
        return iter((self.edge_index, self.e_id if self._origin.unpacks_edge_ids else None, self.size))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return f"Block(num_src={self.num_src}, num_dst={self.num_dst}, edges={int(self._indptr[-1])})"

    @cached_property
    def _destinations(self) -> Tensor:
        return torch.repeat_interleave(self._indptr.diff(), output_size=len(self.indices))

    @cached_property
    def _stored_positions(self) -> np.ndarray:
        origin = self._origin
        return origin.graph.native().drawn_edges(origin.sources[: self.num_dst], origin.hop.native())

    def _fused(self, aggregate: Tensor) -> "Block":
        origin = replace(self._origin, sources=self._origin.sources[: self.num_dst], is_fused=True)
        return Block(self._indptr, aggregate, origin)

    def _of_sources(self, per_node: np.ndarray) -> Tensor:
        return self._beside_edges(per_node[self._origin.sources])

    def _beside_edges(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._indptr.device)

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Block":
        return Block(change(self._indptr), change(self._content), self._origin)
