"""Records GPU work once as a CUDA graph, so that one call can launch all of it again."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default}


class NotCapturable(RuntimeError):
    """The work does something that a CUDA graph cannot repeat. The message says what."""


class RefuseHostReads(TorchDispatchMode):
    """Raises NotCapturable before an operator makes the host wait for a value.

    CUDA would refuse it too, but only by breaking the capture that is under way.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_a_value(func, args, kwargs):
            raise NotCapturable(f"{func.overloadpacket.__name__} reads a tensor's value on the host")
        if _crosses_the_bus(func, args, kwargs):
            raise NotCapturable("it copies a tensor between the host and the GPU")
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _reads_a_value(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        # torch turns `x[mask] = number` into masked_fill_, which reads nothing.
        sets_a_number = len(args) > 2 and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:])
        return bool(masks) and not (sets_a_number and sum(index is not None for index in args[1]) == 1)
    return not _READS.isdisjoint(func.tags) and kwargs.get("output_size") is None


def _crosses_the_bus(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.lift_fresh.default:  # torch.tensor(values) has already made its copy.
        return args[0].is_cuda or args[0].ndim > 0
    if func in _INDEXING:
        return any(index is not None and index.device != args[0].device for index in args[1])
    if func is torch.ops.aten.copy_.default:
        return isinstance(args[1], Tensor) and args[0].device != args[1].device
    return (
        func is torch.ops.aten._to_copy.default and (kwargs.get("device") or args[0].device).type != args[0].device.type
    )


@contextlib.contextmanager
def on_capture_stream(device: torch.device, shares_pool: bool = True) -> Iterator[None]:
    """Runs work on a stream that captures use, in order with the current stream's. Warm-up runs belong here."""
    if device.type != "cuda":
        yield
        return
    stream, current = _capture_stream(device, shares_pool), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def capture(work: Callable[[], object], device: torch.device, pool: object = None) -> Callable[[], None]:
    """Records `work` without running it, and returns what replays it on the then current stream.

    The work must have run before, and the caller must keep alive every tensor that it reads or writes. No other
    thread may draw random numbers on this GPU meanwhile. Graphs that never run at the same time may share a `pool`,
    and must then be dropped together.
    """
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    memory: Any = pool or torch.cuda.graph_pool_handle()
    # A destructor that frees GPU or pinned memory would break the capture.
    gc.collect()
    gc.disable()
    try:
        with on_capture_stream(device, pool is not None):
            # In this mode, the loader's threads may go on allocating and copying.
            graph.capture_begin(pool=memory, capture_error_mode="thread_local")
            try:
                with RefuseHostReads():
                    work()
            finally:
                _end(graph, device, memory)
    finally:
        if was_collecting:
            gc.enable()
    return graph.replay


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: object) -> None:
    """If CUDA has broken the capture off, torch may still take it to be under way, which eager steps cannot bear.

    Its generator would refuse to draw, and its allocator would never again reuse a batch's memory.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        generator = torch.cuda.default_generators[device.index]
        generator.graphsafe_set_state(generator.clone_state())
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):  # From torch 2.8, and before.
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(device.index, pool)
        raise


@contextlib.contextmanager
def apart_from_dropout(device: torch.device) -> Iterator[None]:
    """Gives a graph that is captured meanwhile a random state of its own.

    Older releases of torch rewrite that state on the GPU at every replay, also of a graph that draws nothing. A
    replay on a side stream would then change the dropout of the step that runs beside it.
    """
    if device.type != "cuda":
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    shared = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(shared)


@cache
def _capture_stream(device: torch.device, shares_pool: bool) -> torch.cuda.Stream:
    """A graph that shares no pool may die alone, so it gets another stream than those that do.

    When a graph dies, newer releases of torch free its stream's cuBLAS workspace, even if other graphs still use that.
    """
    # torch hands out the same few streams again and again. No loader takes one of high priority.
    return torch.cuda.Stream(device, priority=-1)
