"""Learning a dataset's labels from sampled neighbourhoods."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fast_trainer.cache._names import STRATEGIES, check_strategy
from fast_trainer.cache._ranking import ranking_of
from fast_trainer.core._errors import InputError
from fast_trainer.data._dataset import Dataset
from fast_trainer.data._splits import STANDARD_SPLITS
from fast_trainer.distributed._job import Job
from fast_trainer.loading._device import usable_device
from fast_trainer.loading._loader import Loader, check_gpu_sampler
from fast_trainer.models._registry import BUILT_IN_MODELS
from fast_trainer.sampling._first_hop import chosen_fusion
from fast_trainer.sampling._schedule import in_turns
from fast_trainer.sampling._workload import Workload
from fast_trainer.training._building import build_learner
from fast_trainer.training._config import TrainConfig, final_test_of, resolved, training_of, validation_of
from fast_trainer.training._ranks import check_alike, check_launch
from fast_trainer.training.inference._evaluation import evaluate
from fast_trainer.training.inference._inference import Inference, Result, loader_options
from fast_trainer.training.loop._loop import Validation
from fast_trainer.training.loop._reducers import GradientReducer, replicated
from fast_trainer.training.objective._learner import Learner
from fast_trainer.training.objective._tasks import TASK_TYPES
from fast_trainer.training.run_folder._folder import RunRecord, TrialFolder, versions


class GraphProblem:
    def __init__(self, dataset: Dataset, config: TrainConfig) -> None:
        contents = dataset._contents
        if contents.labels is None:
            raise InputError("The dataset has no labels, so there is nothing to train on; import it with labels.")
        dataset._check()
        self._dataset, self._labels = dataset, contents.labels
        self._examples = {name: contents.labelled(name) for name in STANDARD_SPLITS}
        self.config = resolved(config, contents.subgraphs is not None, len(self._examples["train"]))
        self.metric = config.select_by or TASK_TYPES[self._labels.task].metric_names[0]
        self._check_options()

    def record(self) -> RunRecord:
        dataset, contents = self._dataset, self._dataset._contents
        return RunRecord(
            dataset=None if dataset._path is None else str(dataset._path),
            fingerprint=dataset._fingerprint,
            model=self.config.model,
            num_features=dataset.num_features,
            in_channels=dataset.in_channels,
            feature_encodings=contents.encodings,
            subgraphs=contents.subgraphs is not None,
            task=self._labels.task,
            class_names=list(self._labels.names),
            versions=versions(),
        )

    def check_launch(self) -> None:
        check_launch(self._dataset, self.config.nproc, self.config.device)

    def check_ranks(self, job: Job) -> None:
        check_alike(job, self._dataset, self.config)
        workload = dataclasses.replace(self._workload(), rank=job.rank, num_ranks=job.size)
        if workload.fetches and self.config.cache not in STRATEGIES.names():
            ranking_of(self.config.cache, workload)  # A faulty one must not cost the run that is to be overwritten.

    def build(self, model: nn.Module | None) -> Learner:
        return build_learner(self.config, self.record(), self._dataset, model)

    def prepare(self, learner: Learner, device: torch.device) -> None:
        config, inference = self.config, self._inference(learner, 0, device)
        learner.task.adapt(self._labels.values[self._examples["train"]], config.class_weights)
        if config.test_inference == "layerwise":
            inference.check_layerwise()
        inference.dry_run(self._examples["train"], len(training_of(config).fanouts))

    def training(self, learner: Learner, seed: int, device: torch.device) -> tuple[Loader, Validation]:
        config, training = self.config, training_of(self.config)
        source = Loader(
            self._dataset,
            self._examples["train"],
            training.fanouts,
            training.batch_size,
            seed=seed,
            replace=config.replace,
            drop_last=config.drop_last,
            labor=config.labor,
            replay=config.replay,
            fuse=chosen_fusion(config.fuse, learner.model, self._dataset._contents),
            sampler=config.sampler,
            device_fraction=config.device_fraction,
            **loader_options(config, device),
        )
        results = self._inference(learner, seed, device).sampled(self._evenly("valid"), validation_of(config))
        return source, partial(evaluate, learner, self._labels, results)

    def reducer(self, learner: Learner, job: Job) -> GradientReducer:
        return replicated(learner, job, self.config.precision, self.config.model not in BUILT_IN_MODELS)

    def test(self, learner: Learner, seed: int, device: torch.device, folder: TrialFolder) -> dict[str, Any]:
        config, inference = self.config, self._inference(learner, seed, device, self.config.progress)
        results: Iterable[Result]
        if config.test_inference == "layerwise":
            results = inference.layerwise(self._examples["test"], len(training_of(config).fanouts), folder.path)
        else:
            results = inference.sampled(self._evenly("test"), final_test_of(config))
        return evaluate(learner, self._labels, results)

    def _inference(self, learner: Learner, seed: int, device: torch.device, progress: bool = False) -> Inference:
        return Inference(learner, self._dataset, seed, loader_options(self.config, device), self.config.fuse, progress)

    def _evenly(self, split: str) -> np.ndarray:
        """In an order that gives every part work in every batch."""
        examples = self._examples[split]
        return examples[in_turns(self._dataset._contents.parts_of(examples))]

    def _workload(self) -> Workload:
        names = ("fanouts", "batch_size", "seed", "replace", "labor", "weighted", "replay")
        draws = {name: getattr(self.config, name) for name in names}
        return Workload(contents=self._dataset._contents, examples=self._examples["train"], **draws)

    def _check_options(self) -> None:
        """Before an earlier run is overwritten."""
        config, task, num_training = self.config, self._labels.task, len(self._examples["train"])
        check_strategy(config.cache)
        workload = self._workload()
        if config.sampler == "cuda":
            check_gpu_sampler(workload, usable_device(config.device))
        if len(self._labels.names) == 1 and self._labels.has_classes:
            raise InputError(f"Every label is {self._labels.names[0]!r}, so there is nothing to learn.")
        if num_training == 0:
            raise InputError("The split train has no labelled examples; import the data with --random-split.")
        if config.drop_last and num_training < training_of(config).batch_size:
            raise InputError(f"With drop_last, {num_training} examples make no batch of {config.batch_size}.")
        if self.metric not in (allowed := (*TASK_TYPES[task].metric_names, "loss")):
            raise InputError(f"select_by is {self.metric}, but a {task} task has only {', '.join(allowed)}.")
        if len(self._examples["valid"]) == 0 and (config.patience or config.plateau_patience):
            raise InputError("patience and plateau_patience need labelled examples in the split valid.")
