from torch import nn

from fast_trainer.models._registry import build_model
from fast_trainer.training._config import TrainConfig, training_of
from fast_trainer.training._learner import Learner
from fast_trainer.training._readout import SubgraphReadout
from fast_trainer.training._run_folder import RunRecord
from fast_trainer.training._tasks import TASK_TYPES


def build_learner(
    config: TrainConfig, record: RunRecord, model: nn.Module | None = None, hidden_channels: int | None = None
) -> Learner:
    """The same learner for training and for prediction. For subgraphs, the model gives hidden values."""
    num_outputs = len(record.class_names)
    if model is None:
        hidden = hidden_channels or config.hidden
        out_channels = hidden if record.subgraphs else num_outputs
        sizes = (record.in_channels, hidden, out_channels, len(training_of(config).fanouts))
        model = build_model(config.model, *sizes, dropout=config.dropout)
    readout = SubgraphReadout(config.pooling, config.hidden, num_outputs) if record.subgraphs else None
    return Learner(model, TASK_TYPES[record.task](num_outputs), readout)
