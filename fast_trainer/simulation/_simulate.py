"""Runs the real sampler and the real cache code for one rank after another, and counts."""

import dataclasses
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from fast_trainer.cache._names import LOOKAHEAD, ORACLE, STRATEGIES
from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.cache._ranking import capacity_of, ranking_of, remote_ranking
from fast_trainer.cache._strategies import where_positive
from fast_trainer.core._errors import InputError
from fast_trainer.core._machine import usable_cores
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._dataset import Dataset, check_dataset, data_of
from fast_trainer.data._graph import index_dtype
from fast_trainer.data._sets import only
from fast_trainer.models._registry import build_model
from fast_trainer.sampling._config import with_defaults
from fast_trainer.sampling._first_hop import FirstHop, chosen_fusion
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._workload import Workload
from fast_trainer.simulation._config import SimulateConfig
from fast_trainer.simulation._tally import Costs, Tally

_MOST_DEFAULT_THREADS = 8
_Tallies = dict[tuple[str, float], Tally]
_Counter = tuple[FetchPlanner[None], Tally]


def simulate(dataset: Dataset, config: SimulateConfig) -> list[dict[str, Any]]:
    """A result for each cache and size."""
    for name in set(config.cache) - {ORACLE}:
        STRATEGIES.get(name)
    check_dataset(dataset)
    data, workload = data_of(dataset), _workload(dataset, config)
    own_rows = workload.owners.sizes if workload.fetches else [dataset.num_nodes]
    tallies = {key: Tally(own_rows) for key in product(config.cache, config.cache_size)}
    threads = config.threads or min(usable_cores(), _MOST_DEFAULT_THREADS)
    first_hop = _first_hop(dataset, config, workload)
    sampler = HostSampler(data, len(workload.fanouts), threads, threads + 1, first_hop)
    inputs = only(data.model_inputs)
    row_bytes = config.row_bytes or inputs.row_bytes
    sum_bytes = row_bytes * 4 * inputs.width // inputs.row_bytes
    costs = Costs(row_bytes, sum_bytes, index_dtype(dataset.num_nodes).itemsize, config.bandwidth * 1e9 / 8)
    total = workload.num_ranks * config.epochs * len(workload)
    with progress_bar("simulating", total, "batch", disable=not config.progress) as bar:
        for rank in range(workload.num_ranks):
            own = dataclasses.replace(workload, rank=rank)
            if workload.fetches:
                _RankSimulation(own, config, sampler, costs.sum_cost, tallies).run(first_hop is not None, bar.update)
            else:
                _count_local(own, config, sampler, tallies, bar.update)
    return [{"cache": name, "cache_size": size, **tally.report(costs)} for (name, size), tally in tallies.items()]


def _first_hop(dataset: Dataset, config: SimulateConfig, workload: Workload) -> FirstHop | None:
    if config.fuse == "off":
        return None
    model = build_model(
        config.model,
        dataset.in_channels,
        config.hidden,
        dataset.num_classes or 2,
        len(workload.fanouts),
        dropout=config.dropout,
    )
    kind = chosen_fusion(config.fuse, model, workload.data)
    # The weights change no plan.
    return None if kind is None else FirstHop.of("sum", workload.data)


def _workload(dataset: Dataset, config: SimulateConfig) -> Workload:
    data = data_of(dataset)
    examples = data.examples.labelled("train")
    if len(examples) == 0:
        raise InputError("The split train has no examples to train on; import the data with --random-split.")
    sampling, num_ranks = with_defaults(config, data.examples), config.ranks or len(data.book)
    return Workload(data=data, examples=examples, sampling=sampling, seed=config.seed, num_ranks=num_ranks)


def _capacity(size: float, workload: Workload) -> int:
    return capacity_of(size, workload.data.nodes.count, workload.num_ranks)


def _count_local(
    workload: Workload, config: SimulateConfig, sampler: HostSampler, tallies: _Tallies, on_batch: Callable[[], Any]
) -> None:
    """For a rank that has every row."""
    for epoch in range(config.epochs):
        for sample in sampler.samples(workload.steps(epoch)):
            for tally in tallies.values():
                tally.local_rows += len(sample.reads(workload.data.examples.node_set))
            on_batch()


class _RankSimulation:
    """Plans one rank's batches under every cache and size, and adds the plans to the tallies."""

    def __init__(
        self, workload: Workload, config: SimulateConfig, sampler: HostSampler, sum_cost: float, tallies: _Tallies
    ) -> None:
        self._workload, self._config, self._sampler, self._sum_cost = workload, config, sampler, sum_cost
        self._tallies = tallies

    def run(self, is_fused: bool, on_batch: Callable[[], Any]) -> None:
        workload, rankings, counters = self._workload, dict[str, np.ndarray](), []
        for (name, size), tally in self._tallies.items():
            if name != ORACLE:
                scored_by = "vip" if name == LOOKAHEAD else name
                if scored_by not in rankings:
                    rankings[scored_by] = ranking_of(scored_by, workload)
                counters.append(self._counter(rankings[scored_by], size, name == LOOKAHEAD, tally))
        sizes = {size: tally for (name, size), tally in self._tallies.items() if name == ORACLE}
        oracle = _Oracle(workload) if sizes else None
        self._sample(counters, oracle, on_batch)
        if oracle is not None and is_fused:
            # Which sums are sent depends on what is cached, so the counts do not give the traffic.
            counters = [self._counter(oracle.ranking(), size, False, tally) for size, tally in sizes.items()]
            self._sample(counters, None, lambda: None)
        elif oracle is not None:
            for size, tally in sizes.items():
                oracle.settle(size, tally)

    def _counter(self, ranking: np.ndarray, size: float, looks_ahead: bool, tally: Tally) -> _Counter:
        workload, window = self._workload, self._config.cache_window * looks_ahead
        planner = FetchPlanner[None](workload.owners, workload.rank, ranking, _capacity(size, workload), window)
        tally.filled[workload.rank] = len(planner.first_held)
        return planner, tally

    def _sample(self, counters: list[_Counter], oracle: "_Oracle | None", on_batch: Callable[[], Any]) -> None:
        rank, node_set = self._workload.rank, self._workload.data.examples.node_set
        for epoch in range(self._config.epochs):
            for sample in self._sampler.samples(self._workload.steps(epoch)):
                nodes, fused = sample.reads(node_set).numpy(), sample.fused_hop(node_set)
                indptr = None if fused is None else fused.indptr.numpy()
                for planner, tally in counters:
                    for _, plan in planner.add(None, nodes, indptr, self._sum_cost):
                        tally.add(rank, plan)
                if oracle is not None:
                    oracle.add(nodes)
                on_batch()
            for planner, tally in counters:
                for _, plan in planner.finish():
                    tally.add(rank, plan)


class _Oracle:
    """The best fixed cache holds the rows that a rank without a cache requests most often."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._local_rows = workload, 0
        self._uncached = FetchPlanner[None](workload.owners, workload.rank)
        self._requests, self._uses = np.zeros((2, workload.data.graph.num_nodes), np.int64)

    def add(self, nodes: np.ndarray) -> None:
        ((_, plan),) = self._uncached.add(None, nodes)
        requests, rows = plan.requests(), plan.rows()
        num_own = self._workload.owners.sizes[self._workload.rank]
        self._local_rows += plan.num_local
        self._requests[requests] += 1
        self._uses[requests] += np.bincount(rows[rows >= num_own] - num_own, minlength=len(requests))

    def ranking(self) -> np.ndarray:
        return remote_ranking(where_positive(self._requests), self._workload.local_nodes)

    def settle(self, size: float, tally: Tally) -> None:
        workload, requests = self._workload, self._requests.copy()
        held = self.ranking()[: _capacity(size, workload)]
        requests[held] = 0
        tally.local_rows += self._local_rows
        tally.cached_rows += int(self._uses[held].sum())
        tally.filled[workload.rank], tally.fetched[0, workload.rank] = len(held), requests.sum()
        tally.served[0] += [requests[workload.owners[owner]].sum() for owner in range(workload.num_ranks)]
