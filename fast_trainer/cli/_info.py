"""Check a dataset and describe it."""

import argparse
import json
from pathlib import Path

from fast_trainer.cli._printing import dataset_rows, print_rows, print_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from fast_trainer.data._dataset import Dataset, check_dataset
    from fast_trainer.data._describe import describe
    from fast_trainer.data._format import verify_folder

    is_verified = verify_folder(arguments.dataset)
    dataset = Dataset.open(arguments.dataset)
    check_dataset(dataset)
    facts = describe(dataset)
    if not is_verified:
        print_warnings(["this dataset has no checksums, so a changed byte is found only where all its parts are"])
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        print_rows(dataset_rows(facts))
