import contextlib
import dataclasses
import inspect
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fast_trainer
from fast_trainer.cache._names import check_strategy
from fast_trainer.core._errors import InputError
from fast_trainer.core._files import PathLike
from fast_trainer.core._registry import absolute_name
from fast_trainer.data._dataset import Dataset
from fast_trainer.data._splits import STANDARD_SPLITS
from fast_trainer.distributed._environment import restart_count
from fast_trainer.distributed._job import Job, current_job
from fast_trainer.distributed._joining import job_from_environment
from fast_trainer.distributed._launch import launch, must_launch
from fast_trainer.loading._device import usable_device
from fast_trainer.loading._loader import Loader
from fast_trainer.models._gnns import LayeredModel
from fast_trainer.models._registry import BUILT_IN_MODELS
from fast_trainer.models._workspace import WORKSPACE
from fast_trainer.sampling._first_hop import chosen_fusion
from fast_trainer.sampling._gpu import cuda_runtime
from fast_trainer.sampling._keys import Purpose, random_key
from fast_trainer.sampling._schedule import in_turns
from fast_trainer.training._building import build_learner
from fast_trainer.training._checkpoint import load_tensors, save_tensors
from fast_trainer.training._config import TrainConfig, final_test_of, resolved, training_of, validation_of
from fast_trainer.training._evaluation import evaluate
from fast_trainer.training._inference import Inference, Result, loader_options
from fast_trainer.training._learner import Learner, reset_parameters
from fast_trainer.training._loop import Loop, Trial, seed_torch
from fast_trainer.training._ranks import check_alike, check_launch
from fast_trainer.training._reducers import DataParallel, OneRank
from fast_trainer.training._run_folder import RunFolder, RunRecord, TrialFolder
from fast_trainer.training._summary import best_trial, combine_trials
from fast_trainer.training._tasks import TASK_TYPES


class Trainer:
    """Trains a model on a dataset and writes a run folder. In a process group, all ranks train together.

    Args:
        model: A module, a model's name, or None for `config.model`. A module is trained in
            place and ends with the best weights.
        out: The run folder; with None, nothing is kept on disk.
        resume: Go on from the checkpoints in `out`, or start afresh if there are none.
        overwrite: Replace a run that is already in `out`.
    """

    def __init__(
        self,
        dataset: Dataset,
        model: nn.Module | str | None = None,
        config: TrainConfig | None = None,
        out: PathLike | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(dataset, Dataset) or not isinstance(config, TrainConfig | None):
            raise InputError("Trainer takes a Dataset, a model and a TrainConfig, in that order.")
        if not isinstance(model, nn.Module | str | None):
            raise InputError(f"The model must be a torch.nn.Module or a name, not {type(model).__name__}.")
        labels = dataset._contents.labels
        if labels is None:
            raise InputError("The dataset has no labels, so there is nothing to train on; import it with labels.")
        dataset._check()
        self._dataset, self._labels = dataset, labels
        self._examples = {name: dataset._contents.labelled(name) for name in STANDARD_SPLITS}
        has_subgraphs, num_training = dataset._contents.subgraphs is not None, len(self._examples["train"])
        self._config = resolved(_with_model(config or TrainConfig(), model), has_subgraphs, num_training)
        self._given_model = self._model = model if isinstance(model, nn.Module) else None
        self._out, self._resume, self._overwrite = out, resume or restart_count() > 0, overwrite
        self._device = usable_device(self._config.device)
        self._metric = self._config.select_by or TASK_TYPES[labels.task].metric_names[0]
        self._check_options()

    @property
    def model(self) -> nn.Module | None:
        """After `fit`, the model with the best weights."""
        return self._model

    def fit(self) -> dict[str, Any]:
        """Runs every trial, and returns what `summary.json` holds."""
        config = self._config
        if not must_launch(config.nproc):
            with job_from_environment(config.timeout):
                return self._fit(current_job())[0]
        check_launch(self._dataset, config.nproc, config.device)
        if self._out is not None:
            RunFolder(Path(self._out)).check_usable(self._resume, self._overwrite)
        arguments = (self._dataset, self._given_model, config, self._out)
        work = partial(_fit_as_rank, *arguments, resume=self._resume, overwrite=self._overwrite)
        summary, weights = launch(work, config.nproc, config.timeout)
        with torch_settings(None, self._device):
            learner = build_learner(config, self._record(), self._given_model)
        learner.load_weights(weights)
        self._model = learner.eval().model
        return summary

    def _fit(self, job: Job) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config, options = self._config, (self._resume, self._overwrite)
        self._device = usable_device(config.device)
        check_alike(job, self._dataset, config)
        with self._run_folder() as run, torch_settings(config.threads, self._device), contextlib.ExitStack() as claim:
            job.lead(partial(run.check_usable, *options))
            # Built first, so that a model which cannot run costs no earlier results.
            learner = self._new_learner(0)
            job.gather(None)
            job.lead(lambda: claim.enter_context(run.claimed(self._record(), config, *options)))
            folders = [run.trial(index, config.trials) for index in range(config.trials)]
            for index, folder in enumerate(folders):
                if not job.lead(folder.summary.exists):
                    learner = learner if index == 0 else self._new_learner(index)
                    self._run_trial(index, learner, folder, job)
            summary, weights = job.lead(partial(_conclude, run, folders))
        learner.load_weights(weights)
        self._model = learner.eval().model
        return summary, weights

    def _run_trial(self, index: int, learner: Learner, folder: TrialFolder, job: Job) -> None:
        config, seed = self._config, self._seed(index)
        name = "training" if config.trials == 1 else f"trial {index + 1}/{config.trials}"
        best, epochs = self._train(name, seed, learner, folder, job)
        job.lead(lambda: save_tensors(folder.weights, learner.weights(), seed=seed))
        inference = Inference(
            learner, self._dataset, seed, loader_options(config, self._device), config.fuse, config.progress
        )
        results: Iterable[Result]
        if config.test_inference == "layerwise":
            results = inference.layerwise(self._examples["test"], len(training_of(config).fanouts), folder.path)
        else:
            results = inference.sampled(self._evenly("test"), final_test_of(config))
        test = evaluate(learner, self._labels, results)
        facts = {"selected_by": self._metric, "best_epoch": best["epoch"], "epochs": epochs, "seed": seed}
        job.lead(lambda: folder.write_summary({"valid": best["valid"], "test": test, **facts}))

    def _evenly(self, split: str) -> np.ndarray:
        """In an order that gives every part work in every batch."""
        examples = self._examples[split]
        return examples[in_turns(self._dataset._contents.parts_of(examples))]

    def _train(
        self, name: str, seed: int, learner: Learner, folder: TrialFolder, job: Job
    ) -> tuple[dict[str, Any], int]:
        config, training, options = self._config, training_of(self._config), loader_options(self._config, self._device)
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
            **options,
        )
        validation = Inference(learner, self._dataset, seed, options, config.fuse).sampled(
            self._evenly("valid"), validation_of(config)
        )
        trial = Trial(
            name=name,
            seed=seed,
            learner=learner,
            source=source,
            reducer=DataParallel(learner, job, config.model not in BUILT_IN_MODELS)
            if job.size > 1
            else OneRank(learner),
            job=job,
            validate=partial(evaluate, learner, self._labels, validation),
            metric=self._metric,
            device=self._device,
            folder=folder,
        )
        loop = Loop(trial, config)
        return loop.run(), loop.epochs_done

    def _new_learner(self, index: int) -> Learner:
        config, key = self._config, random_key(self._seed(index), Purpose.INITIAL_WEIGHTS)
        seed_torch(key, self._device)
        learner = build_learner(config, self._record(), self._given_model).to(self._device)
        learner.task.adapt(self._labels.values[self._examples["train"]], config.class_weights)
        inference = Inference(learner, self._dataset, 0, loader_options(config, self._device), config.fuse)
        if config.test_inference == "layerwise":
            inference.check_layerwise()
        inference.dry_run(self._examples["train"], len(training_of(config).fanouts))
        if self._given_model is not None and index > 0:
            reset_parameters(learner)
        return learner

    def _seed(self, trial_index: int) -> int:
        return (self._config.seed + trial_index) % 2**64

    def _check_options(self) -> None:
        config, task, num_training = self._config, self._labels.task, len(self._examples["train"])
        check_strategy(config.cache)
        if config.sampler == "cuda":
            cuda_runtime(self._device)
        if config.labor and config.replace:
            raise InputError("--labor draws without replacement; leave out --labor or --replace.")
        if len(self._labels.names) == 1 and self._labels.has_classes:
            raise InputError(f"Every label is {self._labels.names[0]!r}, so there is nothing to learn.")
        if num_training == 0:
            raise InputError("The split train has no labelled examples; import the data with --random-split.")
        if config.drop_last and num_training < training_of(config).batch_size:
            raise InputError(f"With drop_last, {num_training} examples make no batch of {config.batch_size}.")
        if self._metric not in (allowed := (*TASK_TYPES[task].metric_names, "loss")):
            raise InputError(f"select_by is {self._metric}, but a {task} task has only {', '.join(allowed)}.")
        if len(self._examples["valid"]) == 0 and (config.patience or config.plateau_patience):
            raise InputError("patience and plateau_patience need labelled examples in the split valid.")

    def _record(self) -> RunRecord:
        dataset, contents = self._dataset, self._dataset._contents
        return RunRecord(
            dataset=None if dataset._path is None else str(dataset._path),
            fingerprint=dataset._fingerprint,
            model=self._config.model,
            num_features=dataset.num_features,
            in_channels=dataset.in_channels,
            feature_encodings=contents.encodings,
            subgraphs=contents.subgraphs is not None,
            task=self._labels.task,
            class_names=list(self._labels.names),
            versions={"fast_trainer": fast_trainer.__version__, "torch": str(torch.__version__)},
        )

    @contextlib.contextmanager
    def _run_folder(self) -> Iterator[RunFolder]:
        place = tempfile.TemporaryDirectory() if self._out is None else contextlib.nullcontext(self._out)
        with place as path:
            yield RunFolder(Path(path))


def _fit_as_rank(*arguments: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return Trainer(*arguments, **options)._fit(current_job())


def _conclude(run: RunFolder, trials: list[TrialFolder]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if len(trials) > 1:
        summaries = [folder.read_summary() for folder in trials]
        run.adopt(trials[best_trial(summaries)])
        run.write_summary(combine_trials(summaries))
    return run.read_summary(), load_tensors(run.weights)[0]


@contextlib.contextmanager
def torch_settings(threads: int | None, device: torch.device) -> Iterator[None]:
    """Sets the thread count, and afterwards restores it and the caller's random state, and frees reused memory."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads or before)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(before)
        WORKSPACE.release()


def _with_model(config: TrainConfig, model: nn.Module | str | None) -> TrainConfig:
    """Makes the config describe the model that is really trained, so that it can be built again."""
    if not isinstance(model, nn.Module):
        return dataclasses.replace(config, model=absolute_name(model or config.model))
    home, name = type(model).__module__.replace("__mp_main__", "__main__"), type(model).__qualname__
    for built_in, location in BUILT_IN_MODELS.items():
        if location == f"{home}:{name}" and isinstance(model, LayeredModel):
            return dataclasses.replace(config, model=built_in, hidden=model.sizes[1], dropout=model.dropout.p)
    if home.startswith("_fast_trainer_plugin_"):
        home = inspect.getfile(type(model))
    return dataclasses.replace(config, model=f"{home}:{name}")
