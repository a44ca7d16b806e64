import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from fast_trainer.distributed._environment import names_a_job


@contextlib.contextmanager
def as_rank(timeout: float) -> Iterator[Any]:
    """Joins a launcher's job before any file is opened, so that one rank's bad input ends all of them at once.

    Yields what has a Job's `lead` and `is_leader`. Alone, it spares a refusal the wait for torch.
    """
    if not names_a_job():
        yield SimpleNamespace(is_leader=True, lead=lambda action: action())
        return
    from fast_trainer.distributed._job import current_job
    from fast_trainer.distributed._joining import job_from_environment

    with job_from_environment(timeout):
        yield current_job()
