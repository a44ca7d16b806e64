"""The GPU path: its order of operations against a mock of torch.cuda, and for real where there is a GPU."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import fast_trainer as ft
from fast_trainer.core._batch import map_tensors
from fast_trainer.loading._device import DevicePrefetcher, Parcel
from fast_trainer.sampling import _gpu
from tests.helpers import as_lists, needs_gpu, random_dataset


class MockEvent:
    """It covers the work that its stream had been given when it was recorded, and nothing before that."""

    def __init__(self, cuda):
        self._cuda, self.covers = cuda, []

    def record(self):
        self.covers = [work for work in self._cuda.unfinished if work.stream == self._cuda.stream]
        return self

    def synchronize(self):
        for work in self.covers:
            assert work.is_done or work.source() is not None, "the host buffer was released during its copy"
            work.is_done = True


class MockCuda:
    """Work stays unfinished until an event that covers it is synchronised."""

    def __init__(self, monkeypatch):
        self.log, self.pinned, self.stream, self._work, self._lent = [], {}, "compute", [], []
        runtime = SimpleNamespace(cudaHostRegister=self.pin, cudaHostUnregister=self.pinned.pop)
        self._consumer = SimpleNamespace(wait_event=self.wait)
        replacements = {
            "cudart": lambda: runtime,
            "check_error": lambda status: None,
            "Stream": lambda device: "side",
            "stream": self.use_stream,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device: self._consumer,
            "Event": lambda: MockEvent(self),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(Parcel, "to", lambda parcel, device, non_blocking: self.copy(parcel))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self._lent.append((tensor, stream)))

    @property
    def unfinished(self):
        return [work for work in self._work if not work.is_done]

    def pin(self, address, size, flags):
        assert address not in self.pinned
        self.pinned[address] = size

    @contextlib.contextmanager
    def use_stream(self, stream):
        before, self.stream = self.stream, stream or "compute"
        yield
        self.stream = before

    def queue(self, result, source):
        fields = {"stream": self.stream, "is_done": False, "is_awaited": False}
        self._work.append(SimpleNamespace(result=result, source=weakref.ref(source), **fields))

    def copy(self, parcel):
        x = parcel.rows["node"].x
        assert self.pinned[x.data_ptr()] >= x.nbytes
        self.log.append(f"copy on {self.stream}")
        copy = map_tensors(parcel._replace(allocations=[]), torch.clone)
        self.queue(copy.rows["node"].x, x)
        return copy

    def wait(self, event):
        self.log.append("wait")
        for work in event.covers:
            work.is_awaited = True

    def use(self, batch):
        self.log.append("use")
        (work,) = (work for work in self._work if work.result is batch.x)
        assert work.is_awaited, "compute did not wait for the batch"
        lent = {id(tensor) for tensor, stream in self._lent if stream is self._consumer}
        tensors = [batch.x, batch.y, batch.n_id, *(t for b in batch.blocks for t in (b.indptr, b.indices))]
        assert lent >= set(map(id, tensors)), "the side stream may reuse memory that compute still reads"


def mock_loader(overlap):
    dataset = random_dataset(3000, width=256)
    loader = ft.Loader(dataset, list(range(300)), [5, 5], 100)
    loader._stream.prefetcher = DevicePrefetcher(torch.device("cuda", 0), overlap)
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
        cuda.use(batch)
        assert torch.equal(batch.x, torch.from_numpy(dataset.features(batch.n_id)))
    assert (cuda.log, cuda.unfinished) == (expected, [])
    del loader


def test_leaving_early_finishes_copies_and_everything_is_unpinned_in_the_end(monkeypatch):
    cuda = MockCuda(monkeypatch)
    _, loader = mock_loader(overlap=True)
    for _ in range(30):
        next(iter(loader))
        assert cuda.unfinished == []
    assert 0 < len(cuda.pinned) < 30
    del loader
    gc.collect()
    assert cuda.pinned == {}


def test_compute_waits_for_rows_that_the_kernels_gathered(monkeypatch, host_gpu):
    cuda = MockCuda(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: SimpleNamespace(to=lambda *_, **__: tensor))
    loader = ft.Loader(random_dataset(), "train", [3, 3], 40, sampler="cuda")
    loader._stream.prefetcher = DevicePrefetcher(torch.device("cuda", 0), True, sampled_there=True)
    store = loader._stream.stores["node"]
    gather = store._gather

    def queued_gather(read):
        rows = gather(read)
        cuda.queue(rows.x, rows.x)
        return rows

    monkeypatch.setattr(store, "_gather", queued_gather)
    monkeypatch.setattr(_gpu.Gpu, "work_so_far", lambda gpu: MockEvent(cuda).record())
    for batch in loader:
        cuda.use(batch)
    assert cuda.log == ["wait", "use"] * 3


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
