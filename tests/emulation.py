"""CUDA graphs on the host: a capture records operators and launches, and a replay repeats them on the same memory.

No Python of the captured work runs again. So, as on a GPU, a number that was read stays frozen, and a tensor that
is replaced goes unnoticed.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fast_trainer import _native
from fast_trainer.core import _capture, _kernels
from fast_trainer.core._capture import NotCapturable, RefuseHostReads

_HOST_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__}


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def address_of(tensor):
    return tensor.untyped_storage().data_ptr()


def does_work(func, arguments, result):
    """False for a view and for an allocation, which launch nothing."""
    if func.namespace == "profiler" or "empty" in func.__name__ or torch.Tag.inplace_view in func.tags:
        return False
    given = set(map(address_of, tensors_in(arguments)))
    return func._schema.is_mutable or any(address_of(t) not in given for t in tensors_in(result))


def looking_inside(mode, func, args, kwargs):
    """Runs one of our custom operators so that `mode` sees what it does."""
    with mode:
        return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


class RefuseReadsOnTheHost(TorchFunctionMode):
    """On a GPU these would be copies, which RefuseHostReads sees."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _HOST_READS:
            raise NotCapturable(f"{func.__name__} reads a tensor's value on the host")
        return func(*args, **(kwargs or {}))


class Graph(RefuseHostReads):
    def __init__(self, work):
        super().__init__()
        self.names, self.replays, self._calls, self._before = [], 0, [], {}
        launch, flat, generator = _native.launch, _kernels._flat, torch.get_rng_state()

        def recorded_launch(runtime, name, *arguments):
            self._add(name, lambda: launch(runtime, name, *arguments))
            launch(runtime, name, *arguments)

        with (
            mock.patch.object(_native, "launch", recorded_launch),
            mock.patch.object(_kernels, "_flat", lambda fields: flat(self._held(fields))),
            RefuseReadsOnTheHost(),
            self,
        ):
            work()
        # A real capture runs nothing.
        torch.set_rng_state(generator)
        for storage, content in self._before.values():
            if content is not None:
                storage.copy_(content)

    def run(self, func, args, kwargs):
        if func.namespace == "fast_trainer":
            return looking_inside(self, func, args, kwargs)
        self._held((args, kwargs))
        frozen_args, frozen_kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = [tensor.detach() for tensor in tensors_in(result)]
        for tensor in outputs:
            self._before.setdefault(address_of(tensor), (tensor.untyped_storage(), None))

        def again():
            for output, value in zip(outputs, tensors_in(func(*frozen_args, **frozen_kwargs)), strict=True):
                if address_of(output) != address_of(value):
                    output.copy_(value)

        if does_work(func, (args, kwargs), result):
            self._add(func.__name__, again)
        return result

    def replay(self):
        self.replays += 1
        with torch.no_grad():
            for call in self._calls:
                call()

    def _add(self, name, call):
        self.names.append(name)
        self._calls.append(call)

    def _held(self, values):
        """Keeps the memory of each tensor from outside the capture, and its content."""
        with torch._C._DisableTorchDispatch():
            for tensor in tensors_in(values):
                if address_of(tensor) not in self._before:
                    self._before[address_of(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return values


@contextlib.contextmanager
def emulated_gpu(runtime=None):
    """Gives the list of the graphs that are captured meanwhile."""
    graphs = []

    def capture(work, device, pool=None):
        graphs.append(Graph(work))
        return lambda graph=graphs[-1]: graph.replay()

    with _kernels.host_as_gpu(runtime), mock.patch.object(_capture, "capture", capture):
        yield graphs


class Launches(TorchDispatchMode):
    """Lists each operator and kernel that does work, those of replayed graphs too."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fast_trainer":
            return looking_inside(self, func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if does_work(func, (args, kwargs), result) or torch.Tag.data_dependent_output in func.tags:
            self.names.append(func.__name__)
        return result

    @contextlib.contextmanager
    def counting(self):
        launch, replay = _native.launch, Graph.replay

        def counted_launch(runtime, name, *arguments):
            self.names.append(name)
            launch(runtime, name, *arguments)

        def counted_replay(graph):
            self.names += graph.names
            with torch._C._DisableTorchDispatch():
                replay(graph)

        with (
            mock.patch.object(_native, "launch", counted_launch),
            mock.patch.object(Graph, "replay", counted_replay),
            self,
        ):
            yield
