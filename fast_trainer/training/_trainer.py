import contextlib
import dataclasses
import inspect
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fast_trainer.core._errors import InputError
from fast_trainer.core._files import PathLike
from fast_trainer.core._registry import PLUGIN_PREFIX, absolute_name
from fast_trainer.core._tensor_files import load_tensors, save_tensors
from fast_trainer.data._dataset import Dataset
from fast_trainer.distributed._environment import restarted_job_began
from fast_trainer.distributed._job import Job, current_job
from fast_trainer.distributed._joining import job_from_environment
from fast_trainer.distributed._launch import launch, must_launch
from fast_trainer.loading._device import usable_device
from fast_trainer.models._gnns import LayeredModel
from fast_trainer.models._pipeline import Pipeline
from fast_trainer.models._pipeline_spec import PIPELINE, with_absolute_paths
from fast_trainer.models._registry import BUILT_IN_MODELS
from fast_trainer.models._workspace import WORKSPACE
from fast_trainer.sampling._keys import Purpose, random_key
from fast_trainer.training._config import TrainConfig
from fast_trainer.training._graph_problem import GraphProblem
from fast_trainer.training._learner import Trainee, reset_parameters
from fast_trainer.training._loop import Loop, Trial, seed_torch
from fast_trainer.training._problem import Problem
from fast_trainer.training._reducers import DataParallel, OneRank
from fast_trainer.training._run_folder import RunFolder, TrialFolder
from fast_trainer.training._stream_problem import StreamProblem
from fast_trainer.training._summary import best_trial, combine_trials


class Trainer:
    """Trains a model on a dataset and writes a run folder. In a process group, all ranks train together.

    Args:
        dataset: For a Pipeline with its own losses, also an iterable of batches, or one for each split.
        model: A module, a model's name, or None for `config.model`. A module is trained in
            place and ends with the best weights.
        out: The run folder; with None, nothing is kept on disk.
        resume: Go on from the checkpoints in `out`, or start afresh if there are none.
        overwrite: Replace a run that is already in `out`.
        callbacks: Objects with `on_step(record)`, `on_epoch(record)` or both, which rank 0 calls.
    """

    def __init__(
        self,
        dataset: Dataset | Iterable[Any] | Mapping[str, Iterable[Any]],
        model: nn.Module | str | None = None,
        config: TrainConfig | None = None,
        out: PathLike | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Sequence[Any] = (),
    ) -> None:
        if not isinstance(config, TrainConfig | None):
            raise InputError("Trainer takes a Dataset, a model and a TrainConfig, in that order.")
        if not isinstance(model, nn.Module | str | None):
            raise InputError(f"The model must be a torch.nn.Module or a name, not {type(model).__name__}.")
        if not all(hasattr(callback, "on_step") or hasattr(callback, "on_epoch") for callback in callbacks):
            raise InputError("Each callback needs a method on_step(record) or on_epoch(record).")
        config = _with_model(config or TrainConfig(), model)
        self._problem: Problem = (
            GraphProblem(dataset, config) if isinstance(dataset, Dataset) else StreamProblem(dataset, model, config)
        )
        self._data, self._config, self._callbacks = dataset, self._problem.config, callbacks
        self._given_model = self._model = model if isinstance(model, nn.Module) else None
        self._out, self._resume, self._overwrite = out, resume, overwrite
        self._device = usable_device(config.device)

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
        self._problem.check_launch()
        if self._out is not None:
            RunFolder(Path(self._out)).check_usable(self._resumes(current_job()), self._overwrite)
        arguments = (self._data, self._given_model, config, self._out)
        work = partial(
            _fit_as_rank, *arguments, resume=self._resume, overwrite=self._overwrite, callbacks=self._callbacks
        )
        summary, weights = launch(work, config.nproc, config.timeout)
        with torch_settings(None, self._device):
            learner = self._problem.build(self._given_model)
        learner.load_weights(weights)
        self._model = learner.eval().model
        return summary

    def _fit(self, job: Job) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config, options = self._config, (self._resumes(job), self._overwrite)
        self._device = usable_device(config.device)
        with self._run_folder() as run, torch_settings(config.threads, self._device), contextlib.ExitStack() as claim:
            self._problem.check_ranks(job)
            job.lead(partial(run.check_usable, *options))
            # Built first, so that a model which cannot run costs no earlier results.
            learner = self._new_learner(0)
            job.gather(None)
            job.lead(lambda: claim.enter_context(run.claimed(self._problem.record(), config, *options)))
            folders = [run.trial(index, config.trials) for index in range(config.trials)]
            for index, folder in enumerate(folders):
                if not job.lead(folder.summary.exists):
                    learner = learner if index == 0 else self._new_learner(index)
                    self._run_trial(index, learner, folder, job)
            summary, weights = job.lead(partial(_conclude, run, folders))
        learner.load_weights(weights)
        self._model = learner.eval().model
        return summary, weights

    def _resumes(self, job: Job) -> bool:
        began, out = restarted_job_began(job.gather), self._out
        return job.lead(lambda: self._resume or (out is not None and RunFolder(Path(out)).was_started_since(began)))

    def _run_trial(self, index: int, learner: Trainee, folder: TrialFolder, job: Job) -> None:
        seed, problem = self._seed(index), self._problem
        best, epochs = self._train(index, learner, folder, job)
        job.lead(lambda: save_tensors(folder.weights, learner.weights(), seed=seed))
        test = problem.test(learner, seed, self._device, folder)
        facts = {"selected_by": problem.metric, "best_epoch": best["epoch"], "epochs": epochs, "seed": seed}
        job.lead(lambda: folder.write_summary({"valid": best["valid"], "test": test, **facts}))

    def _train(self, index: int, learner: Trainee, folder: TrialFolder, job: Job) -> tuple[dict[str, Any], int]:
        """Its loaders and their caches end with it."""
        config, may_skip_parameters = self._config, self._config.model not in BUILT_IN_MODELS
        source, validate = self._problem.training(learner, self._seed(index), self._device)
        trial = Trial(
            name="training" if config.trials == 1 else f"trial {index + 1}/{config.trials}",
            seed=self._seed(index),
            learner=learner,
            source=source,
            reducer=DataParallel(learner, job, may_skip_parameters) if job.size > 1 else OneRank(learner),
            job=job,
            validate=validate,
            callbacks=self._callbacks,
            metric=self._problem.metric,
            device=self._device,
            folder=folder,
        )
        loop = Loop(trial, config)
        return loop.run(), loop.epochs_done

    def _new_learner(self, index: int) -> Trainee:
        seed_torch(random_key(self._seed(index), Purpose.INITIAL_WEIGHTS), self._device)
        learner = self._problem.build(self._given_model).to(self._device)
        self._problem.prepare(learner, self._device)
        if not any(parameter.requires_grad for parameter in learner.parameters()):
            raise InputError("The model has no parameters to train.")
        if self._given_model is not None and index > 0:
            reset_parameters(learner)
        return learner

    def _seed(self, trial_index: int) -> int:
        return (self._config.seed + trial_index) % 2**64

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
    if config.pipeline is not None:
        if model is not None or config.model not in (TrainConfig.model, PIPELINE):
            raise InputError("Both a model and a pipeline are given; leave out one of them.")
        return dataclasses.replace(config, model=PIPELINE, pipeline=with_absolute_paths(config.pipeline))
    if isinstance(model, Pipeline):
        return dataclasses.replace(config, model=PIPELINE)
    if not isinstance(model, nn.Module):
        return dataclasses.replace(config, model=absolute_name(model or config.model))
    home, name = type(model).__module__.replace("__mp_main__", "__main__"), type(model).__qualname__
    for built_in, location in BUILT_IN_MODELS.items():
        if location == f"{home}:{name}" and isinstance(model, LayeredModel):
            return dataclasses.replace(config, model=built_in, hidden=model.sizes[1], dropout=model.dropout.p)
    if home.startswith(PLUGIN_PREFIX):
        home = inspect.getfile(type(model))
    return dataclasses.replace(config, model=f"{home}:{name}")
