"""Runs the real sampler and the real cache code for one rank after another, and counts."""

import dataclasses
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np

from fast_trainer import _native
from fast_trainer.cache._directory import Directory
from fast_trainer.cache._names import LOOKAHEAD, ORACLE, STRATEGIES
from fast_trainer.cache._ranking import capacity_of, ranking_of, remote_ranking
from fast_trainer.cache._strategies import where_positive
from fast_trainer.core._errors import InputError
from fast_trainer.core._machine import usable_cores
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._dataset import Dataset
from fast_trainer.data._graph import index_dtype
from fast_trainer.sampling._defaults import sampling_options
from fast_trainer.sampling._queue import StepQueue
from fast_trainer.sampling._workload import Workload
from fast_trainer.simulation._config import SimulateConfig
from fast_trainer.simulation._tally import Costs, Tally

_MOST_DEFAULT_THREADS = 8
_Tallies = dict[tuple[str, float], Tally]


def simulate(dataset: Dataset, config: SimulateConfig) -> list[dict[str, Any]]:
    """A result for each cache and size."""
    for name in set(config.cache) - {ORACLE}:
        STRATEGIES.get(name)
    dataset._check()
    contents, workload = dataset._contents, _workload(dataset, config)
    own_rows = workload.owners.sizes if workload.fetches else [dataset.num_nodes]
    tallies = {key: Tally(own_rows) for key in product(config.cache, config.cache_size)}
    threads = config.threads or min(usable_cores(), _MOST_DEFAULT_THREADS)
    queue = StepQueue.of_samples(contents, len(workload.fanouts), threads)
    total = workload.num_ranks * config.epochs * len(workload)
    with progress_bar("simulating", total, "batch", disable=not config.progress) as bar:
        for rank in range(workload.num_ranks):
            simulation = _RankSimulation if workload.fetches else _LocalSimulation
            simulation(dataclasses.replace(workload, rank=rank), config, tallies).run(queue, bar.update)
    costs = Costs(
        config.row_bytes or contents.model_inputs.row_bytes,
        index_dtype(dataset.num_nodes).itemsize,
        config.bandwidth * 1e9 / 8,
    )
    return [{"cache": name, "cache_size": size, **tally.report(costs)} for (name, size), tally in tallies.items()]


def _workload(dataset: Dataset, config: SimulateConfig) -> Workload:
    contents = dataset._contents
    examples = contents.labelled("train")
    if len(examples) == 0:
        raise InputError("The split train has no examples to train on; import the data with --random-split.")
    return Workload(
        contents=contents,
        examples=examples,
        **sampling_options(config, contents.subgraphs is not None, len(examples)),
        seed=config.seed,
        drop_last=config.drop_last,
        replace=config.replace,
        replay=config.replay,
        num_ranks=config.ranks or len(contents.book),
    )


class _LocalSimulation:
    """A rank that has every row."""

    def __init__(self, workload: Workload, config: SimulateConfig, tallies: _Tallies) -> None:
        self._workload, self._config, self._tallies = workload, config, tallies

    def run(self, queue: StepQueue, on_batch: Callable[[], Any]) -> None:
        for epoch in range(self._config.epochs):
            for prepared in queue.prepared(self._workload.steps(epoch)):
                for tally in self._tallies.values():
                    tally.local_rows += len(prepared.arrays.nodes())
                on_batch()


class _RankSimulation:
    def __init__(self, workload: Workload, config: SimulateConfig, tallies: _Tallies) -> None:
        self._workload, self._config, self._tallies = workload, config, tallies
        self._counters: list[tuple[Directory[None], Callable[[_native.FetchPlan], None]]] = []
        rankings: dict[str, np.ndarray] = {}
        for (name, size), tally in tallies.items():
            if name != ORACLE:
                scored_by = "vip" if name == LOOKAHEAD else name
                if scored_by not in rankings:
                    rankings[scored_by] = ranking_of(scored_by, workload)
                self._add_cache(rankings[scored_by], size, config.cache_window * (name == LOOKAHEAD), tally)
        self._oracle = _Oracle(workload) if ORACLE in config.cache else None
        if self._oracle is not None:
            self._counters.append((Directory(workload.owners, workload.rank), self._oracle.add))

    def run(self, queue: StepQueue, on_batch: Callable[[], Any]) -> None:
        for epoch in range(self._config.epochs):
            for prepared in queue.prepared(self._workload.steps(epoch)):
                nodes = prepared.arrays.nodes()
                for directory, count in self._counters:
                    _count_all(directory.add(None, nodes), count)
                on_batch()
            for directory, count in self._counters:
                _count_all(directory.finish(), count)
        for (name, size), tally in self._tallies.items():
            if name == ORACLE and self._oracle is not None:
                self._oracle.settle(size, tally)

    def _add_cache(self, ranking: np.ndarray, size: float, window: int, tally: Tally) -> None:
        workload = self._workload
        directory = Directory[None](workload.owners, workload.rank, ranking, capacity_of(size, workload), window)
        tally.filled[workload.rank] = len(directory.first_held)
        self._counters.append((directory, lambda plan: tally.add(workload.rank, plan)))


def _count_all(plans: Iterable[tuple[None, _native.FetchPlan]], count: Callable[[_native.FetchPlan], None]) -> None:
    for _, plan in plans:
        count(plan)


class _Oracle:
    """The best fixed cache holds the rows that a rank without a cache requests most often."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._local_rows = workload, 0
        self._requests, self._uses = np.zeros((2, workload.contents.graph.num_nodes), np.int64)

    def add(self, plan: _native.FetchPlan) -> None:
        requests, rows = plan.requests(), plan.rows()
        num_own = self._workload.owners.sizes[self._workload.rank]
        self._local_rows += plan.num_local
        self._requests[requests] += 1
        self._uses[requests] += np.bincount(rows[rows >= num_own] - num_own, minlength=len(requests))

    def settle(self, size: float, tally: Tally) -> None:
        workload, requests = self._workload, self._requests.copy()
        held = remote_ranking(where_positive(requests), workload.local_nodes)[: capacity_of(size, workload)]
        requests[held] = 0
        tally.local_rows += self._local_rows
        tally.cached_rows += int(self._uses[held].sum())
        tally.filled[workload.rank], tally.fetched[workload.rank] = len(held), requests.sum()
        tally.served += [requests[workload.owners[owner]].sum() for owner in range(workload.num_ranks)]
