from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import TrainingError
from fast_trainer.training._tasks import Task

_LOWER_IS_BETTER = ("loss", "rmse", "mae")


def score_outputs(task: Task, outputs_and_labels: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    """`count`, `loss` and the task's metrics, over all examples together."""
    loss, weight = 0.0, 0.0
    kept, labels = [], []
    for outputs, y in outputs_and_labels:
        if not torch.isfinite(outputs).all():
            raise TrainingError("The model's outputs are no longer finite; lower --lr, or rescale the features.")
        batch_loss, batch_weight = task.loss(outputs, y)
        loss, weight = loss + batch_loss.item(), weight + batch_weight.item()
        kept.append(task.for_metrics(outputs).cpu().numpy().copy())
        labels.append(y.cpu().numpy().copy())
    if not labels:
        return {"count": 0}
    if not np.isfinite(loss):
        raise TrainingError("The evaluation loss is not finite; lower --lr, or rescale the features.")
    y_all = np.concatenate(labels)
    return {"count": len(y_all), "loss": loss / weight, **task.metrics(y_all, np.concatenate(kept))}


def merit(scores: dict[str, Any], metric: str) -> tuple[float, float] | None:
    """Orders results, higher being better. The loss breaks ties and stands in for an undefined metric."""
    if scores["count"] == 0:
        return None
    if scores[metric] is None:
        metric = "loss"
    return (-scores[metric] if metric in _LOWER_IS_BETTER else scores[metric]), -scores["loss"]
