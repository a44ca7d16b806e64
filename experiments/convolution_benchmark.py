"""A large convolution, forward and backward, on one rank and split over two. One thread a rank."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch

import fast_trainer as ft
from fast_trainer.distributed._job import current_job
from fast_trainer.distributed._launch import launch


def counter(file, key):
    return int(Path("/proc/self", file).read_text().split(f"{key}:")[1].split()[0])


def step(layer, shape):
    """Seconds, the resident peak with the input and both gradients, and bytes sent."""
    Path("/proc/self/clear_refs").write_text("5")
    resident = counter("status", "VmRSS")
    x, gradient = torch.full(shape, 0.5, requires_grad=True), torch.ones(shape)
    current_job().gather(None)
    written, started = counter("io", "wchar"), time.perf_counter()
    layer(x).backward(gradient)
    return (
        time.perf_counter() - started,
        (counter("status", "VmHWM") - resident) * 1024,
        counter("io", "wchar") - written,
    )


def measure(shape, rounds):
    torch.set_num_threads(1)
    job, conv = current_job(), torch.nn.Conv2d(shape[1], shape[1], 3, padding=1)
    split = ft.parallel.distribute(conv, ft.parallel.Grid([0, 1], (1, 1, 2, 1)))
    results = []
    for _ in range(1 + rounds):
        one = job.gather(step(conv, shape) if job.is_leader else job.gather(None))[0]
        two = job.gather(step(split, (*shape[:2], shape[2] // 2, shape[3])))
        results.append((*one[:2], *map(max, zip(*two, strict=True))))
    return [statistics.median(values) for values in zip(*results[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=[1, 128, 512, 512])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    batch, channels, _, width = arguments.shape
    one_s, one_bytes, two_s, two_bytes, sent = launch(partial(measure, arguments.shape, arguments.rounds), 2, 600)
    print(f"one rank: {one_s:.2f} s, {one_bytes / 1e6:.0f} MB; two: {two_s:.2f} s, {two_bytes / 1e6:.0f} MB a rank")
    print(f"{one_s / two_s:.2f}x as fast, with {two_bytes / one_bytes:.2f}x the memory")
    halos, weights = 2 * 4 * batch * channels * width, 4 * (9 * channels + 1) * channels
    print(f"a rank sends {sent:,.0f} bytes: its halo and that gradient are {halos:,}, and the weights {weights:,}")


if __name__ == "__main__":
    main()
