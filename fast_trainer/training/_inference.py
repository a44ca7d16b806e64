"""Running a trained model over examples."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.data._dataset import Dataset
from fast_trainer.loading._loader import EvaluationLoader
from fast_trainer.training._config import Evaluation, TrainConfig
from fast_trainer.training._evaluation import score_outputs
from fast_trainer.training._learner import Learner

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


def evaluation_loader(
    dataset: Dataset, examples: np.ndarray, how: Evaluation, seed: int, options: dict[str, Any]
) -> EvaluationLoader:
    return EvaluationLoader(dataset, examples, how.fanouts, how.batch_size, shuffle=False, seed=seed, **options)


def evaluate(learner: Learner, loader: EvaluationLoader, on_batch: Any = None) -> dict[str, Any]:
    def outputs_and_labels() -> Generator[tuple[Tensor, Tensor], None, None]:
        for batch in loader:
            yield learner(batch), batch.y
            if on_batch is not None:
                on_batch()

    learner.eval()
    with torch.no_grad(), closing(outputs_and_labels()) as results:
        return score_outputs(learner.task, results)
