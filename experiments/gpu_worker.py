"""One case of gpu_report.py. It writes each result to a file at once, so that a later crash loses none."""

import contextlib
import faulthandler
import json
import os
import statistics
import sys
import time
from importlib.util import find_spec
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

HIDDEN, DROPOUT, FANOUTS, BATCH_SIZE, EPOCHS = 256, 0.5, [15, 10, 5], 1024, 3
ONE_TEST_SECONDS = 60
PACKAGES = (
    "torch",
    "torch_geometric",
    "pyarrow",
    "pymetis",
    "safetensors",
    "sklearn",
    "xxhash",
    "pytest",
    "hypothesis",
)


def report(*values: object) -> None:
    with Path(sys.argv[1]).open("a") as reports:
        print(json.dumps(values), file=reports)


def machine(device: str) -> None:
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        report("packages", f"{sys.executable} lacks {', '.join(missing)}", True)
    import torch

    report("torch", f"{torch.__version__}, CUDA {torch.version.cuda}, Python {sys.version.split()[0]}")
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; give a Python with a CUDA build of it: make gpu PYTHON=...")
    card = "none" if device == "cpu" else f"{torch.cuda.get_device_name(device)} (of {torch.cuda.device_count()})"
    report("card", f"{card}, with {os.cpu_count()} CPU cores")


class Outcomes:
    """A pytest plugin that reports each test's state. It ends the process if a test hangs."""

    def __init__(self, done: list[str]) -> None:
        self._done, self._outcome, self._stderr = set(done), "passed", os.dup(2)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._tell(report.nodeid, "failed to import")

    def pytest_collection_finish(self, session: Any) -> None:
        self._session = session
        session.items[:] = [item for item in session.items if item.nodeid not in self._done]
        for item in session.items:
            self._tell(item.nodeid, "not run")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = "passed"
        self._tell(nodeid, "crashed or timed out")
        faulthandler.dump_traceback_later(ONE_TEST_SECONDS, exit=True, file=self._stderr)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome
        # After such an error every later CUDA call fails, so the remaining tests get a new process.
        if report.failed and "CUDA error" in report.longreprtext:
            self._session.shouldstop = "a CUDA error"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._tell(nodeid, self._outcome)

    _tell = staticmethod(report)


def tests(path: str, done: list[str]) -> None:
    import pytest

    arguments = [path, "-m", "gpu", "-q", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    sys.exit(pytest.main(arguments, [Outcomes(done)]))


class Finished(Exception):
    """The last epoch has ended, and the test split is not wanted."""


class Clock:
    """A trainer's callback that notes the time of a step in the latest epoch, and when that epoch ended."""

    def __init__(self, last_epoch: int | None = None) -> None:
        self._last_epoch, self._steps, self.step_ms, self.ended = last_epoch, 0, 0.0, 0.0

    def on_step(self, record: dict[str, Any]) -> None:
        self._steps = record["step"]

    def on_epoch(self, record: dict[str, Any]) -> None:
        self.step_ms, self.ended = 1000 * record["seconds"] / self._steps, time.perf_counter()
        if record["epoch"] == self._last_epoch:
            raise Finished


def fit(dataset: str, clock: Clock, **options: Any) -> None:
    import fast_trainer as ft

    shape: dict[str, Any] = {"hidden": HIDDEN, "dropout": DROPOUT, "fanouts": FANOUTS, "batch_size": BATCH_SIZE}
    config = ft.TrainConfig(**shape, progress=False, **options)
    ft.Trainer(ft.Dataset.open(dataset), None, config, callbacks=[clock]).fit()


def step(dataset: str, **options: Any) -> None:
    clock = Clock(EPOCHS)
    with contextlib.suppress(Finished):
        fit(dataset, clock, epochs=EPOCHS, **options)
    report("", f"{clock.step_ms:.2f} ms")


def test_split(dataset: str, **options: Any) -> None:
    fit(dataset, clock := Clock(), epochs=1, **options)
    report("", f"{time.perf_counter() - clock.ended:.2f} s")


def pyg(dataset: str, device: str) -> None:
    """Forward, backward and Adam with PyG's SAGEConv, on batches that already lie on the device."""
    import torch
    import torch.nn.functional as F
    from torch_geometric.nn import SAGEConv

    import fast_trainer as ft

    data, kind = ft.Dataset.open(dataset), torch.device(device).type
    ready = [
        (batch.x.to(device), [(b.edge_index.to(device), b.num_dst) for b in batch.blocks], batch.y.to(device))
        for batch in islice(ft.Loader(data, "train", FANOUTS, BATCH_SIZE), 12)
    ]
    widths = [data.in_channels, HIDDEN, HIDDEN, data.num_classes]
    layers = torch.nn.ModuleList(SAGEConv(*pair) for pair in pairwise(widths)).to(device)
    optimizer, count = torch.optim.Adam(layers.parameters(), lr=0.003, fused=True), 48 if kind == "cuda" else 1

    def milliseconds(precision: str) -> float:
        started = time.perf_counter()
        for h, blocks, y in islice(cycle(ready), count):
            optimizer.zero_grad()
            with torch.autocast(kind, torch.bfloat16, enabled=precision == "bfloat16"):
                for layer, (edge_index, num_dst) in zip(layers, blocks, strict=True):
                    h = layer((h, h[:num_dst]), edge_index)
                    h = h if layer is layers[-1] else F.dropout(h.relu_(), DROPOUT)
            F.cross_entropy(h.float(), y).backward()
            optimizer.step()
        if kind == "cuda":
            torch.cuda.synchronize(device)
        return 1000 * (time.perf_counter() - started) / count

    for precision in ("float32", "tf32", "bfloat16"):
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        report(f": {precision}", f"{statistics.median([milliseconds(precision) for _ in range(4)][1:]):.2f} ms")


if __name__ == "__main__":
    {case.__name__: case for case in (machine, tests, step, test_split, pyg)}[sys.argv[2]](**json.loads(sys.argv[3]))
