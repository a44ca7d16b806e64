import contextlib

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError, TrainingError
from fast_trainer.core._kernels import has_kernels, is_gpu, pinned_bytes
from fast_trainer.data._arrays import row_chunks


class KernelMismatch(TrainingError):
    """The CUDA kernels gave another first batch than the host. The argument says what differs."""

    def __str__(self) -> str:
        difference = f"The first batch from the CUDA kernels differs from the CPU's in {self.args[0]}"
        return f"{difference}; use --sampler cpu, and report this."


def check_kernels(device: torch.device) -> None:
    if not is_gpu(device):
        raise InputError(f"The sampler is cuda, but the device is {device}; choose a GPU, or the sampler cpu.")
    if not has_kernels(device):
        raise InputError(
            "This installation has no CUDA kernels; install it again with nvcc on the PATH, or choose the sampler cpu."
        )


class Gpu:
    """One loader's side stream. All of the loader's work is on it, so torch can safely reuse the tensors it frees."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device) if device.type == "cuda" else None

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Enter it on each thread, and never across a yield."""
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def work_so_far(self) -> torch.cuda.Event | None:
        """An event that follows all work queued so far, or None on the host."""
        return None if self._stream is None else self._stream.record_event()

    def upload(self, values: np.ndarray) -> Tensor:
        """Waits for the copy, so `values` may change afterwards."""
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device, copy=True)

    def borrow(self, *tensors: Tensor | None) -> None:
        """Lets this stream read tensors that the current stream has written, and may free."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(self._stream)


def fits_on(device: torch.device, num_bytes: int) -> bool:
    """Whether so much takes under half of the device's free memory."""
    return device.type != "cuda" or num_bytes < torch.cuda.mem_get_info(device)[0] // 2


def readable_on(device: torch.device, values: np.ndarray) -> Tensor:
    """A copy of a vector that kernels can read: on the device if it fits, else in pinned memory."""
    size, dtype = values.nbytes, torch.from_numpy(np.zeros(0, values.dtype)).dtype
    copy = torch.empty(size, dtype=torch.uint8, device=device) if fits_on(device, size) else pinned_bytes(size, device)
    for start, chunk in row_chunks(values.view(np.uint8)):
        copy[start : start + len(chunk)] = torch.from_numpy(chunk.copy())
    return copy.view(dtype) if size else copy.new_empty(0, dtype=dtype)
