"""The GPU path: its order of operations against a mock of torch.cuda, and for real where there is a GPU."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import fast_trainer as ft
from fast_trainer.loading._device import DevicePrefetcher
from tests.helpers import as_lists, needs_gpu, random_dataset


class MockCuda:
    """A copy stays under way until its event is synchronised."""

    def __init__(self, monkeypatch):
        self.log, self.pinned, self.under_way, self.stream = [], {}, [], "compute"
        runtime = SimpleNamespace(cudaHostRegister=self.pin, cudaHostUnregister=self.pinned.pop)
        consumer = SimpleNamespace(wait_event=lambda event: self.log.append("wait"))
        replacements = {
            "cudart": lambda: runtime,
            "check_error": lambda status: None,
            "Stream": lambda device: "side",
            "stream": self.use_stream,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device: consumer,
            "Event": self.event,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(ft.Batch, "to", lambda batch, device, non_blocking: self.copy(batch))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    def pin(self, address, size, flags):
        assert address not in self.pinned
        self.pinned[address] = size

    @contextlib.contextmanager
    def use_stream(self, stream):
        self.stream = stream or "compute"
        yield

    def copy(self, batch):
        assert self.pinned[batch.x.data_ptr()] >= batch.x.nbytes
        self.log.append(f"copy on {self.stream}")
        self.under_way.append(weakref.ref(batch.x))
        return ft.Batch(x=batch.x.clone(), n_id=batch.n_id.clone())

    def event(self):
        source = self.under_way[-1]

        def synchronize():
            assert source() is not None, "the host buffer was released during its copy"
            self.under_way[:] = [other for other in self.under_way if other is not source]

        return SimpleNamespace(record=lambda: None, synchronize=synchronize)


def mock_loader(overlap):
    dataset = random_dataset(3000, width=256)
    loader = ft.Loader(dataset, list(range(300)), [5, 5], 100)
    loader._prefetcher = DevicePrefetcher(torch.device("cuda", 0), overlap)
    return dataset, loader


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (True, ["copy on side", *["copy on side", "wait", "use"] * 2, "wait", "use"]),
        (False, ["copy on compute", "wait", "use"] * 3),
    ],
)
def test_the_next_copy_starts_before_compute_unless_switched_off(monkeypatch, overlap, expected):
    cuda = MockCuda(monkeypatch)
    dataset, loader = mock_loader(overlap)
    for batch in loader:
        cuda.log.append("use")
        assert torch.equal(batch.x, torch.from_numpy(dataset.features(batch.n_id)))
    assert (cuda.log, cuda.under_way) == (expected, [])
    del loader


def test_leaving_early_finishes_copies_and_everything_is_unpinned_in_the_end(monkeypatch):
    cuda = MockCuda(monkeypatch)
    _, loader = mock_loader(overlap=True)
    for _ in range(30):
        next(iter(loader))
        assert cuda.under_way == []
    assert 0 < len(cuda.pinned) < 30
    del loader
    gc.collect()
    assert cuda.pinned == {}


def test_16_bit_features_are_widened_on_the_device():
    dataset = random_dataset(x=torch.randn(200, 8).bfloat16())
    batch = next(iter(ft.Loader(dataset, "train", [2], 10, device="meta")))
    assert (batch.x.dtype, batch.x.shape) == (torch.float32, (len(batch.n_id), 8))
    assert {t.device.type for t in (batch.x, batch.y, batch.blocks[0].indices, batch.blocks[0].e_id)} == {"meta"}


@needs_gpu
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_gpu_batches_equal_cpu_batches(overlap, dtype):
    dataset = random_dataset(5000, x=torch.randn(5000, 64).to(dtype))
    on_gpu = list(ft.Loader(dataset, "train", [5, 5], 200, device="cuda", device_prefetch=overlap))
    assert all(batch.x.is_cuda for batch in on_gpu)
    assert list(map(as_lists, on_gpu)) == list(map(as_lists, ft.Loader(dataset, "train", [5, 5], 200)))


@needs_gpu
@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin", "jknet", "sage-res-inception"])
def test_gpu_training_learns(tiny, model):
    config = ft.TrainConfig(device="cuda", epochs=10, batch_size=128, fanouts=[5, 5])
    assert ft.Trainer(ft.Dataset.open(tiny), model, config).fit()["test"]["accuracy"] > 0.75
