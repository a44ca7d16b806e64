"""A planned CNN against torch's DDP and one rank, on two ranks over a slow link. Needs root and iproute2.

python experiments/cnn_benchmark.py --rate 1gbit
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from slow_link import own_cores, run_as_two_ranks


def stepper(model, x, y, rate=1e-5):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def run_rank(arguments, job, folder):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    import fast_trainer as ft
    from fast_trainer.training.objective._learner import LossModule
    from fast_trainer.vision._config import PlanConfig
    from fast_trainer.vision._executor import Executor
    from fast_trainer.vision._plan_files import open_plan
    from fast_trainer.vision._planning import make_plan

    size, shape, path = (
        arguments.batch_size,
        (3, arguments.side, arguments.side),
        Path(job.lead(lambda: folder), "plan"),
    )
    planned = make_plan(arguments.model, PlanConfig(ranks=2, batch_size=size, input_shape=shape, classes=1000), path)
    plan, x, y = open_plan(path), torch.randn(size, *shape), torch.randint(1000, (size,))
    small = ft.vision.build_model("small-cnn", (3, 32, 32), 10)
    background = ft.vision.BackgroundJob(stepper(small, torch.randn(16, 3, 32, 32), torch.arange(16) % 10))
    lends = [False]

    def ours():
        torch.manual_seed(0)
        on_idle = [lambda seconds: lends[0] and background.on_idle(seconds)]
        executor, counts = Executor(LossModule(plan.new_model()), plan, job, on_idle), planned["layers"][0]["samples"]
        optimizer = executor.new_optimizer(lr=1e-5)
        batch = ft.Batch(x=x.split(counts)[job.rank], y=y.split(counts)[job.rank], global_batch_size=size)

        def step(with_background):
            lends[0] = with_background
            optimizer.zero_grad()
            executor.backward(*executor.forward(batch))
            optimizer.step()

        return {"plan": lambda: step(False), "plan + background": lambda: step(True)}

    ddp = DistributedDataParallel(plan.new_model(), gradient_as_bucket_view=True, static_graph=True)
    steps = ours() | {
        "DDP": stepper(ddp, x.chunk(2)[job.rank], y.chunk(2)[job.rank]),
        "one rank": stepper(plan.new_model(), x, y) if job.is_leader else lambda: None,
    }
    seconds = {name: [] for name in steps}
    for round_number in range(arguments.rounds + 1):
        if round_number == 1:
            background.steps = 0
        for name, step in steps.items():
            job.gather(None)
            started = time.perf_counter()
            for _ in range(arguments.steps):
                step()
            job.gather(None)
            seconds[name].append((time.perf_counter() - started) / arguments.steps)
    lent = sum(job.gather(background.steps)) / (arguments.rounds * arguments.steps)
    if job.is_leader:
        report(planned, {name: times[1:] for name, times in seconds.items()}, lent)


def report(planned, seconds, lent):
    placed = {tuple(layer["samples"]): layer["name"] for layer in planned["layers"]}
    print(f"link {planned['link']['bytes_per_second'] * 8e-9:.2f} Gbit/s; samples up to each layer: {placed}")
    predictions = {"plan": "plan", "plan + background": "plan", "DDP": "data_parallel", "one rank": "one_rank"}
    for name, times in seconds.items():
        ratio = statistics.median(time / ours for time, ours in zip(times, seconds["plan"], strict=True))
        print(
            f"{name:18} {statistics.median(times):6.2f} s a step ({min(times):.2f}-{max(times):.2f}), {ratio:.2f}x, "
            f"predicted {planned[predictions[name]]['step_seconds']:.2f} s"
        )
    print(f"the background job took {lent:.1f} steps in each of the main job's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vgg16")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1)
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        return run_as_two_ranks(arguments.rate)
    own_cores()
    from fast_trainer.distributed._job import current_job
    from fast_trainer.distributed._joining import job_from_environment

    with job_from_environment(timeout=600), tempfile.TemporaryDirectory() as folder:
        return run_rank(arguments, current_job(), folder)


if __name__ == "__main__":
    sys.exit(main())
