"""From a model's name to a plan's file."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from fast_trainer.core._devices import usable_device
from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._options import whole
from fast_trainer.distributed._job import current_job
from fast_trainer.distributed._launch import launch, threads_of_a_rank
from fast_trainer.training.loop._torch_state import torch_settings
from fast_trainer.vision._config import PlanConfig
from fast_trainer.vision._costs import Costs
from fast_trainer.vision._layers import Layer
from fast_trainer.vision._measuring import time_layers, time_link
from fast_trainer.vision._placement import BySamples
from fast_trainer.vision._plan import check_placements, check_scores, checked_counts, write_plan
from fast_trainer.vision._profile import Link, Profile, read_profile
from fast_trainer.vision._registry import build_model, strategy_named
from fast_trainer.vision._strategies import PlanContext, candidate_widths, data_parallel
from fast_trainer.vision._tracing import trace_layers

_STATED_LINK_LATENCY = 1e-4


def make_plan(model: str, config: PlanConfig, out: Path) -> dict[str, Any]:
    """Writes a plan, and returns its predicted times beside those of data parallelism and of one rank.

    In a job, all ranks measure together.
    """
    job, device, strategy = current_job(), usable_device(config.device), strategy_named(config.strategy)
    threads = config.threads or (None if job.size > 1 else threads_of_a_rank(config.ranks))
    with torch_settings(threads, device), _within_memory():
        layers = trace_layers(build_model(model, config.input_shape, config.classes).to(device), config.input_shape)
        check_scores(layers, config.classes)
        profile = _profile_of(layers, config, device)
    if config.save_profile is not None:
        job.lead(partial(profile.save, Path(config.save_profile)))
    costs = Costs(layers, profile)
    context = PlanContext(costs, config.ranks, config.batch_size, config.amplification)
    plans = {
        "plan": _checked(strategy(context), layers, config),
        "data_parallel": _checked(data_parallel(context), layers, config),
    }
    check_placements(layers, plans["plan"])
    plans["one_rank"] = _checked([1] * len(layers), layers, config)
    predicted = {name: costs.prediction(placements) for name, placements in plans.items()}
    head = {name: getattr(config, name) for name in ("input_shape", "classes", "batch_size", "ranks")}
    head = {"model": _as_seen_from(out, model), **head, "predicted": predicted["plan"]}
    job.lead(partial(write_plan, out, head, layers, plans["plan"]))
    rows = [
        {
            "name": layer.name,
            "samples": own.counts,
            "seconds": ours.compute + ours.transfer,
            "data_parallel_seconds": theirs.compute + theirs.transfer,
        }
        for layer, own, ours, theirs in zip(
            layers, plans["plan"], costs.along(plans["plan"]), costs.along(plans["data_parallel"]), strict=True
        )
    ]
    return {"layers": rows, "link": profile.link and dataclasses.asdict(profile.link), **predicted}


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if not (isinstance(error, torch.OutOfMemoryError) or "allocate memory" in first_line(error)):
            raise
        raise InputError(
            "The model and a whole batch do not fit in one device's memory; lower --batch-size or --input-shape."
        ) from error


def _profile_of(layers: Sequence[Layer], config: PlanConfig, device: torch.device) -> Profile:
    job, size = current_job(), config.batch_size
    samples = sorted({-(size // -width) for width in candidate_widths(config.ranks, size)})
    if config.profile is not None:
        profile = job.lead(partial(read_profile, Path(config.profile), layers, samples))
    else:
        link = _measured_link(config, device) if config.bandwidth is None and config.ranks > 1 else None
        profile = job.gather(Profile(samples, link, time_layers(layers, samples, device)))[0]
    if config.bandwidth is not None:
        latency = _STATED_LINK_LATENCY if profile.link is None else profile.link.latency
        return dataclasses.replace(profile, link=Link(config.bandwidth * 1e9 / 8, latency))
    if profile.link is None and config.ranks > 1:
        raise InputError(f"{config.profile} has no link; pass --bandwidth.")
    return profile


def _measured_link(config: PlanConfig, device: torch.device) -> Link:
    if current_job().size > 1:
        return time_link(device.type)
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        raise InputError("Measuring the link needs two GPUs; pass --bandwidth.")
    return launch(partial(time_link, device.type), 2, config.timeout)


def _checked(result: Any, layers: Sequence[Layer], config: PlanConfig) -> list[BySamples]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, Sequence) or len(result) != len(layers):
        raise InputError(
            f"The strategy {config.strategy} gave {shown(result)}, but needs an entry for each of {len(layers)} layers."
        )
    placements = []
    for layer, entry in zip(layers, result, strict=True):
        name = f"The entry of the strategy {config.strategy} for the layer {layer.name}"
        if isinstance(entry, Integral):
            entry = BySamples.even(config.batch_size, whole(1, config.ranks)(name, entry), config.ranks).counts
        placements.append(checked_counts(name, entry, config.batch_size, config.ranks))
    return placements


def _as_seen_from(plan: Path, model: str) -> str:
    """Makes the model file's path relative to the plan, so that the two can move together."""
    home, _, attribute = model.rpartition(":")
    return (
        f"{os.path.relpath(Path(home).resolve(), plan.resolve().parent)}:{attribute}" if home.endswith(".py") else model
    )
