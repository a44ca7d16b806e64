import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import fast_trainer as ft
from fast_trainer.core._options import byte_count
from fast_trainer.memory._eviction import Policy
from fast_trainer.memory._simulation import Schedule, Simulation
from fast_trainer.memory._trace import Operator, Trace
from tests.helpers import ROOT, needs_gpu, needs_linux, random_dataset
from tests.memory.measures import allocated_peak, assert_identical, least_budget, mlp, results_of_step

X = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))
ACTIVATION = X.numel() * 4


def check_steps(model, planner, batches):
    twin = copy.deepcopy(model)
    for inputs in batches:
        assert_identical(results_of_step(model, planner, *inputs), results_of_step(twin, None, *inputs))


def halfway(model, *inputs):
    roomy = ft.memory.Planner("1GiB")
    results_of_step(copy.deepcopy(model), roomy, *inputs)
    least = least_budget(lambda planner: results_of_step(copy.deepcopy(model), planner, *inputs), swap=False)
    return (least + roomy.plan.unplanned_peak) // 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "gin", "jknet", "sage-res-inception"])
def test_graph_models_over_sampled_batches(name):
    model = ft.build_model(name, 8, 48, 3, num_layers=6)
    loader = ft.Loader(random_dataset(400), "train", fanouts=[2] * 6, batch_size=60)
    batches = [(batch.x, batch.blocks) for batch in loader]
    planner = ft.memory.Planner(halfway(model, *batches[0]), swap=False)
    check_steps(model, planner, batches)
    assert "recompute" in str(planner.plan)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Narrow(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, shape",
    [
        (lambda: ft.vision.build_model("inception", (3, 32, 32), 4), (16, 3, 32, 32)),
        (lambda: nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(4))), (32, 16, 16)),
        (lambda: Recurrent(16, 16, 6, dropout=0.2), (32, 32, 16)),
        (lambda: Narrow(*mlp(dropout=0.1)), (512, 64)),
        (lambda: nn.Sequential(*(nn.InstanceNorm1d(8, 1e-5, 0.1, True, True) for _ in range(9))), (32, 8, 64)),
    ],
    ids=["inception", "transformer", "lstm", "autocast", "instance norm"],
)
def test_torchs_layers(build, shape):
    model, x = build(), torch.randn(shape)
    planner = ft.memory.Planner(halfway(model, x), swap=False)
    check_steps(model, planner, [(x,)] * 3)
    assert "recompute" in str(planner.plan)


def test_the_budget_that_an_error_names_is_met():
    model = mlp(dropout=0.1)
    with pytest.raises(ft.memory.BudgetError, match=r"budget of 4\.0 KiB; raise it to \d+ bytes") as caught:
        results_of_step(model, ft.memory.Planner(4096, swap=False), X)
    least = pickle.loads(pickle.dumps(caught.value)).least
    planner = ft.memory.Planner(least, swap=False)
    assert f"{least} bytes" in str(caught.value) and least < 8 * ACTIVATION
    assert all(allocated_peak(lambda: results_of_step(model, planner, X)) <= least for _ in range(3))


def replays(model, planner, x):
    with torch.autograd.profiler.profile() as profile:
        results_of_step(model, planner, x)
    return (
        sum(event.name == "aten::tanh" and "aten::tanh" not in ancestors(event) for event in profile.function_events)
        - 12
    )


def ancestors(event):
    return [] if event.cpu_parent is None else [event.cpu_parent.name, *ancestors(event.cpu_parent)]


def test_the_plan_scales_with_the_batch():
    model, planner = mlp(), ft.memory.Planner(10 * ACTIVATION, swap=False)
    replays(model, planner, X), replays(model, planner, X)
    plan = planner.plan
    assert replays(model, planner, X) > replays(model, planner, X[:800]) > replays(model, planner, X[:256]) == 0
    assert planner.plan is plan
    larger = torch.cat([X, X[:300]])
    assert allocated_peak(lambda: results_of_step(model, planner, larger)) <= 10 * ACTIVATION
    assert planner.plan.unplanned_peak > plan.unplanned_peak


def test_other_operators_get_a_new_plan():
    planner = ft.memory.Planner(10 * ACTIVATION, swap=False)
    check_steps(mlp(), planner, [(X,)] * 3)
    for model in (mlp(20), mlp(dropout=0.5), mlp(8)):
        before = planner.plan
        assert allocated_peak(lambda model=model: results_of_step(model, planner, X)) <= 10 * ACTIVATION
        assert planner.plan is not before
        check_steps(model, planner, [(X,)])


def test_several_backward_passes_and_second_derivatives():
    def gradients(planner):
        model, x = mlp(), X.clone().requires_grad_()
        with planner.step() if planner else torch.enable_grad():
            loss = model(x).square().sum()
            loss.backward(retain_graph=True)
            torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_identical(gradients(ft.memory.Planner(least_budget(gradients, swap=False), swap=False)), gradients(None))


@pytest.mark.parametrize("is_outside", [False, True])
def test_changing_a_saved_tensor_is_still_an_error(is_outside):
    weight, outside = torch.ones(4, requires_grad=True), torch.ones(4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), ft.memory.Planner("1MB").step():
        factor = outside if is_outside else outside + 1
        loss = (weight * factor).sum()
        factor[:2] += 1
        loss.backward()


def test_a_backward_pass_after_the_step_works_only_if_nothing_was_evicted():
    model = mlp()
    expected = results_of_step(copy.deepcopy(model), None, X)[1:-1]
    with ft.memory.Planner("1GB").step():
        loss = model(X).square().mean()
    loss.backward()
    assert_identical([parameter.grad for parameter in model.parameters()], expected)
    with ft.memory.Planner(6 * ACTIVATION).step():
        loss = model(X).square().mean()
    with pytest.raises(ft.InputError, match=r"call backward\(\) inside"):
        loss.backward()


def test_a_failed_step_keeps_nothing_and_the_planner_goes_on():
    model, planner = mlp(), ft.memory.Planner(8 * ACTIVATION)
    gc.disable()
    try:
        with pytest.raises(ft.InputError, match="nested"), planner.step():
            storage = weakref.ref(model(X).untyped_storage())
            with planner.step():
                pass
        assert storage() is None
    finally:
        gc.enable()
    check_steps(model, planner, [(X,)])


def test_the_plan_is_printed_and_plotted(tmp_path):
    planner = ft.memory.Planner(8 * ACTIVATION, swap=False)
    assert planner.plan is None
    results_of_step(mlp(), planner, X)
    assert planner.plan.peak <= 8 * ACTIVATION < planner.plan.unplanned_peak
    assert str(planner.plan).splitlines()[2].split()[:3] == ["recompute", "256.0", "KiB"]
    planner.plan.plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "written, count", [("2GiB", 2 << 30), ("1.5 gb", 15 * 10**8), ("64k", 64000), (2e9, 2 * 10**9)]
)
def test_sizes(written, count):
    assert byte_count("budget", written) == count


@pytest.mark.parametrize("budget", [0, -1, "much", "2 Gbit", "", True, None, float("nan"), float("inf")])
def test_bad_budgets(budget):
    with pytest.raises(ft.InputError, match="such as 2GiB"):
        ft.memory.Planner(budget)


RESIDENT = """
import functools, torch, fast_trainer as ft
from experiments.memory_benchmark import measured, step_of
from tests.helpers import random_dataset
model = ft.build_model("sage-res-inception", 8, 256, 3, num_layers=6)
loader = ft.Loader(random_dataset(12000), "train", fanouts=[2] * 6, batch_size=1500)
steps = [functools.partial(step_of, model, functools.partial(model, b.x, b.blocks), b.y) for b in loader]
steps[0]()
budget = int(0.6 * measured(steps[:1])[1])
planner = ft.memory.Planner(budget, swap=False)
steps[0](planner)
print(measured([functools.partial(step, planner) for step in steps])[1] / budget)
"""


@pytest.mark.slow
@needs_linux
def test_the_resident_peak_with_heap_and_pools_keeps_to_the_budget():
    assert 0.5 < float(subprocess.check_output([sys.executable, "-c", RESIDENT], cwd=ROOT)) <= 1


@needs_gpu
@pytest.mark.parametrize("swap", [False, True])
def test_on_a_gpu(swap):
    model, x = mlp(dropout=0.1).cuda(), X.repeat(64, 1).cuda()
    planner = ft.memory.Planner(10 * 64 * ACTIVATION, swap)
    check_steps(model, planner, [(x,)] * 3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results_of_step(model, planner, x)
    assert torch.cuda.max_memory_allocated() - before <= 10 * 64 * ACTIVATION


@pytest.mark.parametrize("slow", [30, 1000])
def test_a_chain_sheds_the_sources_that_leave_it_no_room(slow):
    planner = ft.memory.Planner("1GB", swap=False)
    results_of_step(mlp(dropout=0.5), planner, X)
    events = tuple(
        event._replace(seconds=slow if event.name == "bernoulli_" else 1) if isinstance(event, Operator) else event
        for event in planner.plan._trace.events
    )
    simulation = Simulation(Trace(events, None), 9 * ACTIVATION, Schedule(Policy(0.02, 0))).run()
    assert simulation.ledger.peak <= 9 * ACTIVATION
