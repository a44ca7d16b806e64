"""Every rank makes the same random choices, and holds every whole tensor to compare with."""

import math

import torch

import fast_trainer as ft
from tests.ranks import place


def random_shape(random, num_axes, whole_axes=()):
    shape = [1] * num_axes
    for _ in range(random.randint(0, 4)):
        axis, factor = random.randrange(num_axes), random.choice([2, 2, 3, 5])
        if axis not in whole_axes and math.prod(shape) * factor <= place()[1]:
            shape[axis] *= factor
    return shape


def grid_of(random, shape):
    """On any of the ranks, so that two grids may be the same, overlap or be disjoint. Tiles may be empty."""
    sizes = [[random.randint(k == 0, 3) for k in range(count)][:: random.choice([1, -1])] for count in shape]
    ranks = random.sample(range(place()[1]), math.prod(shape))
    return ft.parallel.Grid(ranks, shape, [random.choice([None, axis]) for axis in sizes])


def random_grid(random, num_axes, whole_axes=()):
    return grid_of(random, random_shape(random, num_axes, whole_axes))


def tile(whole, grid):
    slices = grid.slices(whole.shape)
    return whole.new_zeros(0) if slices is None else whole.detach()[slices].clone()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)
