"""Check a dataset and describe it."""

import argparse
import json
from pathlib import Path

from fast_trainer.cli._printing import dataset_rows, print_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from fast_trainer.data._dataset import Dataset
    from fast_trainer.data._describe import describe

    facts = describe(Dataset.open(arguments.dataset))
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        print_rows(dataset_rows(facts))
