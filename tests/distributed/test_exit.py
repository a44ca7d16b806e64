"""A launched rank exits as any Python program does, which is safe only once its process groups' threads have ended."""

import atexit
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from fast_trainer.core._errors import TrainingError
from fast_trainer.distributed._job import current_job
from fast_trainer.distributed._launch import launch
from tests.helpers import needs_linux

pytestmark = [needs_linux, pytest.mark.slow]
KEPT = []


def gloo_threads():
    return [name for task in Path("/proc/self/task").iterdir() if "gloo" in (name := (task / "comm").read_text())]


def use_every_group_and_leave_things_to_the_exit(folder):
    rank, job = os.environ["LOCAL_RANK"], current_job()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    cycle = [model, job.shared_channel, job.group((0, 1))]
    cycle.append(cycle)
    log = (folder / f"log-{rank}").open("w")
    log.write("kept")
    KEPT.extend([job, log])
    atexit.register(lambda: (folder / f"threads-{rank}").write_text("".join(gloo_threads())))


def test_no_thread_of_a_group_is_left_at_the_exit(tmp_path):
    launch(partial(use_every_group_and_leave_things_to_the_exit, tmp_path), 2, 60)
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"threads-0": "", "threads-1": "", "log-0": "kept", "log-1": "kept"}


def abort(when):
    os.abort() if when == "during the work" else atexit.register(os.abort)
    return "the result"


def test_an_abort_counts_as_a_failure_only_before_the_work_is_done():
    assert launch(partial(abort, "at the exit"), 2, 60) == "the result"
    with pytest.raises(TrainingError, match="killed by signal 6"):
        launch(partial(abort, "during the work"), 2, 60)
