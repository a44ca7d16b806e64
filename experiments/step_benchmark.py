"""Times whole training steps against DGL's, taking turns in one run. See docs/performance.md."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from contender import TUNED_ALLOCATOR, Contender

OURS = "fast-trainer"
VARIANTS = {
    "unfused": {"fuse": False},
    "labor": {"labor": True},
    "bfloat16": {"precision": "bfloat16"},
}


def intel_paths(folder):
    """MKL takes slower code on other makers' CPUs, unless its question is answered for it."""
    library = Path(folder, "intel.so")
    source = "int mkl_serv_intel_cpu_true(void) { return 1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def entries(arguments, folder):
    yield OURS, sys.executable, "ours", {}, {}
    for name in arguments.also:
        yield f"{OURS}, {name}", sys.executable, "ours", {}, VARIANTS[name]
    if arguments.dgl:
        yield "DGL as installed", arguments.dgl, "dgl", {}, {"reuse_buffer": False}
        yield "DGL, tuned allocator", arguments.dgl, "dgl", TUNED_ALLOCATOR, {"reuse_buffer": True}
        variables = TUNED_ALLOCATOR | intel_paths(folder)
        yield "DGL, also MKL's Intel code", arguments.dgl, "dgl", variables, {"reuse_buffer": True}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    parser.add_argument("--model", choices=["sage", "gat"], default="sage")
    parser.add_argument("--also", nargs="*", choices=VARIANTS, default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batches", type=int, default=10, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    import fast_trainer as ft

    training = ft.Dataset.open(arguments.dataset).splits["train"]
    seeds = np.random.default_rng(0).permutation(training)[: arguments.batches * 1024].tolist()
    setup = {
        "dataset": str(arguments.dataset),
        "seeds": seeds,
        "model_name": arguments.model,
        "threads": arguments.threads,
    }
    with ExitStack() as stack:
        contenders = {
            name: Contender(stack, python, "step_worker.py", variables, setup | {"kind": kind, "options": options})
            for name, python, kind, variables, options in entries(
                arguments, stack.enter_context(tempfile.TemporaryDirectory())
            )
        }
        rounds = [{name: one.run_round() for name, one in contenders.items()} for _ in range(1 + arguments.rounds)][1:]
    ours = statistics.median(results[OURS]["ms"] for results in rounds)
    for name, last in rounds[-1].items():
        times = [results[name]["ms"] for results in rounds]
        print(
            f"{name:28} {statistics.median(times):6.0f} ms ({min(times):.0f}-{max(times):.0f}), "
            f"{statistics.median(times) / ours:.2f}x ours, peak {last['peak_gib']:.2f} GiB, "
            f"{last['faults']:.0f} page faults a step, loss {last['loss']:.3f}"
        )


if __name__ == "__main__":
    main()
