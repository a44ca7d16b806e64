"""Times typed and timed sampling, and a typed step, against PyG and DGL on one core. See docs/performance.md."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from contender import TUNED_ALLOCATOR, Contender
from step_benchmark import intel_paths

import fast_trainer as ft

OURS = "fast-trainer"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
PARTS = ("typed", "timed", "step", "agreement")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("typed", type=Path, help="an import of synthetic:mag")
    parser.add_argument("timed", type=Path, help="an import of synthetic:mag-timed")
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    parser.add_argument("--pyg", metavar="PYTHON", help="the interpreter of an environment with pyg-lib")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--fanouts", type=lambda text: list(map(int, text.split(","))), default=[10, 10])
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def measure(arguments, dataset, entries, peer_variables, trains):
    """Returns each contender's rounds, without the first, which warms it up."""
    training = ft.Dataset.open(dataset).splits["train"]
    seeds = np.random.default_rng(0).permutation(training)[: arguments.batches * arguments.batch_size].tolist()
    setup = {"dataset": str(dataset), "seeds": seeds, "trains": trains}
    setup |= {"fanouts": arguments.fanouts, "batch_size": arguments.batch_size}
    with ExitStack() as stack:
        contenders = {}
        for name, (python, options) in entries.items():
            variables = ONE_THREAD | ({} if name.startswith(OURS) else peer_variables)
            if python:
                contenders[name] = Contender(stack, python, "typed_worker.py", variables, setup | options)
        rounds = [{name: one.run_round() for name, one in contenders.items()} for _ in range(1 + arguments.rounds)]
    return {name: [results[name] for results in rounds[1:]] for name in contenders}


def report(title, results, trains):
    print(f"\n{title:<30} ms a batch (range)     nodes    edges" + ("  peak GiB   loss" if trains else ""))
    medians = {}
    for name, rounds in results.items():
        times, last = [result["ms"] for result in rounds], rounds[-1]
        medians[name], spread = statistics.median(times), f"({min(times):.1f}-{max(times):.1f})"
        more = f" {last['peak_gib']:9.2f} {last['loss']:6.2f}" if trains else ""
        print(f"{name:<30} {medians[name]:6.1f} {spread:<14} {last['nodes']:7.0f} {last['edges']:8.0f}{more}")
    peers = sorted((median, name) for name, median in medians.items() if not name.startswith(OURS))
    for name in (name for name in medians if peers and name.startswith(OURS)):
        ratios = (f"{median / medians[name]:.2f}x as fast as {peer}" for median, peer in peers)
        print(f"{name} is {', and '.join(ratios)}.", flush=True)


def compare_batches(pyg, folder):
    """With all neighbours, the drop-in's batches must equal PyG's up to their order."""
    dataset = str(Path(folder, "tiny"))
    command = [sys.executable, "-m", "fast_trainer", "import", "synthetic:mag-tiny-timed", "--out", dataset]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with ExitStack() as stack:
        contenders = [
            Contender(stack, python, "typed_worker.py", ONE_THREAD, {"module": module, "dataset": dataset})
            for python, module in ((sys.executable, "fast_trainer.pyg"), (pyg, "torch_geometric.loader"))
        ]
        ours, theirs = (contender.run_round() for contender in contenders)
    print(
        "\nThe drop-in against PyG:", ", ".join(f"{k} {'equal' if ours[k] == theirs[k] else 'DIFFERENT'}" for k in ours)
    )


def main():
    arguments = parse_arguments()
    samplers = {
        OURS: (sys.executable, {"kind": "ours"}),
        f"{OURS}'s drop-in": (sys.executable, {"kind": "loader", "module": "fast_trainer.pyg"}),
        "PyG's NeighborLoader": (arguments.pyg, {"kind": "loader", "module": "torch_geometric.loader"}),
        "pyg-lib's call alone": (arguments.pyg, {"kind": "pyg"}),
    }
    trainers = {
        OURS: (sys.executable, {"kind": "ours"}),
        "PyG with embedding_bag": (arguments.pyg, {"kind": "pyg", "aggregation": "embedding_bag"}),
        "PyG with torch_sparse": (arguments.pyg, {"kind": "pyg", "aggregation": "torch_sparse"}),
        "DGL": (arguments.dgl, {"kind": "dgl"}),
    }
    tables = {
        "typed": ("Typed sampling with features", arguments.typed, samplers, False),
        "timed": ("Timed sampling with features", arguments.timed, samplers, False),
        "step": ("A typed sage step", arguments.typed, trainers, True),
    }
    with tempfile.TemporaryDirectory() as folder:
        tuned = TUNED_ALLOCATOR | intel_paths(folder)
        for part, (title, dataset, entries, trains) in tables.items():
            if part in arguments.only:
                report(title, measure(arguments, dataset, entries, tuned, trains), trains)
        if "agreement" in arguments.only and arguments.pyg:
            compare_batches(arguments.pyg, folder)


if __name__ == "__main__":
    main()
