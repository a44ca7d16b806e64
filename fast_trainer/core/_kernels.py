"""Launches the kernels of csrc/cuda/ on torch's current stream."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from fast_trainer import _native

_host_runtimes: list[object] = []


@contextlib.contextmanager
def host_as_gpu(runtime: object = None) -> Iterator[None]:
    """Makes the CPU take a GPU's paths in this process, with the host running the kernels. This is for tests."""
    _host_runtimes.append(runtime or _native.host_runtime())
    try:
        yield
    finally:
        _host_runtimes.pop()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and bool(_host_runtimes))


def has_kernels(device: torch.device) -> bool:
    """False on a CPU, where the package was installed without nvcc, and on a GPU that cannot run its kernels."""
    return is_gpu(device) and _runtime(device) is not None


def launch(name: str, device: torch.device, count: int, *fields: object) -> None:
    """Runs a kernel for `count` elements. `fields` are those of its struct, in order; a tuple is a nested struct.

    A tensor gives the address of its first value, and None a null pointer. Nothing keeps the tensors alive.
    """
    if count:
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        with _selected(device):
            _native.launch(_runtime(device), name, count, device.index or 0, stream, list(_flat(fields)))


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Host memory that kernels can read. Unlike torch's, its size is not rounded up to a power of two."""
    with _selected(device):
        return torch.from_numpy(_native.pinned(_runtime(device), size, device.index or 0))


def _selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Our runtime makes the device the thread's current one, for torch too. Leaving this puts the old one back."""
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


def _flat(fields: Iterable[object]) -> Iterator[object]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _flat(field)
        else:
            yield (field.data_ptr(), field.element_size()) if isinstance(field, Tensor) else field


def _runtime(device: torch.device) -> object:
    return _cuda_runtime(device) if device.type == "cuda" else _host_runtimes[-1]


@cache
def _cuda_runtime(device: torch.device) -> object:
    """Tries a launch that does nothing, since nvcc may have been too new for the driver or for the card."""
    try:
        runtime = import_module("fast_trainer._cuda").runtime
    except ImportError:
        return None
    try:
        with _selected(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            _native.launch(runtime, "Unplace", 1, device.index or 0, stream, [None, None, 0, None])
    except RuntimeError as error:
        advice = "install again with an nvcc of torch's CUDA version"
        warnings.warn(f"The CUDA kernels cannot run on {device} ({error}); {advice}.", stacklevel=1)
        return None
    return runtime
