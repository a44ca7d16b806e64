import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import fast_trainer as ft
from fast_trainer.memory._eviction import Victim
from fast_trainer.memory._operators import facts_of
from tests.helpers import needs_linux
from tests.memory.measures import allocated_peak, assert_identical, mlp, results_of_step, within

X = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))
ACTIVATION, SPARSE = X.numel() * 4, X.to_sparse()
RING = torch.stack([torch.arange(32), torch.arange(32).roll(1)])


@pytest.fixture
def forgetful(monkeypatch):
    """A planner that recomputes all that it can."""
    monkeypatch.setattr("fast_trainer.memory._guide.Guide._release", lambda _, value: Victim(value, False))
    return ft.memory.Planner("1GiB", swap=False)


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.before, self.after = middle, mlp(2, 8), mlp(2, 8)
        self.norm, self.instances = nn.BatchNorm1d(8, affine=False), nn.InstanceNorm1d(4, track_running_stats=True)

    def forward(self, x):
        return self.after(self.middle(self, self.before(x)))


def narrow_norm_without_weights(model, h):
    return model.norm(h.bfloat16()).float()


def teacher_in_inference_mode(model, h):
    with torch.inference_mode():
        target = model.instances(model.norm(h).view(8, 4, 8)).view(32, 8)
    return h - target


def written_through_a_sparse_tensor(model, h):
    values = h.detach()[:, 0].cos()
    matrix = torch.sparse_coo_tensor(RING, values, (32, 32), check_invariants=False)
    matrix.neg_()
    return (h * values[:, None]).tanh()


def written_through_a_conjugate(model, h):
    z = torch.complex(h.detach(), h.detach())
    z.conj().mul_(2j)
    return h * z.real


def conjugates_within_a_kernel(model, h):
    return torch.linalg.pinv(torch.complex(h, h.sin())).imag.T


def products(model, h):
    return (h + 1).cumprod(1).cumprod(1).tanh() * (h + 1).prod(1, keepdim=True) * (h[0] + 1).prod()


def sparse_products(model, h):
    matrix = torch.sparse_coo_tensor(RING, h[:, 0].sin(), (32, 32), check_invariants=False).coalesce()
    return torch.sparse.mm(matrix, h).tanh() + matrix.detach().to_sparse_csr() @ h


def pygs_indices(model, h):
    edges = pytest.importorskip("torch_geometric").EdgeIndex(RING.flip(1), sparse_size=(32, 32))
    first = h.index_select(0, edges[0]).tanh()
    plain = RING[0] // 2
    pytest.importorskip("torch_geometric").Index(plain).add_(1)
    return first + h.index_select(0, plain)


def nested(model, h):
    return torch.cat(model.before[0](torch.nested.as_nested_tensor([h[:5], h[5:]])).relu().unbind())


def source_and_result_written_together(model, h):
    source = torch.empty(32, 8)
    source[:16], source[16:] = 0.5, 1.5
    result = source.exp()
    out = (h + result).tanh().sin().cos()
    torch._foreach_mul_([source, result], 2)
    return out


def replaced_data(model, h):
    factor = torch.from_numpy(np.ones(8, np.float32))
    out = h * factor
    factor.data = torch.full((8,), 2.0)
    return out


def checkpoints(model, h):
    h = checkpoint(lambda h: F.dropout(model.norm(h)).sin(), h.cos(), use_reentrant=False)
    return checkpoint(lambda h: F.dropout(model.norm(h)).sin(), h.cos(), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta) sta")
@pytest.mark.parametrize(
    "middle",
    [
        narrow_norm_without_weights,
        teacher_in_inference_mode,
        written_through_a_sparse_tensor,
        written_through_a_conjugate,
        conjugates_within_a_kernel,
        products,
        sparse_products,
        pygs_indices,
        nested,
        source_and_result_written_together,
        replaced_data,
        checkpoints,
    ],
)
def test_results_are_identical(forgetful, middle):
    model = Around(middle)
    twin = copy.deepcopy(model)
    for _ in range(2):
        assert_identical(results_of_step(model, forgetful, X[:32, :8]), results_of_step(twin, None, X[:32, :8]))


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_within_the_backward_pass(forgetful, kind):
    def trained(planner):
        model = mlp(3, 8)
        for bias in (layer.bias for layer in model[::2]):
            bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        optimizer = torch.optim.Adam([layer.bias for layer in model[::2]], **kind)
        for _ in range(2):
            with within(planner):
                model(X[:32, :8]).sum().backward()
        return list(model.parameters())

    assert_identical(trained(forgetful), trained(None))


def test_operators_with_a_hidden_random_state_are_not_replayed():
    assert not facts_of(torch.ops.aten._cudnn_rnn.default).is_replayable


def test_a_shrunken_source_is_an_error(forgetful):
    weight, shift = torch.ones(8, requires_grad=True), torch.ones(8)
    with pytest.raises(ft.TrainingError, match="add cannot be recomputed"), forgetful.step():
        loss = (weight + shift).tanh().sum()
        shift.untyped_storage().resize_(0)
        loss.backward()


def test_batches_that_are_loaded_within_a_step_are_not_kept():
    model, storages, losses = mlp(3), [], []
    with ft.memory.Planner(8 * ACTIVATION, swap=False).step():
        for _ in range(5):
            x = torch.from_numpy(X.numpy().copy())
            storages.append(StorageWeakRef(x.untyped_storage()))
            losses.append(model(x).sum())
            losses[-1].backward()
        assert [storage.expired() for storage in storages] == [True] * 4 + [False]


def test_a_dropped_batch_stays_while_replays_need_it(forgetful, monkeypatch):
    monkeypatch.setattr("fast_trainer.memory._step._ADMITTED_BETWEEN_SWEEPS", 0)
    model = Around(lambda _, h: h + torch.from_numpy(X[:32, :8].numpy().copy()))
    assert_identical(results_of_step(model, forgetful, X[:32, :8]), results_of_step(model, None, X[:32, :8]))


@needs_linux
def test_a_loaders_forked_workers_leave_the_step_alone():
    def collate(rows):
        return torch.cat(rows * 8)[: len(X)].sin().numpy()

    def gradients(planner):
        model = mlp()
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 20}
        with within(planner):
            loss = model(X).sum()
            for x in torch.utils.data.DataLoader([X], collate_fn=collate, **options):
                loss = loss + model(torch.from_numpy(x)).sum()
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_identical(gradients(ft.memory.Planner(8 * ACTIVATION, max_depth=0)), gradients(None))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_a_compiled_model_runs_eagerly(forgetful):
    graphs, model = [], mlp(2, 8)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_identical(results_of_step(compiled, forgetful, X[:32, :8]), results_of_step(model, None, X[:32, :8]))
    assert graphs == []


@pytest.mark.parametrize(
    "large",
    [lambda h: torch.cat([h] * 6, out=h.new_empty(0)), lambda h: SPARSE.clone()],
    ids=["out", "sparse"],
)
def test_room_is_made_for_unusual_results(large):
    def step(planner):
        with planner.step():
            h = model(X)
            held = large(h.detach())
            h.detach().sin()
            del held
            h.sum().backward()

    model, planner = mlp(20), ft.memory.Planner(22 * ACTIVATION, swap=False)
    traced, planned = (allocated_peak(lambda: step(planner)) / ACTIVATION for _ in range(2))
    assert traced <= 23 and planned <= 22


def test_a_step_that_needs_nearly_all_of_the_budget_keeps_it():
    def step(planner):
        with planner.step():
            torch.ones(20 * X.numel())
            model(X).sum().backward()

    model, budget = mlp(26), int(20.25 * ACTIVATION)
    planner = ft.memory.Planner(budget, swap=False)
    with warnings.catch_warnings(action="error"):
        assert all(allocated_peak(lambda: step(planner)) <= budget for _ in range(2))
