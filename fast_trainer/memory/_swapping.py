"""Copies storages out and back while the step goes on: from a GPU to pinned memory, from a CPU to a file."""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fast_trainer.core._errors import TrainingError

_PROBE_BYTES = 8 << 20


def new_storage(size: int, device: torch.device) -> UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Copy(NamedTuple):
    """This records where a swapped storage is kept."""

    size: int
    device: torch.device
    place: Any
    """An offset in the file, or a pinned tensor."""


class SwapSpace:
    """A swap space keeps one step's swapped storages. Its file has no name, so it cannot outlive the process."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._copies: dict[int, _Copy] = {}
        self._moving: dict[int, Any] = {}
        self._streams: dict[torch.device, Any] = {}
        self._worker = ThreadPoolExecutor(1, "fast-trainer-swap")
        self._file: Any = None
        self._end = 0

    def start_storing(self, number: int, storage: UntypedStorage) -> None:
        size, device = storage.nbytes(), storage.device
        if device.type == "cuda":
            self._copies[number] = _Copy(size, device, torch.empty(size, dtype=torch.uint8, pin_memory=True))
            self._moving[number] = self._copy_beside(self._copies[number].place, _as_bytes(storage), device)
        else:
            self._copies[number] = _Copy(size, device, self._end)
            self._moving[number] = self._worker.submit(self._move, os.pwritev, storage, self._end)
            self._end += size

    def start_fetching(self, number: int) -> UntypedStorage:
        size, device, place = self._copies[number]
        storage = new_storage(size, device)
        if device.type == "cuda":
            self._moving[number] = self._copy_beside(_as_bytes(storage), place, device)
        else:
            self._moving[number] = self._worker.submit(self._move, os.preadv, storage, place)
        return storage

    def is_moving(self, number: int) -> bool:
        move = self._moving.get(number)
        return move is not None and not (move.done() if isinstance(move, Future) else move.query())

    def wait(self, number: int) -> None:
        move = self._moving.pop(number, None)
        if isinstance(move, Future):
            move.result()
        elif move is not None:
            torch.cuda.current_stream(self._copies[number].device).wait_event(move)

    def close(self) -> None:
        self._worker.shutdown()
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)
        if self._file is not None:
            self._file.close()
        self._copies.clear()
        self._moving.clear()

    def _copy_beside(self, target: Tensor, source: Tensor, device: torch.device) -> Any:
        """Copies on a side stream, and returns the event that marks the copy's end."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return stream.record_event()

    def _move(self, transfer: Callable[..., int], storage: UntypedStorage, offset: int) -> None:
        remaining = memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            while remaining:
                done = transfer(self._file.fileno(), [remaining], offset)
                if done == 0:
                    raise OSError("the file is too short")
                remaining, offset = remaining[done:], offset + done
        except OSError as error:
            raise TrainingError(
                f"Swapping to a file in {self._folder or tempfile.gettempdir()} failed ({error.strerror or error}); "
                "make room there, set TMPDIR to another folder, or pass --no-memory-swap (swap=False)."
            ) from error


def measure_swap_rate(folder: Path | None, device: torch.device) -> float:
    """Measures the bytes a second that swapping moves, averaged over both directions."""
    space, storage = SwapSpace(folder), torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device).untyped_storage()
    rounds = []
    try:
        for number in range(3):
            started = time.perf_counter()
            space.start_storing(number, storage)
            space.wait(number)
            fetched = space.start_fetching(number)
            space.wait(number)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            rounds.append(time.perf_counter() - started)
            del fetched
    finally:
        space.close()
    return 2 * _PROBE_BYTES / sorted(rounds)[1]
