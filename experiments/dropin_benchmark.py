"""Times the drop-in NeighborLoader against PyG's on pyg-lib, and compares their batches. See docs/performance.md."""

import argparse
import statistics
import sys
from contextlib import ExitStack

from contender import TUNED_ALLOCATOR, Contender


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--pyg", metavar="PYTHON", required=True, help="the interpreter of an environment with pyg-lib")
    parser.add_argument("--batches", type=int, default=12, help="in each round")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    entries = {"fast_trainer.pyg": (sys.executable, {}), "torch_geometric.loader": (arguments.pyg, TUNED_ALLOCATOR)}
    setup, contenders, built = {"dataset": arguments.dataset, "batches": arguments.batches}, {}, {}
    with ExitStack() as stack:
        for module, (python, variables) in entries.items():
            contenders[module] = Contender(stack, python, "dropin_worker.py", variables, setup | {"module": module})
            built[module] = contenders[module].run_round(task="build")
        rounds = [
            {name: one.run_round(task="epoch") for name, one in contenders.items()} for _ in range(1 + arguments.rounds)
        ]
        digests = [one.run_round(task="digest") for one in contenders.values()]
    medians = []
    for name, facts in built.items():
        times = [results[name]["ms"] for results in rounds[1:]]
        medians.append(statistics.median(times))
        print(
            f"{name:24} built in {facts['seconds']:.1f} s with {facts['extra_gib']:.2f} GiB more at the peak; "
            f"{medians[-1]:.0f} ms a batch ({min(times):.0f}-{max(times):.0f}) of {rounds[-1][name]['nodes']:.0f} nodes"
        )
    print(f"{medians[1] / medians[0]:.2f}x the throughput")
    for case in digests[0]:
        print(f"all neighbours, {case}: {'identical' if digests[0][case] == digests[1][case] else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
