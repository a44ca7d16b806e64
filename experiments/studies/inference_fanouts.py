"""Trains once, and prints as JSON the test scores of those weights with each fanout and with exact inference."""

import argparse
import dataclasses
import json
from pathlib import Path

import fast_trainer as ft
from fast_trainer.cli._flags import add_flags, given_flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--inference", required=True, help="neighbours a hop or `exact`, with commas between them")
    add_flags(parser, ft.TrainConfig)
    arguments = parser.parse_args()
    dataset, config = ft.Dataset.open(arguments.dataset), ft.TrainConfig(**given_flags(arguments, ft.TrainConfig))
    results = []
    for fanout in arguments.inference.split(","):
        test = (
            {"test_inference": "layerwise"}
            if fanout == "exact"
            else {"test_fanouts": [int(fanout)] * len(config.fanouts)}
        )
        # Resuming a finished run with other test options only scores it again.
        summary = ft.Trainer(dataset, None, dataclasses.replace(config, **test), arguments.out, resume=True).fit()
        results.append({"inference": fanout, "test": summary["test"]})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
