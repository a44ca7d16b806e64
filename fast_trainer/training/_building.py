from typing import Any

from torch import nn

from fast_trainer.data._dataset import Dataset, data_of
from fast_trainer.models._pipeline_builder import PipelineBuilder
from fast_trainer.models._pipeline_spec import PIPELINE
from fast_trainer.models._registry import build_model
from fast_trainer.training._config import TrainConfig, training_of
from fast_trainer.training.objective._learner import Learner
from fast_trainer.training.objective._probe import Probe
from fast_trainer.training.objective._readout import READOUTS
from fast_trainer.training.objective._tasks import TASK_TYPES
from fast_trainer.training.run_folder._folder import RunRecord


def build_learner(
    config: TrainConfig,
    record: RunRecord,
    dataset: Dataset,
    model: nn.Module | None = None,
    hidden_channels: int | None = None,
) -> Learner:
    """The same learner for training and for prediction.

    Pass `hidden_channels` to rebuild a model whose weights a run has already trained.
    """
    num_outputs, readout_type = len(record.class_names), READOUTS[record.example_kind]
    if model is None:
        hidden = hidden_channels or config.hidden
        out_channels = num_outputs if readout_type.passes_outputs else hidden
        sizes: dict[str, Any] = {
            "out_channels": out_channels,
            "num_layers": len(training_of(config).fanouts),
            "dropout": config.dropout,
        }
        if config.model == PIPELINE and config.pipeline is not None:
            builder = PipelineBuilder(
                dataset=dataset, in_channels=record.in_channels, hidden=hidden, loads=hidden_channels is None, **sizes
            )
            model = builder.build(config.pipeline)
        else:
            model = build_model(config.model, record.in_channels, hidden, **sizes)
    readout = readout_type(config.pooling, config.hidden, num_outputs)
    learner = Learner(model, TASK_TYPES[record.task](num_outputs), readout)
    learner.probe = Probe(data_of(dataset), model, record.in_channels, len(training_of(config).fanouts))
    return learner
