"""Write a copy of a dataset in parts, for training on several machines."""

import argparse
from pathlib import Path

from fast_trainer.cli._flags import add_flags, given_flags
from fast_trainer.cli._printing import part_rows, print_rows, print_warnings
from fast_trainer.partition._config import PartitionConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET")
    parser.add_argument("--parts", type=int, required=True, metavar="K", help="how many; ranks must divide it")
    parser.add_argument("--out", type=Path, required=True, metavar="DATASET", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset that is already there")
    add_flags(parser, PartitionConfig)


def run(arguments: argparse.Namespace) -> None:
    config = PartitionConfig(**given_flags(arguments, PartitionConfig))
    from fast_trainer.data._dataset import Dataset, data_of
    from fast_trainer.data._describe import describe_parts
    from fast_trainer.partition._partition import imbalances, partition

    out = arguments.out.resolve()
    partition(Dataset.open(arguments.dataset), arguments.parts, arguments.out, config, arguments.overwrite)
    data = data_of(Dataset.open(out))
    facts = describe_parts(data)
    print_rows([("dataset", str(arguments.out)), *part_rows(facts)])
    print_warnings(imbalances(data, facts["parts"]))
