"""Brings batches to the device, one batch ahead of compute on a GPU."""

import weakref
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple

import torch

from fast_trainer import _native
from fast_trainer.core._batch import Batch, map_tensors
from fast_trainer.core._errors import InputError, shown
from fast_trainer.features._resident import ResidentRows
from fast_trainer.loading._producer import HostBatch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU of the process.
_MOST_COPIES_UNDER_WAY = 2


def usable_device(name: torch.device | str) -> torch.device:
    """`auto` is the GPU if there is one, and `cuda` is the current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"The device {shown(name)} is unknown; choose cpu, cuda or cuda:N.") from None
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"The device is {name}, but torch sees {torch.cuda.device_count()} GPUs; choose cpu.")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"This build of torch cannot use the device {name}; choose cpu.") from None
    return device


class _Pins:
    """Page-locks the loader's buffers once each, and keeps them mapped until they are unlocked."""

    def __init__(self) -> None:
        self._pinned: dict[int, _native.Allocation] = {}
        weakref.finalize(self, self._unpin, self._pinned, everything=True).atexit = False

    def add(self, allocations: Iterable[_native.Allocation]) -> None:
        self._unpin(self._pinned, everything=False)
        for allocation in allocations:
            if allocation.address not in self._pinned:
                status = torch.cuda.cudart().cudaHostRegister(allocation.address, allocation.size, _PORTABLE)
                torch.cuda.check_error(status)
                self._pinned[allocation.address] = allocation

    @staticmethod
    def _unpin(pinned: dict[int, _native.Allocation], everything: bool) -> None:
        for address in [address for address, held in pinned.items() if everything or held.retired]:
            torch.cuda.cudart().cudaHostUnregister(address)
            del pinned[address]


class _Copy(NamedTuple):
    host: HostBatch
    """torch does not track memory that it did not pin, so we hold it until the copy is done."""
    done: Any


class DevicePrefetcher:
    def __init__(self, device: torch.device, overlap: bool) -> None:
        self._device, self._overlap = device, overlap
        self._pins = _Pins() if device.type == "cuda" else None

    def batches(self, host_batches: Generator[HostBatch, None, None]) -> Generator[Batch, None, None]:
        with closing(host_batches):
            if self._pins is not None:
                yield from self._to_gpu(host_batches, self._pins)
            else:
                yield from map(self._to_other_device, host_batches)

    def _to_other_device(self, host: HostBatch) -> Batch:
        return _completed(host.batch if self._device.type == "cpu" else host.batch.to(self._device), host.resident)

    def _to_gpu(self, host_batches: Iterable[HostBatch], pins: _Pins) -> Generator[Batch, None, None]:
        stream = torch.cuda.Stream(self._device) if self._overlap else None
        copies: deque[_Copy] = deque()
        ahead: deque[tuple[Batch, Any, ResidentRows | None]] = deque()
        try:
            for host in host_batches:
                while len(copies) >= _MOST_COPIES_UNDER_WAY:
                    copies[0].done.synchronize()
                    copies.popleft()
                with torch.cuda.device(self._device), torch.cuda.stream(stream):
                    pins.add(host.allocations)
                    batch, done = host.batch.to(self._device, non_blocking=True), torch.cuda.Event()
                    done.record()
                copies.append(_Copy(host, done))
                ahead.append((batch, done, host.resident))
                if len(ahead) > self._overlap:
                    yield self._hand_over(*ahead.popleft())
            while ahead:
                yield self._hand_over(*ahead.popleft())
        finally:
            for copy in copies:
                copy.done.synchronize()

    def _hand_over(self, batch: Batch, done: Any, resident: ResidentRows | None) -> Batch:
        return _completed(handed_over(batch, done, self._device), resident)


def handed_over(batch: Batch, done: Any, device: torch.device) -> Batch:
    """From a side stream, whose work for the batch ends at the event `done`, to the current one."""
    consumer = torch.cuda.current_stream(device)
    if done is not None:
        consumer.wait_event(done)

    # The memory belongs to the side stream, which must not reuse it while the consumer reads.
    def lend(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(consumer)
        return tensor

    return map_tensors(batch, lend)


def _completed(batch: Batch, resident: ResidentRows | None) -> Batch:
    """Gives `x` its rows from device memory, and widens it."""
    streams = dict(batch)
    if resident is not None:
        streams["x"] = resident.merged(batch.x, streams.pop("_placement"), streams.pop("_num_seeds"))
    if "x" in streams:
        streams["x"] = streams["x"].float()
    return Batch(**streams)
