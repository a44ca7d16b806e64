"""A contender of a benchmark: a worker in its own environment, which times one round for each request."""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
}


class Contender:
    def __init__(self, stack: ExitStack, python: str, worker: str, variables: dict[str, str], setup: Any) -> None:
        command = [python, str(Path(__file__).with_name(worker))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"DGLBACKEND": "pytorch"} | variables
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        print(json.dumps(setup), file=self._process.stdin, flush=True)

    def run_round(self, **request: Any) -> dict[str, float]:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        assert self._process.stdout is not None
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(f"{self._process.args} failed; its error is above.")
        return json.loads(answer)


def serve(prepare: Callable[..., Callable[..., dict[str, float]]]) -> None:
    """The worker's side: `prepare(**setup)` gives what answers each request."""
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    run_round = prepare(**json.loads(input()))
    for line in sys.stdin:
        print(json.dumps(run_round(**json.loads(line))), file=answers, flush=True)
