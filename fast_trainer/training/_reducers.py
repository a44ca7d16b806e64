"""From one rank's loss to the gradient of the whole batch's mean loss."""

import inspect
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fast_trainer.core._batch import Batch
from fast_trainer.distributed._batch_norm import sync_batch_norm
from fast_trainer.distributed._job import Job
from fast_trainer.training._learner import Trainee


class GradientReducer(Protocol):
    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """This rank's summed loss and label weight."""

    def backward(self, loss: Tensor, weight: Tensor) -> Tensor:
        """Returns the sums of the two over all ranks."""

    def align(self) -> None:
        """Makes the ranks' models equal in what is not trained, before they are scored or saved."""


class OneRank:
    def __init__(self, learner: Trainee) -> None:
        self._learner = learner

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._learner.loss(batch)

    def backward(self, loss: Tensor, weight: Tensor) -> Tensor:
        (loss / weight).backward()
        return torch.stack([loss.detach(), weight])

    def align(self) -> None:
        """One rank is aligned with itself."""


class _Loss(nn.Module):
    """DDP must see every output that the loss depends on."""

    def __init__(self, learner: Trainee) -> None:
        super().__init__()
        self.learner = learner

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.learner.loss(batch)


class DataParallel:
    """Sums the ranks' gradients, then divides by the batch's whole weight. DDP's mean would favour small shares."""

    def __init__(self, learner: Trainee, job: Job, may_skip_parameters: bool) -> None:
        self._learner, self._job = sync_batch_norm(learner), job
        known = inspect.signature(DistributedDataParallel).parameters
        buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {buffers: False, "find_unused_parameters": may_skip_parameters}
        job.meetings += 1
        self._parallel = DistributedDataParallel(_Loss(learner), gradient_as_bucket_view=True, **options)
        self._parallel.register_comm_hook(job, _sum_bucket)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._parallel(batch)

    def backward(self, loss: Tensor, weight: Tensor) -> Tensor:
        totals = torch.stack([loss.detach(), weight])
        self._job.meetings += 1
        summing = dist.all_reduce(totals, async_op=True)
        loss.backward()
        summing.wait()
        for parameter in self._learner.parameters():
            if parameter.grad is not None:
                parameter.grad /= totals[1]
        return totals

    def align(self) -> None:
        self._job.meetings += 1
        for buffer in self._learner.buffers():
            packed = buffer.contiguous()
            dist.broadcast(packed, 0)
            buffer.copy_(packed)


def _sum_bucket(job: Job, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    job.meetings += 1
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
