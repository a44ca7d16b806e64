import torch

import fast_trainer as ft
from tests.memory.measures import assert_identical, within


def test_large_sums_of_gradients_are_pooled_and_identical():
    def gradients(planner):
        x, sums = torch.linspace(-1, 1, 1 << 19).view(512, -1).requires_grad_(), []
        with within(planner):
            shared = x.tanh()
            shared.register_hook(sums.append)
            (shared.sin() * shared.cos() + shared).square().sum().backward()
        return x.grad, *sums

    planned = gradients(ft.memory.Planner("1GiB"))
    assert_identical(planned, gradients(None))
    assert not planned[1].untyped_storage().resizable()
