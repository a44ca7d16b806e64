"""Chooses the sampler and stacks the feature stores of a graph's batch stream."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
import xxhash

from fast_trainer.cache._choice import CacheChoice
from fast_trainer.cache._ranking import hottest_local
from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import has_kernels
from fast_trainer.data._dataset import Dataset, fingerprint_of
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType
from fast_trainer.distributed._job import Job
from fast_trainer.features._device_remote import with_remote_rows
from fast_trainer.features._gpu import GpuStore
from fast_trainer.features._host import HostStore
from fast_trainer.features._resident import ResidentStore
from fast_trainer.features._store import FeatureStore, LocalStore
from fast_trainer.loading._device import DevicePrefetcher
from fast_trainer.loading._stream import BatchStream
from fast_trainer.sampling._config import SamplingConfig
from fast_trainer.sampling._device_graph import DeviceGraph
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, check_kernels
from fast_trainer.sampling._gpu_sampler import GpuSampler
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._step import Steps
from fast_trainer.sampling._workload import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadingOptions:
    """Where and how far ahead batches are prepared. None of this changes their values."""

    device: torch.device
    num_threads: int
    prefetch: int
    device_prefetch: bool = True
    sampler: str = "cpu"
    device_fraction: float = 0.0
    cache: CacheChoice = CacheChoice()  # noqa: RUF009
    edge_ids: bool = False
    cuda_graph: bool = False
    """Whether the GPU sampler replays a CUDA graph."""


def open_stream(
    dataset: Dataset, workload: Workload, job: Job, options: LoadingOptions, fuse: str | None, features: bool = True
) -> BatchStream:
    """All ranks of the job must make the call."""
    data, prefetch, device = workload.data, options.prefetch, options.device
    if options.sampler == "cuda":
        check_gpu_sampler(workload, device)
    first_hop = None if fuse is None else FirstHop.of(fuse, data)
    if first_hop is not None and not features:
        raise InputError("fuse needs the features; leave out fuse or features=False.")
    if job.size > 1:
        _check_alike(job, dataset, workload, {"features": features, "fuse": fuse, "prefetch > 0": prefetch > 0})
    gpu, marks_seeds = Gpu(device) if options.sampler == "cuda" else None, data.examples.marks_seeds
    stores: dict[str, FeatureStore] = {}
    for name, inputs in data.model_inputs.items() if features else ():
        parts = inputs.book.parts_of(job.rank, job.size) if workload.fetches else range(len(inputs.book))
        host = HostStore(inputs, parts, first_hop, prefetch, widen=device.type == "cpu", marks_seeds=marks_seeds)
        hottest = hottest_local(workload, options.device_fraction) if options.device_fraction else np.zeros(0, np.int64)
        local: LocalStore = host
        if gpu is not None:
            local = GpuStore(host, gpu, inputs, workload.local_nodes, hottest, first_hop)
        elif len(hottest):
            local = ResidentStore(host, inputs, hottest, device)
        stores[name] = local
        if workload.fetches:
            # With several stores, a later one's thread would consume an earlier one, and so start its transfers.
            where = device if isinstance(local, GpuStore) and len(data.model_inputs) == 1 else None
            stores[name] = with_remote_rows(local, where, inputs, job, first_hop, options.cache.planner(workload))
    if gpu is None:
        return host_stream(data, workload, len(workload.fanouts), stores, options, first_hop)
    prefetcher = DevicePrefetcher(device, options.device_prefetch, sampled_there=True)
    sampler = GpuSampler(gpu, data, first_hop, prefetch, options.cuda_graph)
    return BatchStream(workload, sampler, stores, prefetcher, edge_ids=options.edge_ids, on_device=_on(device, data))


def host_stream(
    data: GraphData,
    steps: Steps,
    num_hops: int,
    stores: Mapping[str, FeatureStore],
    options: LoadingOptions,
    first_hop: FirstHop | None = None,
) -> BatchStream:
    """A stream on the host's sampler. Where a plain host store has all rows, the sampler's threads gather them."""
    table = next((store for store in stores.values() if isinstance(store, HostStore)), None)
    sampler = HostSampler(data, num_hops, options.num_threads, options.prefetch, first_hop, table)
    others = {name: store for name, store in stores.items() if store is not table}
    prefetcher = DevicePrefetcher(options.device, options.device_prefetch)
    marks_seeds, on_device = data.examples.marks_seeds, _on(options.device, data)
    return BatchStream(
        steps, sampler, others, prefetcher, marks_seeds=marks_seeds, edge_ids=options.edge_ids, on_device=on_device
    )


def _on(device: torch.device, data: GraphData) -> dict[EdgeType, DeviceGraph] | None:
    return {key: DeviceGraph(edges, device) for key, edges in data.edge_sets.items()} if has_kernels(device) else None


def check_gpu_sampler(workload: Workload, device: torch.device) -> None:
    if workload.sampling.replay or workload.sampling.weighted or workload.data.examples.marks_seeds:
        raise InputError("The sampler cuda takes no subgraphs, replay or weighted sampling; choose the sampler cpu.")
    check_kernels(device)


def check_same_dataset(job: Job, dataset: Dataset) -> None:
    job.agree({"their dataset's fingerprint": fingerprint_of(dataset)}, "give all of them copies of one dataset")


def _check_alike(job: Job, dataset: Dataset, workload: Workload, more: dict[str, object]) -> None:
    check_same_dataset(job, dataset)
    job.agree(
        {"seeds": f"{len(workload.examples)} ids ({xxhash.xxh3_64_hexdigest(workload.examples.tobytes())})"},
        "give every rank all seeds, which the loader shares out, or pass distributed=False",
    )
    sampling = {field.name: getattr(workload.sampling, field.name) for field in dataclasses.fields(SamplingConfig)}
    job.agree(sampling | {"seed": workload.seed, "shuffle": workload.shuffle} | more, "give all of them the same")
