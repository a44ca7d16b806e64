"""Launches the kernels of csrc/cuda/ on torch's current stream."""

import contextlib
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
    """False on a CPU, and where the package was installed without nvcc."""
    return is_gpu(device) and _runtime(device) is not None


def launch(name: str, device: torch.device, count: int, *fields: object) -> None:
    """Runs a kernel for `count` elements. `fields` are those of its struct, in order; a tuple is a nested struct.

    A tensor gives the address of its first value, and None a null pointer. Nothing keeps the tensors alive.
    """
    if count:
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        _native.launch(_runtime(device), name, count, device.index or 0, stream, list(_flat(fields)))


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Host memory that kernels can read. Unlike torch's, its size is not rounded up to a power of two."""
    return torch.from_numpy(_native.pinned(_runtime(device), size, device.index or 0))


def _flat(fields: Iterable[object]) -> Iterator[object]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _flat(field)
        else:
            yield (field.data_ptr(), field.element_size()) if isinstance(field, Tensor) else field


def _runtime(device: torch.device) -> object:
    return _cuda_runtime() if device.type == "cuda" else _host_runtimes[-1]


@cache
def _cuda_runtime() -> object:
    try:
        return import_module("fast_trainer._cuda").runtime
    except ImportError:
        return None
