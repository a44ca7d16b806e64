import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fast_trainer as ft
from tests.memory.measures import assert_identical, least_budget, mlp, results_of_step
from tests.vision.cnn_helpers import write_plan


class Summed(nn.Module):
    """Adds the sum over the ranks, whose replay on one rank alone would hang."""

    def forward(self, x):
        total = x.detach().cos()
        dist.all_reduce(total)
        return (x + total).tanh()


def steps_under_ddp(swap):
    rank = dist.get_rank()
    layers = [*mlp(5, dropout=0.1), nn.BatchNorm1d(64), Summed(), *mlp(5), nn.BatchNorm1d(64), Summed(), *mlp(3)]
    model = ft.sync_batch_norm(nn.Sequential(*layers))
    plain, planned = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    planner = ft.memory.Planner((12 + 4 * rank) << 18, swap)
    for rows in (1024, 1000, 900, 1024):
        x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(rank))
        assert_identical(results_of_step(planned, planner, x), results_of_step(plain, None, x))
    return planner.plan.peak / planner.plan.unplanned_peak


@pytest.mark.slow
@pytest.mark.parametrize("swap", [False, True])
def test_ddp_with_a_budget_for_each_rank(on_ranks, swap):
    assert max(on_ranks(2, steps_under_ddp, swap)) < 0.7


def steps_with_large_parameters():
    def step(model, planner):
        model.zero_grad()
        with planner.step():
            model(torch.ones(4, 256)).sum().backward()

    def wrapped():
        return DistributedDataParallel(mlp(8, 256), gradient_as_bucket_view=True)

    planner, model = ft.memory.Planner(least_budget(lambda planner: step(wrapped(), planner))), wrapped()
    for _ in range(3):
        step(model, planner)


@pytest.mark.slow
def test_the_budget_that_the_first_step_names_holds_when_ddp_rebuilds_its_buckets(on_ranks):
    on_ranks(2, steps_with_large_parameters)


@pytest.mark.slow
def test_the_flag_names_a_budget_that_gives_the_same_run(cli, tiny, tmp_path):
    command = ["train", tiny, "--model", "gin", "--fanouts", "3,3,3,3,3", "--epochs", 1, "--no-memory-swap", "--out"]
    message = cli.refuses(*command, tmp_path / "within", "--memory-budget", "10kB")
    cli(*command, tmp_path / "within", "--resume", "--memory-budget", re.search(r"\((\w+)\)", message)[1])
    cli(*command, tmp_path / "plain")
    assert (tmp_path / "within/model.safetensors").read_bytes() == (tmp_path / "plain/model.safetensors").read_bytes()
    assert "such as 2GiB" in cli.refuses(*command, tmp_path / "other", "--memory-budget", "lots")


def cnn_runs(plan, folder):
    def train(name, **options):
        config = ft.vision.CnnConfig(epochs=1, synthetic_steps=3, progress=False, memory_swap=False, **options)
        ft.vision.train(plan, "synthetic", config, folder / name)

    train("plain")
    with pytest.raises(ft.memory.BudgetError) as caught:
        train("failed", memory_budget=1)
    train("within", memory_budget=caught.value.least)


@pytest.mark.slow
def test_a_planned_cnn_on_two_ranks(on_ranks, tmp_path):
    plan = write_plan(
        tmp_path / "plan.json",
        "inception",
        [3, 32, 32],
        4,
        lambda name: [3 + len(name) % 2 * 8, 13 - len(name) % 2 * 8],
    )
    on_ranks(2, cnn_runs, plan, tmp_path)
    assert (tmp_path / "within/model.safetensors").read_bytes() == (tmp_path / "plain/model.safetensors").read_bytes()
