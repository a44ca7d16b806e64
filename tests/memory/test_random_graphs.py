import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import fast_trainer as ft
from fast_trainer.models._activation import Activation
from tests.memory.measures import allocated_peak, assert_identical, least_budget, results_of_step

ROWS, WIDTH = 256, 16
# Plans depend on measured times, so a failure may not survive shrinking.
unshrunk = settings(max_examples=25, phases=[Phase.generate])


class Doubled(torch.autograd.Function):
    """Fills its result behind the dispatcher's back, as compiled extensions do."""

    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        out.numpy()[:] = 2 * x.numpy()
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def half_overwritten(layer, a, b):
    out = a + 1
    out[:, : WIDTH // 2] = b[:, WIDTH // 2 :].sin()
    return out


def changed_after_a_read(layer, a, b):
    shift = torch.empty_like(a).copy_(b.detach()).add_(0.5)
    out = (a + shift).tanh()
    shift.mul_(2)
    return out + shift


def changed_through_numpy(layer, a, b):
    scale = b.detach().cos()
    scale.numpy()[::2] = 0.25
    return a * scale


def with_a_changing_buffer(layer, a, b):
    out = (a + layer.shift).tanh()
    layer.shift += 0.125
    return out


def with_two_results(layer, a, b):
    values, order = a.sort(1)
    return values * b.gather(1, order)


OPERATIONS = [
    lambda layer, a, b: layer.linear(a),
    lambda layer, a, b: layer.linear(a).relu_(),
    lambda layer, a, b: layer.norm(a),
    lambda layer, a, b: F.leaky_relu_(layer.norm(a).add_(b)),
    lambda layer, a, b: F.layer_norm(a, (WIDTH,)),
    lambda layer, a, b: F.dropout(a, 0.3),
    lambda layer, a, b: F.dropout(a + b, 0.3, inplace=True),
    lambda layer, a, b: a * torch.rand_like(a),
    lambda layer, a, b: a.tanh() * b.sigmoid(),
    lambda layer, a, b: a.softmax(1) + b,
    lambda layer, a, b: a.t().sin().t(),
    lambda layer, a, b: torch.cat([a[1::2], b[::2]]).cos(),
    lambda layer, a, b: a[:1].expand_as(b) * b.tanh(),
    lambda layer, a, b: a.index_select(0, torch.randperm(len(a))).tanh(),
    lambda layer, a, b: Doubled.apply(a).tanh(),
    half_overwritten,
    changed_after_a_read,
    changed_through_numpy,
    with_a_changing_buffer,
    with_two_results,
]
OWN_OPERATIONS = [*OPERATIONS, *[lambda layer, a, b: Activation(True, 0.5)(a, layer.linear.bias)] * 4]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("shift", torch.zeros(WIDTH))


class Program(nn.Module):
    def __init__(self, lines):
        super().__init__()
        torch.manual_seed(0)
        self.lines, self.layers = lines, nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        recent = [self.layers[0].linear(x)] * 3
        for number, (operation, back) in enumerate(self.lines):
            recent = [operation(self.layers[number % 3], recent[0], recent[back]), *recent[:2]]
        return recent[0]


def programs(operations):
    return st.lists(st.tuples(st.sampled_from(operations), st.integers(0, 2)), min_size=8, max_size=30).map(Program)


def budget_between(model, x, share, **options):
    roomy = ft.memory.Planner(1 << 30)
    results_of_step(copy.deepcopy(model), roomy, x)
    least = least_budget(lambda planner: results_of_step(copy.deepcopy(model), planner, x), **options)
    return int(least + share * max(0, roomy.plan.unplanned_peak - least))


@pytest.mark.slow
@unshrunk
@given(programs(OWN_OPERATIONS), st.sampled_from([0, 0.2, 0.6]), st.booleans())
def test_results_are_identical_over_batches_of_differing_sizes(model, share, swap):
    x, twin = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0)), copy.deepcopy(model)
    planner = ft.memory.Planner(budget_between(model, x, share, swap=swap), swap)
    for rows in (ROWS - 8, ROWS, ROWS // 2, ROWS):
        assert_identical(results_of_step(model, planner, x[:rows]), results_of_step(twin, None, x[:rows]))


@pytest.mark.slow
@unshrunk
@given(programs(OPERATIONS), st.sampled_from([0, 0.2, 0.6]), st.sampled_from([None, 4]))
def test_the_allocator_stays_within_the_budget(model, share, max_depth):
    x = torch.randn(8 * ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    budget = budget_between(model, x, share, swap=False, max_depth=max_depth)
    planner = ft.memory.Planner(budget, swap=False, max_depth=max_depth)
    traced, *planned = (allocated_peak(lambda: results_of_step(model, planner, x)) for _ in range(3))
    assert traced <= 1.1 * budget and max(planned) <= budget
