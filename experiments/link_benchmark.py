"""Two ranks in two network namespaces, joined by a slow link. Needs root and iproute2.

fast-trainer partition PRODUCTS --parts 2 --out PARTS
python experiments/link_benchmark.py PRODUCTS PARTS
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from slow_link import link_bytes, own_cores, run_as_two_ranks


def settings(size):
    return {
        "replicated": {},
        "partitioned": {"cache": "none", "prefetch": 0},
        "+ pipeline": {"cache": "none"},
        "+ vip": {"cache": "vip", "cache_size": size},
        "+ lookahead": {"cache": "lookahead", "cache_size": size},
        "every row cached": {"cache": "degree", "cache_size": 2},
    }


def short_epoch(path, options, steps):
    """The real trainer on the first steps of an epoch, from an empty pipeline. Returns rank 0's record."""
    from unittest import mock

    import fast_trainer as ft
    from fast_trainer.sampling._schedule import SeedSchedule
    from fast_trainer.training.loop._loop import Loop

    data, facts = ft.Dataset.open(path)._data, {}
    dataset = ft.Dataset(data.with_examples(splits={"train": data.examples.splits["train"]}))
    dataset._stored_fingerprint = path
    train_epoch, length = Loop._train_epoch, SeedSchedule.__len__

    def counted(loop, on_step):
        loop._trial.job.gather(None)
        before = link_bytes()
        train_epoch(loop, on_step)
        facts["link_bytes"] = link_bytes() - before
        facts["gradient_bytes"] = 2 * steps * sum(p.nbytes for p in loop._trial.learner.parameters())

    options = {"hidden": 256, "batch_size": 1024, "fuse": "off"} | options
    config = ft.TrainConfig(epochs=1, threads=1, device="cpu", progress=False, **options)
    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(Loop, "_train_epoch", counted),
        mock.patch.object(SeedSchedule, "__len__", lambda schedule: min(steps, length(schedule))),
    ):
        ft.Trainer(dataset, "sage", config, run).fit()
        metrics = Path(run, "metrics.jsonl")
        return facts | json.loads(metrics.read_text()) if metrics.exists() else None


def run_rank(arguments):
    from fast_trainer.distributed._joining import job_from_environment

    own_cores()
    chosen = {name: options for name, options in settings(arguments.cache_size).items() if name not in arguments.skip}
    records = {name: [] for name in chosen}
    with job_from_environment(timeout=600):
        short_epoch(arguments.whole, {}, steps=3)
        for _ in range(arguments.rounds):
            for name, options in chosen.items():
                path = arguments.whole if name == "replicated" else arguments.parts
                records[name].append(short_epoch(path, options, arguments.steps))
    if os.environ["RANK"] == "0":
        report(records, arguments.steps)


def report(records, steps):
    replicated = statistics.median(record["seconds"] for record in records["replicated"])
    for name, rounds in records.items():
        seconds, last = [record["seconds"] for record in rounds], rounds[-1]
        print(
            f"{name:17} {1000 * statistics.median(seconds) / steps:5.0f} ms a step "
            f"({1000 * min(seconds) / steps:.0f}-{1000 * max(seconds) / steps:.0f}), "
            f"{statistics.median(seconds) / replicated:.2f}x, {last['remote_bytes'] / steps / 1e6:5.1f} MB a step, "
            f"link counters {last['link_bytes'] / (last['remote_bytes'] + last['gradient_bytes']):.3f}x reported"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("whole")
    parser.add_argument("parts")
    parser.add_argument("--rate", default="200mbit")
    parser.add_argument("--cache-size", type=float, default=0.32)
    parser.add_argument("--skip", nargs="*", default=[], choices=list(settings(0))[1:])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return run_rank(arguments)
    return run_as_two_ranks(arguments.rate)


if __name__ == "__main__":
    sys.exit(main())
