from typing import Any

from torch import nn

from fast_trainer.data._dataset import Dataset, data_of
from fast_trainer.models._graph_shape import GraphShape
from fast_trainer.models._pipeline_builder import PipelineBuilder
from fast_trainer.models._pipeline_spec import PIPELINE
from fast_trainer.models._registry import model_for
from fast_trainer.models._typed_gnns import learn_rows_for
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
    data, num_layers = data_of(dataset), training_of(config).num_layers
    shape = None if record.shape is None else GraphShape.from_json(record.shape)
    if model is None:
        hidden = hidden_channels or config.hidden
        out_channels = num_outputs if readout_type.passes_outputs else hidden
        sizes: dict[str, Any] = {"out_channels": out_channels, "num_layers": num_layers, "dropout": config.dropout}
        if config.model == PIPELINE and config.pipeline is not None:
            builder = PipelineBuilder(
                dataset=dataset, in_channels=record.in_channels, hidden=hidden, loads=hidden_channels is None, **sizes
            )
            model = builder.build(config.pipeline)
        else:
            model = model_for(shape, config.model, shape.in_channels if shape else record.in_channels, hidden, **sizes)
            if hidden_channels is None:
                learn_rows_for(model, data)
    readout = readout_type(config.pooling, config.hidden, num_outputs)
    learner = Learner(model, TASK_TYPES[record.task](num_outputs), readout, data.examples.node_set)
    learner.probe = Probe(data, model, record.in_channels, num_layers, shape)
    return learner
