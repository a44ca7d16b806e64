"""Times this checkout against a built checkout of an earlier release, taking turns in one run.

It uses the workers and tables of the loader, drop-in, step and import benchmarks. See docs/performance.md.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from contender import Contender
from import_benchmark import measure, write_tables

import fast_trainer as ft


def cases(dataset):
    """Each case's name, worker, setup, and the requests that prepare and time a round."""
    seeds = np.random.default_rng(0).permutation(ft.Dataset.open(dataset).splits["train"]).tolist()
    loader = {
        "kind": "ours",
        "dataset": dataset,
        "fanouts": [15, 10, 5],
        "batch_size": 1024,
        "seeds": seeds[: 12 * 1024],
    }
    for name, options, features in (
        ("sampling", {}, False),
        ("with features", {}, True),
        ("fused", {"fuse": "mean"}, True),
    ):
        yield name, "loader_worker.py", loader | {"options": {"threads": 1} | options}, [], {"features": features}
    dropin = {"module": "fast_trainer.pyg", "dataset": dataset, "batches": 8}
    yield "drop-in", "dropin_worker.py", dropin, [{"task": "build"}], {"task": "epoch"}
    step = {"kind": "ours", "dataset": dataset, "seeds": seeds[: 4 * 1024], "model_name": "sage", "threads": 2}
    yield "sage step", "step_worker.py", step | {"options": {}}, [], {}


def report(name, rounds):
    now, then = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    print(f"{name:14} {now:7.1f} ms against {then:7.1f} ms; median of the rounds' ratios {ratio:.3f}", flush=True)


def import_rounds(checkouts, count):
    """Ten million edges with text ids, and a million nodes with 100 features. The first round is dropped."""
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder), 10_000_000, 100)
        environments = [os.environ | {"PYTHONPATH": str(root)} for root in checkouts]
        return [[1000 * measure(Path(folder), each)[0] for each in environments] for _ in range(1 + count)][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("release", type=Path, help="a checkout whose core is built in place")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--import-rounds", type=int, default=5)
    arguments = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], arguments.release.resolve()]
    for name, worker, setup, preparations, request in cases(arguments.dataset) if arguments.rounds else ():
        with ExitStack() as stack:
            pair = [Contender(stack, sys.executable, worker, {"PYTHONPATH": str(root)}, setup) for root in checkouts]
            for contender in pair:
                for preparation in [*preparations, request]:
                    contender.run_round(**preparation)
            rounds = [[contender.run_round(**request)["ms"] for contender in pair] for _ in range(arguments.rounds)]
        report(name, rounds)
    if arguments.import_rounds:
        report("import", import_rounds(checkouts, arguments.import_rounds))


if __name__ == "__main__":
    main()
