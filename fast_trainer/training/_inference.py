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
from fast_trainer.loading._loader import EvaluationLoader
from fast_trainer.training._config import Sampling, TrainConfig
from fast_trainer.training._layerwise import LayerwisePass
from fast_trainer.training._learner import Learner, embedding_among, has_layer_hooks

_COMPUTE_THREADS_PER_SAMPLER = 4
_MOST_SAMPLER_THREADS = 8


def loader_options(config: TrainConfig, device: torch.device) -> dict[str, Any]:
    """On a CPU, a batch costs the model far more than the sampler; a GPU leaves the cores free."""
    cores = config.threads or torch.get_num_threads()
    wanted = cores // _COMPUTE_THREADS_PER_SAMPLER if device.type == "cpu" else cores - 1
    return {
        "num_threads": config.sampler_threads or max(1, min(wanted, _MOST_SAMPLER_THREADS)),
        "prefetch": config.prefetch,
        "device": device,
        "device_prefetch": config.device_prefetch,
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
    """Results come a chunk at a time, in the order of the examples."""

    learner: Learner
    dataset: Dataset
    seed: int
    loader_options: dict[str, Any]
    progress: bool = False
    embeddings: bool = False
    recode: Callable[[Tensor], Tensor] | None = None
    """Turns this dataset's features into those that the model was trained on."""

    def sampled(self, examples: np.ndarray, how: Sampling) -> Iterable[Result]:
        """May be iterated again after more training, and then reuses its buffers."""
        options = {"shuffle": False, "seed": self.seed, **self.loader_options}
        loader = EvaluationLoader(self.dataset, examples, how.fanouts, how.batch_size, **options)
        return _Repeatable(lambda: self._sampled(loader, examples))

    def layerwise(self, examples: np.ndarray, num_layers: int, scratch_beside: Path) -> Iterator[Result]:
        """Exact: every layer is computed for all nodes from all their neighbours, and kept on disk."""
        self.check_layerwise()
        model: Any = self.learner.eval().model
        if len(examples) == 0:
            return
        with scratch_folder(scratch_beside) as scratch:
            layers = LayerwisePass(self.dataset._contents, Path(scratch), self.loader_options, self.progress)
            for nodes, layer_outputs in layers.outputs(model, num_layers, examples, self.recode):
                with torch.no_grad():
                    outputs = self.learner.checked(model.head(layer_outputs), len(nodes))
                yield _finite(
                    Result(nodes, outputs, embedding_among(layer_outputs, outputs) if self.embeddings else None)
                )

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
        (batch,) = EvaluationLoader(
            self.dataset, np.resize(examples[:2], 2), [1] * num_layers, 2, **self.loader_options
        )
        self.learner.eval()
        self._apply(batch)

    def _sampled(self, loader: EvaluationLoader, examples: np.ndarray) -> Iterator[Result]:
        self.learner.eval()
        done = 0
        with (
            progress_bar("inference", len(examples), "row", disable=not self.progress) as bar,
            closing(loader._batches(0)) as batches,
        ):
            for batch in batches:
                yield _finite(Result(examples[done : done + batch.batch_size], *self._apply(batch)))
                done += batch.batch_size
                bar.update(batch.batch_size)

    @torch.no_grad()
    def _apply(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if self.recode is not None:
            batch = Batch(**{**batch, "x": self.recode(batch.x)})
        return self.learner.with_embeddings(batch) if self.embeddings else (self.learner(batch), None)


def _finite(result: Result) -> Result:
    if not torch.isfinite(result.outputs).all():
        raise TrainingError("The model's outputs are not finite; lower --lr, or rescale the features.")
    return result
