"""The one training loop. It knows batches, a learner and a validation function, but no graphs."""

import math
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fast_trainer.core._batch import Batch
from fast_trainer.core._errors import InputError, TrainingError
from fast_trainer.sampling._keys import SAMPLER_VERSION, Purpose, random_key
from fast_trainer.training._checkpoint import Checkpoint, EpochTotals, load_checkpoint, save_checkpoint
from fast_trainer.training._config import TrainConfig
from fast_trainer.training._learner import Learner
from fast_trainer.training._monitor import StageTimer, peak_memory, training_bar
from fast_trainer.training._run_folder import TrialFolder
from fast_trainer.training._selection import Standing

# Reading a loss makes the host wait for the GPU, so several steps' losses are read together.
_GPU_STEPS_BETWEEN_READS = 16


class BatchSource(Protocol):
    def __len__(self) -> int: ...

    def _batches(self, epoch: int, first_step: int) -> Generator[Batch, None, None]: ...

    def _take_stage_seconds(self) -> dict[str, float]: ...


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    seed: int
    learner: Learner
    source: BatchSource
    validate: Callable[[], dict[str, Any]]
    metric: str
    device: torch.device
    folder: TrialFolder


def seed_torch(key: int, device: torch.device) -> None:
    # The CPU generator keeps only the low 32 bits of a seed; ours are mixed well enough for that.
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index].manual_seed(key)


class Loop:
    def __init__(self, trial: Trial, config: TrainConfig) -> None:
        self._trial, self._config = trial, config
        parameters = [parameter for parameter in trial.learner.parameters() if parameter.requires_grad]
        if not parameters:
            raise InputError("The model has no parameters to train.")
        self._optimizer = torch.optim.Adam(parameters, lr=config.lr, weight_decay=config.weight_decay)
        self._standing = Standing(config, trial.metric)
        self._timer = StageTimer(trial.device)
        self._history: list[dict[str, Any]] = []
        self._current = EpochTotals()
        self._best_weights: dict[str, Tensor] = {}
        self._unread_losses: list[Tensor] = []
        self._counted_until = self._saved_at = time.perf_counter()
        if trial.folder.checkpoint.exists():
            self._restore(load_checkpoint(trial.folder.checkpoint))

    def run(self) -> dict[str, Any]:
        """Trains to the end, leaves the best weights in the learner, and returns the best epoch's record."""
        trial, config = self._trial, self._config
        trial.folder.write_metrics(self._history)
        done = len(self._history) * len(trial.source) + self._current.step
        with training_bar(trial.name, config.epochs * len(trial.source), done, config.progress) as bar:
            while len(self._history) < config.epochs and not self._standing.out_of_patience:
                self._train_epoch(bar.update)
                bar.set_postfix(self._finish_epoch(), refresh=False)
        trial.learner.load_weights(self._best_weights)
        assert self._standing.best is not None
        return self._standing.best

    @property
    def epochs_done(self) -> int:
        return len(self._history)

    def _train_epoch(self, on_step: Callable[[], Any]) -> None:
        self._trial.learner.train()
        self._optimizer.param_groups[0]["lr"] = self._standing.lr
        self._counted_until = time.perf_counter()
        with closing(self._trial.source._batches(len(self._history), self._current.step)) as batches:
            while True:
                with self._timer.on_host("wait"):
                    batch = next(batches, None)
                if batch is None:
                    break
                self._step(batch)
                del batch
                on_step()
                if self._checkpoint_is_due():
                    self._settle()
                    self._save()
        self._settle()

    def _step(self, batch: Batch) -> None:
        trial, timer = self._trial, self._timer
        seed_torch(random_key(trial.seed, Purpose.DROPOUT, len(self._history), self._current.step), trial.device)
        with timer.on_device("forward"):
            loss, weight = trial.learner.task.loss(trial.learner(batch), batch.y)
        with timer.on_device("backward"):
            self._optimizer.zero_grad()
            (loss / weight).backward()
        with timer.on_device("optimizer"):
            self._optimizer.step()
        self._current.step += 1
        self._unread_losses.append(torch.stack([loss.detach(), weight]))
        if trial.device.type == "cpu" or len(self._unread_losses) == _GPU_STEPS_BETWEEN_READS:
            self._read_losses()

    def _read_losses(self) -> None:
        current, unread = self._current, self._unread_losses
        for step, (loss, weight) in enumerate(map(Tensor.tolist, unread), current.step - len(unread) + 1):
            if not math.isfinite(loss):
                raise TrainingError(
                    f"The loss is not finite ({loss}) at step {step} of epoch {len(self._history) + 1}; "
                    "lower --lr, or rescale the features."
                )
            current.loss += loss
            current.weight += weight
        unread.clear()

    def _settle(self) -> None:
        """Brings the epoch's totals up to date."""
        self._read_losses()
        stages = self._current.stage_seconds
        for stage, seconds in (self._trial.source._take_stage_seconds() | self._timer.take_seconds()).items():
            stages[stage] = stages.get(stage, 0.0) + seconds
        now = time.perf_counter()
        self._current.seconds += now - self._counted_until
        self._counted_until = now

    def _finish_epoch(self) -> dict[str, str]:
        """Validates, records and saves. Returns what the progress bar shows."""
        trial, current = self._trial, self._current
        with self._timer.on_host("validation"):
            valid = trial.validate()
        record = {
            "epoch": len(self._history) + 1,
            "loss": current.loss / current.weight,
            "lr": self._standing.lr,
            "valid": valid,
            "seconds": current.seconds,
            "stage_seconds": current.stage_seconds | self._timer.take_seconds(),
            **peak_memory(trial.device),
            "remote_rows": 0,
            "remote_bytes": 0,
        }
        if self._standing.add(record):
            self._best_weights = trial.learner.weights()
        self._history.append(record)
        self._current = EpochTotals()
        self._save()
        trial.folder.append_metrics(record)
        shown = {"epoch": str(record["epoch"]), "loss": f"{record['loss']:.4f}"}
        if valid.get(trial.metric) is not None:
            shown[f"valid {trial.metric}"] = f"{valid[trial.metric]:.4f}"
        return shown

    def _checkpoint_is_due(self) -> bool:
        step, every = self._current.step, self._config.checkpoint_steps
        if step == len(self._trial.source):
            return False
        overdue = time.perf_counter() - self._saved_at >= self._config.checkpoint_seconds
        return overdue or (every is not None and step % every == 0)

    def _save(self) -> None:
        weights, optimizer_state = self._trial.learner.weights(), self._optimizer.state_dict()["state"]
        checkpoint = Checkpoint(self._history, self._current, weights, self._best_weights, optimizer_state)
        save_checkpoint(self._trial.folder.checkpoint, checkpoint)
        self._counted_until = self._saved_at = time.perf_counter()

    def _restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.sampler_version != SAMPLER_VERSION:
            warnings.warn(
                "The checkpoint was written with another version of the sampler, "
                "so the run goes on with other batches than it would have had.",
                stacklevel=1,
            )
        self._trial.learner.load_weights(checkpoint.weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": checkpoint.optimizer_state})
        self._history, self._current = checkpoint.history, checkpoint.current
        self._best_weights = checkpoint.best_weights
        for record in self._history:
            self._standing.add(record)
