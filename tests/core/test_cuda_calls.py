"""The code that only a real GPU reaches, with stand-ins for torch.cuda."""

import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fast_trainer import _native
from fast_trainer.core import _capture, _kernels
from fast_trainer.core._capture import NotCapturable, RefuseHostReads

GPU = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    fake = mock.MagicMock()
    fake.Stream.side_effect = lambda *args, **kwargs: mock.Mock()
    fake.current_stream.return_value.cuda_stream = 0
    for name in (
        "CUDAGraph",
        "Stream",
        "current_stream",
        "stream",
        "device",
        "graph_pool_handle",
        "default_generators",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(_capture, "_capture_stream", cache(_capture._capture_stream.__wrapped__))
    monkeypatch.setattr(_kernels, "_cuda_runtime", cache(_kernels._cuda_runtime.__wrapped__))
    monkeypatch.setitem(sys.modules, "fast_trainer._cuda", SimpleNamespace(runtime=_native.host_runtime()))
    return fake


def test_kernels_that_the_driver_refuses_count_as_missing(cuda, monkeypatch):
    assert _kernels.has_kernels(GPU)
    monkeypatch.setattr(_native, "launch", mock.Mock(side_effect=RuntimeError("CUDA: the driver is too old")))
    with pytest.warns(UserWarning, match="cannot run on cuda:0.*too old"):
        assert not _kernels.has_kernels(torch.device("cuda", 0))


def test_a_graph_that_may_die_alone_is_captured_on_another_stream(cuda):
    with _capture.on_capture_stream(GPU):
        _capture.capture(lambda: None, GPU, pool=(0, 1))
    _capture.capture(lambda: None, GPU)
    warm_up, step, sampler = (call.args[0] for call in cuda.stream.call_args_list)
    assert warm_up is step is not sampler


def test_a_broken_capture_leaves_the_generator_and_the_allocator_usable(cuda, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", cuda.end_pool, raising=False)
    monkeypatch.delattr(torch._C, "_cuda_endAllocateCurrentStreamToPool", raising=False)
    cuda.CUDAGraph().capture_end.side_effect = RuntimeError("invalidated")
    with pytest.raises(RuntimeError, match="invalidated"):
        _capture.capture(lambda: None, GPU, pool=(0, 7))
    generator = cuda.default_generators[1]
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    cuda.end_pool.assert_called_once_with(1, (0, 7))


def test_indexing_that_would_break_a_capture_is_refused():
    x, on_device, on_host = torch.ones(3), torch.ones(3, device="meta"), torch.arange(2)
    mask = x > 0
    with RefuseHostReads():
        x[mask] = 2
        with pytest.raises(NotCapturable, match="reads a tensor's value"):
            x[mask] = x + 1
        with pytest.raises(NotCapturable, match="between the host and the GPU"):
            on_device[on_host]
