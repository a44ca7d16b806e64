import contextlib
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from fast_trainer import _native
from fast_trainer.core._errors import InputError, TrainingError
from fast_trainer.data._arrays import row_chunks


def cuda_runtime(device: torch.device) -> object:
    """Tests put None in its place, and the host then runs the kernels."""
    if device.type != "cuda":
        raise InputError(f"The sampler is cuda, but the device is {device}; choose a GPU, or the sampler cpu.")
    try:
        return import_module("fast_trainer._cuda").runtime
    except ImportError:
        raise InputError(
            "This installation has no CUDA kernels; install it again with nvcc on the PATH, or choose the sampler cpu."
        ) from None


def address(tensor: Tensor | None) -> int:
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()


def mismatch(what: str) -> TrainingError:
    return TrainingError(
        f"The first batch from the CUDA kernels differs from the CPU's in {what}; use --sampler cpu, and report this."
    )


class Gpu:
    """One loader's stream and kernels. All of its work is on that stream, so freed tensors are safe to reuse."""

    def __init__(self, device: torch.device) -> None:
        runtime, self.device = cuda_runtime(device), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.kernels = _native.Kernels(runtime, device.index or 0, self._stream.cuda_stream if self._stream else 0)

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Enter it on each thread, and never across a yield."""
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def work_so_far(self) -> torch.cuda.Event | None:
        """An event that follows all work queued so far, or None on the host."""
        return None if self._stream is None else self._stream.record_event()

    def empty(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, values: np.ndarray) -> Tensor:
        """Waits for the copy, so `values` may change afterwards."""
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device, copy=True)

    def pinned(self, size: int) -> Tensor:
        return torch.from_numpy(self.kernels.pinned(size))

    def readable(self, values: np.ndarray) -> Tensor:
        """A vector's bytes: on the device if they take under half of its free memory, else read over the bus."""
        fits = self._stream is not None and values.nbytes < torch.cuda.mem_get_info(self.device)[0] // 2
        copy = self.empty(values.nbytes, dtype=torch.uint8) if fits else self.pinned(values.nbytes)
        for start, chunk in row_chunks(values.view(np.uint8)):
            copy[start : start + len(chunk)] = torch.from_numpy(chunk.copy())
        return copy
