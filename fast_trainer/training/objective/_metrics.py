"""The metrics of each task, as scikit-learn defines them. A metric that the labels leave undefined is None."""

from collections.abc import Callable
from typing import Any

import numpy as np

Metrics = dict[str, float | None]


def _sklearn() -> Any:
    """Imports scikit-learn on first use. The import takes a second on every rank, and accuracy does not need it."""
    from sklearn import metrics

    return metrics


def multiclass_metrics(y: np.ndarray, predicted: np.ndarray) -> Metrics:
    accuracy = float(np.mean(y == predicted))
    # When each example has one class, a miss is one false positive and one false negative, so F1 equals accuracy.
    return {"accuracy": accuracy, "micro_f1": accuracy}


def binary_metrics(y: np.ndarray, logits: np.ndarray) -> Metrics:
    """`logits` are the log-odds of class 1. They rank without the ties of rounded probabilities."""
    predicted = (logits > 0).astype(np.int64)
    return multiclass_metrics(y, predicted) | {
        "binary_f1": float(_sklearn().f1_score(y, predicted, zero_division=0)),
        **_ranking_metrics(y[:, None], logits[:, None]),
    }


def multilabel_metrics(y: np.ndarray, logits: np.ndarray) -> Metrics:
    known = ~np.isnan(y)
    micro_f1 = _sklearn().f1_score(y[known] == 1, logits[known] > 0, zero_division=0)
    return {"micro_f1": float(micro_f1), **_ranking_metrics(y, logits)}


def regression_metrics(y: np.ndarray, predicted: np.ndarray) -> Metrics:
    y, predicted = (values.reshape(len(y), -1).astype(np.float64) for values in (y, predicted))
    return {
        "rmse": _mean_over_columns(_sklearn().root_mean_squared_error, y, predicted, least_distinct=1),
        "mae": _mean_over_columns(_sklearn().mean_absolute_error, y, predicted, least_distinct=1),
    }


def _ranking_metrics(y: np.ndarray, logits: np.ndarray) -> Metrics:
    return {
        "auroc": _mean_over_columns(_sklearn().roc_auc_score, y, logits, least_distinct=2),
        "pr_auc": _mean_over_columns(_sklearn().average_precision_score, y, logits, least_distinct=2),
    }


def _mean_over_columns(
    metric: Callable[[np.ndarray, np.ndarray], float], y: np.ndarray, outputs: np.ndarray, least_distinct: int
) -> float | None:
    """Averages a metric over the columns. Like OGB's evaluators, it skips missing entries and unscorable columns."""
    values = []
    for truth, output in zip(y.T, outputs.T, strict=True):
        known = ~np.isnan(truth)
        if len(np.unique(truth[known])) >= least_distinct:
            values.append(metric(truth[known], output[known]))
    return float(np.mean(values)) if values else None
