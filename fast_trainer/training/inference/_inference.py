"""Running a model over examples, by sampling or exactly."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._batch import Batch
from fast_trainer.core._errors import InputError, TrainingError
from fast_trainer.core._files import scratch_folder
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._dataset import Dataset
from fast_trainer.distributed._job import current_job
from fast_trainer.loading._loader import EvaluationLoader
from fast_trainer.sampling._first_hop import chosen_fusion
from fast_trainer.training._config import Sampling, TrainConfig
from fast_trainer.training.inference._layerwise import LayerwisePass
from fast_trainer.training.objective._learner import Learner, embedding_among, has_layer_hooks

_COMPUTE_THREADS_PER_SAMPLER = 4
_MOST_SAMPLER_THREADS = 8
_Rows = tuple[Tensor, Tensor | None]
"""Outputs and embeddings."""


def loader_options(config: TrainConfig, device: torch.device) -> dict[str, Any]:
    """On a CPU, a batch costs the model far more than the sampler; a GPU leaves the cores free."""
    cores = config.threads or torch.get_num_threads()
    wanted = cores // _COMPUTE_THREADS_PER_SAMPLER if device.type == "cpu" else cores - 1
    return {
        "num_threads": config.sampler_threads or max(1, min(wanted, _MOST_SAMPLER_THREADS)),
        "prefetch": config.prefetch,
        "device": device,
        "device_prefetch": config.device_prefetch,
        "weighted": config.weighted,
        "cache": config.cache,
        "cache_size": config.cache_size,
        "cache_window": config.cache_window,
    }


class Result(NamedTuple):
    examples: np.ndarray
    outputs: Tensor
    embeddings: Tensor | None


@dataclass(frozen=True)
class _Repeatable:
    start: Callable[[], Iterator[Result]]

    def __iter__(self) -> Iterator[Result]:
        return self.start()


@dataclass(frozen=True)
class Inference:
    """Results come a chunk at a time, in the order of the examples. Every rank gets all of them."""

    learner: Learner
    dataset: Dataset
    seed: int
    loader_options: dict[str, Any]
    fuse: str
    progress: bool = False
    embeddings: bool = False
    recode: Callable[[Tensor], Tensor] | None = None
    """Turns this dataset's features into those that the model was trained on."""

    def sampled(self, examples: np.ndarray, how: Sampling) -> Iterable[Result]:
        """May be iterated again after more training, and then reuses its buffers."""
        options = {"shuffle": False, "seed": self.seed, "fuse": self._fusion, **self.loader_options}
        loader = EvaluationLoader(self.dataset, examples, how.fanouts, how.batch_size, **options)
        return _Repeatable(lambda: self._sampled(loader, len(examples)))

    def layerwise(self, examples: np.ndarray, num_layers: int, scratch_beside: Path) -> Iterator[Result]:
        """Exact: every layer is computed for all nodes from all their neighbours, and kept on disk."""
        self.check_layerwise()
        model: Any = self.learner.eval().model
        if len(examples) == 0:
            return
        job = current_job()
        with scratch_folder(scratch_beside) as scratch:
            layers = LayerwisePass(self.dataset._contents, Path(scratch), self.loader_options, self._shows_bar, job)
            for nodes, ranks, layer_outputs in layers.outputs(model, num_layers, examples, self.recode):
                own = self._head(model, layer_outputs) if job.rank in ranks else None
                yield _finite(Result(nodes, *self._joined(own, ranks)))

    def check_layerwise(self) -> None:
        if self.dataset._contents.subgraphs is not None:
            raise InputError("Subgraphs cannot be inferred layer-wise; sample them, with fanouts of -1 to be exact.")
        if not has_layer_hooks(self.learner.model):
            raise InputError(
                "Layer-wise inference needs the methods layer(i, x, block) and head(outputs), which "
                f"{type(self.learner.model).__name__} lacks; add them, or choose sampled inference."
            )

    def dry_run(self, examples: np.ndarray, num_layers: int) -> None:
        """Checks the shape of the outputs, and gives lazy layers their sizes."""
        seeds, options = np.resize(examples[:2], 2), {**self.loader_options, "features": False, "distributed": False}
        (batch,) = EvaluationLoader(self.dataset, seeds, [1] * num_layers, 2, **options)
        # The rows may be on another machine, and their values do not matter.
        x = torch.ones(len(batch.n_id), self.dataset.in_channels, device=batch.n_id.device)
        if self._fusion is not None:
            x, batch.blocks[0] = x[: batch.blocks[0].num_dst], batch.blocks[0]._fused(x[: batch.blocks[0].num_dst])
        self.learner.eval().check_streams(batch.add(x=x))
        self._apply(batch.add(x=x))

    @property
    def _fusion(self) -> str | None:
        return None if self.recode else chosen_fusion(self.fuse, self.learner.model, self.dataset._contents)

    @property
    def _shows_bar(self) -> bool:
        return self.progress and current_job().is_leader

    def _sampled(self, loader: EvaluationLoader, num_examples: int) -> Iterator[Result]:
        self.learner.eval()
        with (
            progress_bar("inference", num_examples, "row", disable=not self._shows_bar) as bar,
            closing(loader._batches(0)) as batches,
        ):
            for step, batch in zip(loader._workload.steps(0), batches, strict=True):
                assert step.whole is not None
                own = self._apply(batch) if batch.batch_size else None
                yield _finite(Result(step.whole.examples, *self._joined(own, step.whole.ranks)))
                bar.update(batch.global_batch_size)

    def _joined(self, own: _Rows | None, ranks: np.ndarray) -> _Rows:
        """Row i comes from ranks[i]."""
        job = current_job()
        if job.size == 1 and own is not None:
            return own
        arrays = own and [rows.float().cpu().numpy() for rows in own if rows is not None]
        order = np.argsort(np.argsort(ranks, kind="stable"))
        columns = zip(*filter(None, job.gather(arrays)), strict=True)
        joined = [torch.from_numpy(np.concatenate(rows)[order]).to(self.loader_options["device"]) for rows in columns]
        return joined[0], joined[1] if self.embeddings else None

    @torch.no_grad()
    def _head(self, model: Any, layer_outputs: list[Tensor]) -> _Rows:
        outputs = self.learner.checked(model.head(layer_outputs), len(layer_outputs[0]))
        return outputs, embedding_among(layer_outputs, outputs) if self.embeddings else None

    @torch.no_grad()
    def _apply(self, batch: Batch) -> _Rows:
        if self.recode is not None:
            batch = Batch(**{**batch, "x": self.recode(batch.x)})
        return self.learner.with_embeddings(batch) if self.embeddings else (self.learner(batch), None)


def _finite(result: Result) -> Result:
    if not torch.isfinite(result.outputs).all():
        raise TrainingError("The model's outputs are not finite; lower --lr, or rescale the features.")
    return result
