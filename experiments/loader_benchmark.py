"""Times this loader against DGL's and PyG's, taking turns in one run. See docs/performance.md."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from contender import TUNED_ALLOCATOR, Contender

import fast_trainer as ft

PEER_ENVIRONMENT = TUNED_ALLOCATOR | {"OMP_NUM_THREADS": "1"}
ONE_THREAD, TWO_THREADS, FUSED = "fast-trainer", "fast-trainer, 2 threads", "fast-trainer, fused"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    parser.add_argument("--pyg", metavar="PYTHON", help="the interpreter of an environment with pyg-lib")
    parser.add_argument("--fanouts", type=lambda text: list(map(int, text.split(","))), default=[15, 10, 5])
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=40, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def measure(arguments: argparse.Namespace) -> dict[tuple[str, bool], list[dict[str, float]]]:
    training = ft.Dataset.open(arguments.dataset).splits["train"]
    seeds = np.random.default_rng(0).permutation(training)[: arguments.batches * arguments.batch_size]
    shared = {
        "dataset": str(arguments.dataset),
        "fanouts": arguments.fanouts,
        "batch_size": arguments.batch_size,
        "seeds": seeds.tolist(),
    }
    entries = {
        ONE_THREAD: (sys.executable, "ours", {"threads": 1}),
        TWO_THREADS: (sys.executable, "ours", {"threads": 2}),
        FUSED: (sys.executable, "ours", {"threads": 1, "fuse": "mean"}),
        "DGL, int64 ids": (arguments.dgl, "dgl", {"id_type": "int64"}),
        "DGL, int32 ids": (arguments.dgl, "dgl", {"id_type": "int32"}),
        "PyG with pyg-lib": (arguments.pyg, "pyg", {}),
    }
    results: dict[tuple[str, bool], list[dict[str, float]]] = {}
    with ExitStack() as stack:
        contenders = {
            name: Contender(
                stack,
                python,
                "loader_worker.py",
                {} if kind == "ours" else PEER_ENVIRONMENT,
                shared | {"kind": kind, "options": options},
            )
            for name, (python, kind, options) in entries.items()
            if python
        }
        for _ in range(1 + arguments.rounds):
            for features in (False, True):
                for name, contender in contenders.items():
                    if features or name != FUSED:
                        results.setdefault((name, features), []).append(contender.run_round(features=features))
    return {key: rounds[1:] for key, rounds in results.items()}


def report(results: dict[tuple[str, bool], list[dict[str, float]]]) -> None:
    for features in (False, True):
        print(f"\n{'Sampling with features' if features else 'Sampling':<26}  ms a batch (range)     nodes    edges")
        medians = {}
        for (name, with_features), rounds in results.items():
            if with_features == features:
                times, nodes, edges = ([result[key] for result in rounds] for key in ("ms", "nodes", "edges"))
                medians[name] = statistics.median(times)
                spread = f"({min(times):.1f}-{max(times):.1f})"
                print(f"{name:<26} {medians[name]:6.1f} {spread:<14} {np.mean(nodes):8.0f} {np.mean(edges):8.0f}")
        one, two = medians.pop(ONE_THREAD), medians.pop(TWO_THREADS)
        if (fused := medians.pop(FUSED, None)) and medians:
            print(f"Fused, one thread is {min(medians.values()) / fused:.2f}x as fast as the fastest peer.")
        if medians:
            print(f"One thread is {min(medians.values()) / one:.2f}x as fast as the fastest peer.")
        print(f"Two threads are {one / two:.2f}x as fast as one.")


if __name__ == "__main__":
    report(measure(parse_arguments()))
