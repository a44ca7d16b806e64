"""Train a model on a dataset and write a run folder."""

import argparse
import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from fast_trainer.cli._flags import add_flags, given_flags, read_config_file
from fast_trainer.cli._printing import print_rows
from fast_trainer.cli._ranks import as_rank
from fast_trainer.distributed._environment import restarted_job_began
from fast_trainer.training._config import TrainConfig
from fast_trainer.training._run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the folder to write")
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML or JSON options; flags override them")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint, with its options")
    existing.add_argument("--overwrite", action="store_true", help="replace a run that is already there")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    add_flags(parser, TrainConfig)


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {} if arguments.config is None else read_config_file(arguments.config, TrainConfig)
    return options | given_flags(arguments, TrainConfig)


def _earlier_options(arguments: argparse.Namespace, began: float | None) -> dict[str, Any]:
    folder = RunFolder(arguments.out)
    resume = arguments.resume or folder.was_started_since(began)
    folder.check_usable(resume, arguments.overwrite)
    return dataclasses.asdict(folder.read_config()) if resume and folder.config.is_file() else {}


def run(arguments: argparse.Namespace) -> None:
    given = _given_options(arguments)
    with as_rank(TrainConfig(**given).timeout) as rank:
        began = restarted_job_began(rank.gather)
        config = TrainConfig(**rank.lead(lambda: _earlier_options(arguments, began)) | given)
        from fast_trainer.data._dataset import Dataset

        dataset = Dataset.open(arguments.dataset)
        from fast_trainer.training._trainer import Trainer

        trainer = Trainer(dataset, None, config, arguments.out, resume=arguments.resume, overwrite=arguments.overwrite)
        # A user's model may print.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            summary = trainer.fit()
    if rank.is_leader:
        _print_summary(summary, config, arguments)


def _print_summary(summary: dict[str, Any], config: TrainConfig, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    kept = "epoch {best_epoch} of {epochs}" if config.trials == 1 else "trial {best_trial}"
    rows = [(split, _scores(summary, split)) for split in ("valid", "test")]
    print_rows([*rows, ("run", f"{arguments.out} (with the weights of {kept.format(**summary)})")])


def _scores(summary: dict[str, Any], split: str) -> str:
    scores, deviations = summary[split], summary.get("std", {}).get(split, {})
    listed = [
        f"{name} {value:.4f}" + (f" +- {deviations[name]:.4f}" if deviations else "")
        for name, value in scores.items()
        if name != "count" and value is not None
    ]
    return f"{', '.join(listed)} ({scores['count']:,} examples)" if listed else "no labelled examples"
