"""A group of real processes that many tests share, since each takes seconds to start."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import fast_trainer as ft

_PATIENCE = 180


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    while True:
        try:
            function, arguments = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(pickle.dumps((function(*arguments), None)))
        except EOFError:
            os._exit(0)
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, f"rank {rank}: {traceback.format_exc()}")))


class RankPool:
    def __init__(self, size):
        context, self._folder, self.is_closed = multiprocessing.get_context("spawn"), tempfile.mkdtemp(), False
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(rank, size, self._folder, pipe), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self._processes, theirs, strict=True):
            process.start()
            pipe.close()

    def run(self, function, *arguments):
        """Each rank's result. After a failure the ranks are out of step, so the pool ends."""
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments)))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, f"{len(waiting)} ranks hang"
                for pipe in ready:
                    results[pipe], error = pickle.loads(pipe.recv_bytes())
                    assert error is None, error
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        self.is_closed = True
        for process in self._processes:
            process.kill()
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def own_copy(path):
    """The dataset as this rank's machine would hold it: without the other ranks' feature files."""
    rank, size = place()
    copy, book = Path(f"{path}-rank-{rank}-of-{size}"), ft.Dataset.open(path)._data.book
    if len(book) > 1 and not copy.exists():
        foreign = [f"{part:05}.npy" for part in range(len(book)) if part not in book.parts_of(rank, size)]
        shutil.copytree(path, copy, ignore=lambda folder, _: foreign if folder.endswith("features") else [])
    return ft.Dataset.open(copy if len(book) > 1 else path)


def refusal(action, *arguments, kind=ft.InputError, **options):
    try:
        action(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError("nothing was refused")
