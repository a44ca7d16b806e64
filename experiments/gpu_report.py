"""Runs the GPU tests and benchmarks within one time budget, and prints one table. `make gpu` calls it.

Each case has a process of its own, so a crash or a hang costs one row. Nothing is installed or downloaded.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILD_SECONDS, IMPORT_SECONDS, TEST_SECONDS, CASE_SECONDS = 120, 90, 170, 45


def step(**options: Any) -> tuple[str, str, dict[str, Any]]:
    return f"step: {', '.join(f'{name}={value}' for name, value in options.items()) or 'defaults'}", "step", options


# The most wanted come first, since the budget may run out.
CASES = [
    step(),
    step(precision="bfloat16"),
    step(precision="tf32"),
    step(model="gat"),
    ("PyG's layers alone, on ready batches", "pyg", {}),
    ("test split: sampled", "test_split", {"test_inference": "sampled"}),
    ("test split: layer-wise", "test_split", {"test_inference": "layerwise"}),
    step(cuda_graph="off"),
    *(step(sampler=sampler, device_fraction=fraction) for sampler in ("cuda", "cpu") for fraction in (1, 0.5, 0)),
    step(sampler="cpu", device_fraction=1, precision="bfloat16"),
]


class Row(NamedTuple):
    """One line of the table."""

    name: str
    result: str
    failed: bool = False


class Runner:
    """Runs Python in subprocesses, each within its own time limit and all within one budget."""

    def __init__(self, budget: float, logs: Path) -> None:
        self._deadline, self._logs, self._count = time.monotonic() + budget, logs, 0
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def run(self, name: str, limit: float, *arguments: object) -> str | None:
        """Returns why the process failed, or None if it did not."""
        limit = min(limit, self._deadline - time.monotonic())
        if limit < 1:
            return "no time was left"
        self._count += 1
        log = self._logs / f"{self._count:02}-{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.log"
        print(f"{name} ...", file=sys.stderr, flush=True)
        with log.open("w") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, cwd=ROOT, env=self._environment, start_new_session=True, **streams)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"timed out after {limit:.0f} s"
        finally:
            # Its children would keep the GPU's memory.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        lines = log.read_text(errors="replace").strip().splitlines()
        return None if status == 0 else lines[-1][:100] if status > 0 and lines else f"ended with status {status}"

    def work(self, name: str, limit: float, kind: str, **setup: Any) -> tuple[list[Any], str | None]:
        """Calls a function of gpu_worker.py. Returns what it reported, even if it then failed, and why it did."""
        with tempfile.NamedTemporaryFile("r") as reports:
            failure = self.run(name, limit, ROOT / "experiments/gpu_worker.py", reports.name, kind, json.dumps(setup))
            return [json.loads(line) for line in reports if line.endswith("\n")], failure


def build_rows(runner: Runner, needs_kernels: bool) -> list[Row]:
    """Builds in place if a module is missing, or older than its sources."""
    sources = [ROOT / "setup.py", *(path for path in ROOT.glob("csrc/**/*.*") if path.parent.name != "tests")]
    changed, suffix = max(path.stat().st_mtime for path in sources), sysconfig.get_config_var("EXT_SUFFIX")

    def stale() -> list[str]:
        paths = {name: ROOT / "fast_trainer" / (name + suffix) for name in ("_native", "_cuda")[: 1 + needs_kernels]}
        return [name for name, path in paths.items() if not path.exists() or path.stat().st_mtime < changed]

    if not stale():
        return [Row("build", "up to date")]
    if missing := [name for name in ("setuptools", "nanobind") if not find_spec(name)]:
        return [Row("build", f"{sys.executable} lacks {' and '.join(missing)}", True)]
    failure = runner.run("build", BUILD_SECONDS, "setup.py", "build_ext", "--inplace", "--force")
    if failure is None and stale():
        failure = "no CUDA kernels: " + ("nvcc failed" if shutil.which("nvcc") else "nvcc is not on the PATH")
    return [Row("build", failure or "built", failure is not None)]


def test_rows(runner: Runner, path: Path) -> list[Row]:
    """A row for each test function. After a crash or a hang, a new process runs the tests that remain."""
    outcomes: dict[str, str] = {}
    rows, deadline = [], time.monotonic() + TEST_SECONDS
    while True:
        done = [test for test, outcome in outcomes.items() if outcome != "not run"]
        reports, failure = runner.work("tests", deadline - time.monotonic(), "tests", path=str(path), done=done)
        outcomes.update(reports)
        remaining = sum(outcome == "not run" for outcome in outcomes.values())
        if not remaining or len(outcomes) - remaining == len(done):
            break
    by_function: dict[str, Counter[str]] = defaultdict(Counter)
    for test, outcome in outcomes.items():
        by_function[test.partition("[")[0].removeprefix("tests/")][outcome] += 1
    for name, counts in by_function.items():
        result = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        rows.append(Row(name, result, not set(counts) <= {"passed", "skipped"}))
    if failure and (remaining or not any(row.failed for row in rows)):
        rows.append(Row("tests", failure, True))
    return rows


def case_rows(runner: Runner, cases: list[tuple[str, str, dict[str, Any]]], source: str, device: str) -> list[Row]:
    folder, rows = Path(source).resolve(), []
    if source.startswith("synthetic:"):
        folder = ROOT / "runs" / source.partition(":")[2]
        command = ("-m", "fast_trainer", "import", source, "--out", folder)
        if not folder.exists() and (failure := runner.run("import", IMPORT_SECONDS, *command)):
            return [Row(f"import {source}", failure, True), *(Row(name, "no dataset", True) for name, *_ in cases)]
    for name, kind, options in cases:
        reports, failure = runner.work(name, CASE_SECONDS, kind, dataset=str(folder), device=device, **options)
        rows += [Row(name + detail, result) for detail, result in reports]
        rows += [Row(name, failure, True)] if failure else []
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dataset", default="synthetic:products", help="a dataset folder, or synthetic:NAME")
    parser.add_argument("--tests", type=Path, default=ROOT / "tests", help="where the tests marked gpu are")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only these: build, tests, or a case's name")
    parser.add_argument("--budget", type=float, default=465, metavar="SECONDS")
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "gpu-logs", help="gets each process's output")
    arguments, started = parser.parse_args(), time.monotonic()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    runner, is_chosen = Runner(arguments.budget, arguments.logs), re.compile(arguments.only).search

    reports, failure = runner.work("machine", CASE_SECONDS, "machine", device=arguments.device)
    rows = [Row(*report) for report in reports] + ([Row("machine", failure, True)] if failure else [])
    # Without torch or the device, every other row would only repeat that.
    if failure is None:
        rows += build_rows(runner, arguments.device != "cpu") if is_chosen("build") else []
        rows += test_rows(runner, arguments.tests.resolve()) if is_chosen("tests") else []
        if cases := [case for case in CASES if is_chosen(case[0])]:
            rows += [Row("dataset", arguments.dataset), *case_rows(runner, cases, arguments.dataset, arguments.device)]
    width, num_failed = max(len(row.name) for row in rows), sum(row.failed for row in rows)
    for row in rows:
        print(f"{row.name:{width}}  {'FAILED: ' * row.failed}{row.result}")
    print(f"{num_failed} of {len(rows)} rows failed, in {time.monotonic() - started:.0f} s. Logs: {arguments.logs}")
    return int(num_failed > 0)


if __name__ == "__main__":
    sys.exit(main())
