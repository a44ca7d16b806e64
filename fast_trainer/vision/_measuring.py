"""Times layers on this machine, and the link between two ranks."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fast_trainer.core._devices import usable_device
from fast_trainer.core._progress import progress_bar
from fast_trainer.distributed._job import current_job
from fast_trainer.vision._layers import Layer
from fast_trainer.vision._profile import LayerTimes, Link

_MOST_RUNS, _ENOUGH_SECONDS = 7, 0.25
_LARGEST_MESSAGE = 64 << 20


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _typical(run: Callable[[], Sequence[float]]) -> list[float]:
    """Repeats `run`, and returns the low median of each time that it reports, which discounts the slow first run."""
    runs = [run(), run()]
    while len(runs) < _MOST_RUNS and sum(map(sum, runs[1:])) < _ENOUGH_SECONDS:
        runs.append(run())
    return [statistics.median_low(column) for column in zip(*runs, strict=True)]


def time_layers(layers: Sequence[Layer], samples: Sequence[int], device: torch.device) -> list[LayerTimes]:
    known: dict[Any, tuple[Sequence[float], Sequence[float], float]] = {}
    times = [LayerTimes(layers[0].name, layers[0].shape, [0.0] * len(samples), [0.0] * len(samples), 0.0)]
    is_quiet = not current_job().is_leader
    with progress_bar("timing", len(layers) - 1, "layer", unit_scale=False, disable=is_quiet) as bar:
        for layer in layers[1:]:
            inputs = tuple((source.shape, source.requires_grad) for source in layer.inputs)
            kind = (layer.name if layer.module is None else repr(layer.module), inputs, len(layer.parameters))
            if kind not in known:
                forward, backward = zip(*(_time_pass(layer, count, device) for count in samples), strict=True)
                known[kind] = forward, backward, _time_update(layer, device)
            times.append(LayerTimes(layer.name, layer.shape, *known[kind]))
            bar.update()
    return times


def _time_pass(layer: Layer, count: int, device: torch.device) -> list[float]:
    def new(of: Layer) -> torch.Tensor:
        return torch.randn(count, *of.shape, device=device).to(of.dtype)

    given, gradient = [new(source).requires_grad_(source.requires_grad) for source in layer.inputs], new(layer)
    wanted = [tensor for tensor in (*given, *layer.parameters) if tensor.requires_grad]
    if layer.module is not None:
        # Batch norm refuses to train on one value.
        layer.module.train(gradient[:, :1].numel() > 1 if gradient.ndim > 1 else True)

    def run() -> list[float]:
        inputs = [x.clone() for x in given]
        started = _clock(device)
        out = layer(*inputs)
        turned = _clock(device)
        if out.requires_grad:
            torch.autograd.grad(out, wanted, gradient, allow_unused=True)
        return [turned - started, _clock(device) - turned]

    return _typical(run)


def _time_update(layer: Layer, device: torch.device) -> float:
    if not layer.parameters:
        return 0.0
    optimizer = torch.optim.Adam(layer.parameters, lr=0.0, fused=True)

    def run() -> list[float]:
        for parameter in layer.parameters:
            parameter.grad = torch.ones_like(parameter)
        started = _clock(device)
        optimizer.step()
        optimizer.zero_grad()
        return [_clock(device) - started]

    return _typical(run)[0]


def time_link(device_name: str) -> Link:
    """Measures the link between the job's first and last rank, which are the likeliest to be on different machines."""
    job, device = current_job(), usable_device(device_name)
    ends = (0, job.size - 1)

    def one_way(num_bytes: int) -> float:
        message, times = torch.zeros(num_bytes, dtype=torch.uint8, device=device), []
        for _ in range(3):
            started = _clock(device)
            for call in {ends[0]: (dist.send, dist.recv), ends[1]: (dist.recv, dist.send)}.get(job.rank, ()):
                call(message, sum(ends) - job.rank)
            times.append((_clock(device) - started) / 2)
        return job.lead(lambda: statistics.median(times))

    latency, size = one_way(1), 1 << 20
    while (seconds := one_way(size)) < _ENOUGH_SECONDS / 2 and size < _LARGEST_MESSAGE:
        size *= 4
    return Link(size / max(seconds - latency, seconds / 2), latency)
