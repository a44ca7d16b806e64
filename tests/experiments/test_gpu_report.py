"""The table of `make gpu`, cut down for a CPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "experiments" / "gpu_report.py"
TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("number", [0, 1, 2])
def test_mixed(number):
    assert number != 1

def test_crash():
    os._exit(3)

def test_skip():
    pytest.skip()

def test_last():
    pass
"""


def table(*arguments):
    command = [sys.executable, SCRIPT, "--device", "cpu", *arguments]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return process.returncode, dict(re.split(r"  +", line, maxsplit=1) for line in process.stdout.splitlines()[:-1])


@pytest.mark.slow
def test_the_table_goes_on_after_failures(tiny, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_a.py").write_text("import no_such_module")
    (tmp_path / "test_b.py").write_text(TESTS)
    only = "tests|defaults|cuda, device_fraction=1|PyG|layer-wise"
    status, rows = table("--dataset", tiny, "--tests", tmp_path, "--logs", tmp_path / "logs", "--only", only)
    assert status == 1 and "CUDA" in rows["torch"] and rows["card"].startswith("none")
    assert rows["test_a.py"] == "FAILED: 1 failed to import"
    assert [rows[f"test_b.py::test_{name}"] for name in ("mixed", "crash", "skip", "last")] == [
        "FAILED: 2 passed, 1 failed",
        "FAILED: 1 crashed or timed out",
        "1 skipped",
        "1 passed",
    ]
    assert re.match("FAILED: .*choose a GPU", rows["step: sampler=cuda, device_fraction=1"])
    for name in ("step: defaults", "test split: layer-wise", "PyG's layers alone, on ready batches: bfloat16"):
        assert re.fullmatch(r"\d+\.\d\d m?s", rows[name])


def test_a_spent_budget_is_a_failure(tmp_path):
    assert table("--budget", 0, "--logs", tmp_path) == (1, {"machine": "FAILED: no time was left"})
