"""Write a run's predictions, scores and embeddings under your own ids."""

import argparse
from pathlib import Path

from fast_trainer.cli._flags import add_flags, given_flags
from fast_trainer.cli._printing import print_rows, print_warnings
from fast_trainer.training._prediction_config import PredictConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv or .parquet file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are already there")
    add_flags(parser, PredictConfig)


def run(arguments: argparse.Namespace) -> None:
    config = PredictConfig(**given_flags(arguments, PredictConfig))
    from fast_trainer.training._prediction import Prediction

    prediction = Prediction(arguments.run, config)
    prediction.write(arguments.out, arguments.overwrite)
    print_warnings(prediction.warnings)
    files = filter(None, (arguments.out, config.embeddings))
    print_rows(("wrote", f"{file} ({len(prediction.examples):,} rows)") for file in files)
