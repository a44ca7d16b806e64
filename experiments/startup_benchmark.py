"""Times opening a dataset and getting the first batch, and reads private memory. Linux only."""

import argparse
import time
from itertools import islice
from pathlib import Path

import psutil

from fast_trainer import Dataset, Loader


def private_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    path = parser.parse_args().dataset

    before, started = private_megabytes(), time.perf_counter()
    dataset = Dataset.open(path)
    opened = private_megabytes()
    batches = iter(Loader(dataset, "train", [15, 10, 5], 1024, num_threads=1))
    batch_megabytes = next(batches).x.nbytes / 1e6
    print(f"open and first batch: {time.perf_counter() - started:.3f} s")
    print(f"private memory after opening: {opened - before:+.0f} MB; a batch's features are {batch_megabytes:.0f} MB")
    for count in (20, 80):
        taken = sum(1 for _ in islice(batches, count))
        print(f"private memory after {taken} more batches: {private_megabytes() - before:+.0f} MB")


if __name__ == "__main__":
    main()
