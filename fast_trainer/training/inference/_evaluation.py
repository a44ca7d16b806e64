from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fast_trainer.core._errors import TrainingError
from fast_trainer.data._labels import Labels
from fast_trainer.training.inference._inference import Result
from fast_trainer.training.objective._learner import Learner


@torch.no_grad()
def evaluate(
    learner: Learner, truth: Labels, results: Iterable[Result], after_batch: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """`count`, `loss` and the task's metrics, over all examples together."""
    task, loss, weight = learner.task, 0.0, 0.0
    kept, labels = [], []
    for examples, outputs, _ in results:
        labels.append(truth.values[examples])
        batch_loss, batch_weight = task.loss(outputs, torch.from_numpy(labels[-1]).to(outputs.device))
        loss, weight = loss + batch_loss.item(), weight + batch_weight.item()
        kept.append(task.for_metrics(outputs).cpu().numpy().copy())
        after_batch()
    if not labels:
        return {"count": 0}
    if not np.isfinite(loss):
        raise TrainingError("The evaluation loss is not finite; lower --lr, or rescale the features.")
    y_all = np.concatenate(labels)
    return {"count": len(y_all), "loss": loss / weight, **task.metrics(y_all, np.concatenate(kept))}
