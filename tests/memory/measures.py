"""Memory as others than the planner see it."""

import contextlib
from itertools import accumulate

import torch
from torch import nn

import fast_trainer as ft


def allocated_peak(run):
    """The most bytes that torch's allocator has out during `run()`, beyond those before it."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)


def within(planner):
    return contextlib.nullcontext() if planner is None else planner.step()


def least_budget(step, **options):
    """`step(planner)` runs one step."""
    try:
        step(ft.memory.Planner(1, **options))
    except ft.memory.BudgetError as error:
        return error.least
    raise AssertionError("One byte was enough.")


def mlp(layers=12, width=64, dropout=0.0):
    torch.manual_seed(0)
    extras = [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh(), *extras)))


def results_of_step(model, planner, *inputs):
    """All that a step leaves behind."""
    torch.manual_seed(1)
    model.zero_grad()
    with within(planner):
        loss = model(*inputs).square().mean()
        loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [loss.detach(), *gradients, *model.buffers(), torch.get_rng_state()]


def assert_identical(found, expected):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
