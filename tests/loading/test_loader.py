import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import fast_trainer as ft
from fast_trainer import _native
from fast_trainer.data._features import Features
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from tests.helpers import as_lists, from_edges, loader_threads, needs_linux, random_dataset


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 7, 8, 16, 17, 100, 1433])
def test_features_and_labels_are_the_stored_rows(each_instruction_set, dtype, width):
    x = torch.randn(200, width).to(dtype)
    dataset = random_dataset(x=x)
    for batch in ft.Loader(dataset, "train", [3, 3], 50):
        assert batch.x.dtype == torch.float32
        assert torch.equal(batch.x, x[batch.n_id].float())
        assert batch.y.tolist() == dataset.y[batch.n_id[: batch.batch_size]].tolist()
        assert batch.seed_ptr.tolist() == list(range(batch.batch_size + 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_16_bit_value_widens_exactly(each_instruction_set, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64).nan_to_num(0, 0, 0)
    (batch,) = ft.Loader(from_edges([], len(x), x=x), np.arange(len(x)), [1], len(x), shuffle=False)
    assert torch.equal(batch.x.view(torch.int32), x.float().view(torch.int32))


def test_batches_and_views_stay_valid_while_held():
    dataset = random_dataset(3000, width=64)
    loader = ft.Loader(dataset, "train", [5, 5], 100)
    held = [(batch.x[1:], batch.n_id[1:].clone()) for _ in range(2) for batch in loader]
    del loader
    assert all(np.array_equal(x, dataset.features(nodes)) for x, nodes in held)


def test_buffers_are_reused():
    loader = ft.Loader(random_dataset(3000, width=64), "train", [5, 5], 100, num_threads=1)
    addresses = [batch.x.data_ptr() for _ in range(5) for batch in loader]
    assert len(set(addresses)) <= 12 < len(addresses)


def test_lengths_and_drop_last():
    dataset = random_dataset()
    for drop_last, sizes in [(False, [50, 50, 20]), (True, [50, 50])]:
        loader = ft.Loader(dataset, "train", [2], 50, drop_last=drop_last, features=False)
        assert ([batch.batch_size for batch in loader], len(loader)) == (sizes, len(sizes))
    assert list(ft.Loader(dataset, [], [2], 50)) == []


def test_replay_repeats_the_first_epoch_without_sampling_again():
    indices = np.random.default_rng(0).integers(0, 100, 1000)
    dataset = ft.Dataset.from_csr(np.arange(101) * 10, indices, x=np.eye(100))
    expected = [as_lists(batch) for batch in ft.Loader(dataset, np.arange(100), [3, 2], 16)]
    loader = ft.Loader(dataset, np.arange(100), [3, 2], 16, replay=True)
    next(iter(loader)).n_id.zero_()
    assert [as_lists(batch) for batch in loader] == expected
    indices[:] = 0
    assert [as_lists(batch) for batch in loader] == expected


def test_two_passes_can_be_open_at_once():
    dataset = random_dataset()
    together, apart = (ft.Loader(dataset, "train", [2], 16) for _ in range(2))
    pairs = [(as_lists(a), as_lists(b)) for a, b in zip(together, together, strict=True)]
    assert pairs == list(zip(*([as_lists(batch) for batch in apart] for _ in range(2)), strict=True))


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_no_more_than_prefetch_batches_are_asked_for_ahead(prefetch, monkeypatch):
    loader, keyed = ft.Loader(random_dataset(), "train", [2], 10, prefetch=prefetch), []
    monkeypatch.setattr("fast_trainer.sampling._workload.random_key", lambda *place: keyed.append(place) or 0)
    assert [len(keyed) for _ in loader] == [min(taken + prefetch, 12) for taken in range(1, 13)]


def test_a_batch_survives_pickling():
    batch = next(iter(ft.Loader(random_dataset(), "train", [2, 2], 10)))
    copy = pickle.loads(pickle.dumps(batch))
    assert as_lists(copy) == as_lists(batch)
    assert torch.equal(copy.blocks[0].e_id, batch.blocks[0].e_id)


def test_offsets_past_32_bits_reach_the_right_edges_and_rows(tmp_path):
    num_edges, num_nodes, width = 2**31 + 8, 2**21 + 4, 1024
    indices = np.lib.format.open_memmap(tmp_path / "indices.npy", "w+", np.int32, (num_edges,))
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (num_nodes, width))
    indptr = np.full(num_nodes + 1, num_edges)
    indptr[:2] = 0, num_edges - 2
    indices[-2:], x[-1], x[-2] = (num_nodes - 1, num_nodes - 2), 7, 9
    dataset = ft.Dataset(GraphData.plain(Graph(indptr, indices), Features.of(x, "float32")))

    (batch,) = ft.Loader(dataset, [1], [5], 1)
    assert batch.n_id.tolist() == [1, num_nodes - 2, num_nodes - 1]
    assert batch.blocks[0].e_id.tolist() == [num_edges - 2, num_edges - 1]
    assert batch.x.mean(dim=1).tolist() == [0, 9, 7]
    (batch,) = ft.Loader(dataset, [0], [20], 1)
    assert 2**30 < batch.blocks[0].e_id.max() < num_edges - 2


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("leave_early", [False, True])
def test_memory_stays_flat_and_no_threads_are_left(leave_early):
    loader = ft.Loader(random_dataset(5000, width=128), np.arange(2000), [5, 5], 400)

    def resident_after(passes):
        for _ in range(passes):
            for _ in loader:
                assert loader_threads() <= 2
                if leave_early:
                    break
        return psutil.Process().memory_info().rss

    settled = resident_after(20)
    # A batch is 2.5 MB, so a leak would be hundreds.
    assert resident_after(200) - settled < 20e6
    assert loader_threads() == 0


@needs_linux
def test_an_exception_in_the_consumer_stops_the_threads():
    with pytest.raises(ZeroDivisionError) as traceback_still_held:
        for _ in ft.Loader(random_dataset(), "train", [2], 4):
            raise ZeroDivisionError(loader_threads())
    assert traceback_still_held.value.args[0] > 0
    assert loader_threads() == 0


@pytest.mark.slow
def test_ctrl_c_ends_a_process_that_waits_for_a_batch():
    script = """
import numpy as np, fast_trainer as ft
dataset = ft.Dataset.from_csr(np.arange(100_001) * 20, np.random.randint(0, 100_000, 2_000_000))
loader = ft.Loader(dataset, np.arange(100_000), [10] * 4, 50_000, features=False)
while True:
    for batch in loader:
        print("running", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    batches = iter(ft.Loader(random_dataset(), "train", [2], 4))
    next(batches)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            next(batches)
        except ft.InputError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 29


@pytest.mark.parametrize(("name", "value"), [("indices", 10**9), ("indices", -1), ("indptr", 2**62), ("indptr", -5)])
def test_arrays_damaged_after_the_check_raise(name, value):
    arrays = {"indptr": np.arange(11), "indices": np.arange(10)}
    loader = ft.Loader(ft.Dataset.from_csr(**arrays), np.arange(10), [2, 2], 2, features=False)
    arrays[name][5] = value
    with pytest.raises(ft.InputError, match=f"damaged: {name}"):
        list(loader)
    arrays[name][5] = 5
    assert [batch.batch_size for batch in loader] == [2] * 5


def test_the_core_refuses_arrays_that_it_would_have_to_copy_or_misread():
    ids = np.arange(10)
    for wrong in (ids[::2], ids.astype(np.int32), ids.reshape(2, 5)):
        with pytest.raises(TypeError):
            _native.shuffle(wrong, 0)
    with pytest.raises(ft.InputError, match="int32 or int64"):
        _native.Graph(ids, ids.astype(np.int16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": "dev2"}, "no split 'dev2'; it has train, valid, test"),
        ({"fanouts": []}, "fanouts is"),
        ({"fanouts": [2, -2]}, "fanouts is"),
        ({"fanouts": 5}, "fanouts is"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_threads": 0}, "num_threads"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "gpu"}, "device 'gpu' is unknown"),
        ({"device": "cuda:99"}, "GPUs"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Loader(random_dataset(), **options)
