"""Finds a module's layers, by tracing it with torch.fx and running it on two samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.training.loop._torch_state import forked_rng
from fast_trainer.vision._layers import INPUT, Layer, evaluated, operation_of

_SAMPLES = 2
_SAMPLE_WISE = (nn.Conv2d, nn.Linear, nn.MaxPool2d, nn.ReLU)


def trace_layers(model: nn.Module, input_shape: Sequence[int]) -> list[Layer]:
    """Returns the layers, from the input to the scores.

    The model is traced in training mode, whatever mode it is in.
    """
    was_training, like = model.training, next(model.parameters(), torch.zeros(()))
    with forked_rng(like.device), torch.enable_grad():
        # This call is not chained, since models that override train() often return nothing from it.
        model.train()
        try:
            graph = fx.Tracer().trace(model)
        except Exception as error:
            raise InputError(f"torch.fx cannot trace the model: {first_line(error)}.") from error
        model.eval()
        try:
            return _Probe(model, graph).layers(torch.randn(_SAMPLES, *input_shape).to(like))
        finally:
            model.train(was_training)


def _reads_only_shape(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")


def _is_spare(node: fx.Node) -> bool:
    return node.op == "placeholder" and str(node.target).startswith("*") and not node.users


class _Probe:
    """A probe runs a traced graph node by node on sample input, and groups the nodes into layers."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self._model, self._places = model, {node: place for place, node in enumerate(graph.nodes)}
        self._values: dict[fx.Node, Any] = {}
        self._layers: dict[fx.Node, Layer] = {}
        self._names = Counter([INPUT])

    def layers(self, x: Tensor) -> list[Layer]:
        first, *middle, last = (node for node in self._places if not _is_spare(node))
        if first.op != "placeholder" or any(node.op == "placeholder" and not node.args for node in middle):
            raise InputError("The model's forward must take the images, and require nothing else.")
        self._values[first], self._layers[first] = x, self._new_layer(x, INPUT, [first], [], [])
        for node in middle:
            if node.op == "placeholder":
                self._values[node] = node.args[0]
            else:
                self._visit(node)
        scores = self._layers.get(last.args[0]) if isinstance(last.args[0], fx.Node) else None
        if scores is None or len(scores.shape) != 1 or not scores.inputs:
            raise InputError("The model must return one tensor, with a row of scores for each image.")
        needed = {scores}
        for layer in reversed(self._layers.values()):
            needed.update(layer.inputs if layer in needed else ())
        return [layer for layer in self._layers.values() if layer in needed]

    def _visit(self, node: fx.Node) -> None:
        name, (nodes, inputs, measured) = self._name_of(node), self._reach(node)
        module = self._model.get_submodule(str(node.target)) if node.op == "call_module" else None
        is_trusted = nodes == [node] and (type(module) in _SAMPLE_WISE or isinstance(module, _BatchNorm))
        if inputs and isinstance(module, _BatchNorm) and not is_trusted:
            raise InputError(f"The batch norm {name} needs an input with a row for each sample; reshape it so.")
        copies = [] if is_trusted else [self._values[layer.nodes[-1]].detach().clone() for layer in inputs]
        versions = {other: self._values[other]._version for other in self._layers}
        try:
            self._values[node] = out = evaluated(self._model, node, self._values)
        except Exception as error:
            shapes = " and ".join(str(list(layer.shape)) for layer in inputs)
            raise InputError(f"The layer {name} fails on samples of shape {shapes}: {first_line(error)}.") from error
        if inputs and isinstance(out, Tensor) and out.shape[:1] == (_SAMPLES,):
            numbered = f"{name}#{self._names[name] + 1}" if self._names[name] else name
            layer = self._new_layer(out, numbered, nodes, inputs, measured)
            if is_trusted or _maps_samples(layer, copies):
                self._names[name] += 1
                self._layers[node], name = layer, numbered
        for changed in (other for other, version in versions.items() if self._values[other]._version != version):
            self._follow_change(changed, node, name)

    def _follow_change(self, changed: fx.Node, by: fx.Node, name: str) -> None:
        """Redirects the later readers of a tensor that was changed in place to the layer that changed it.

        Ranks hold separate copies of a tensor, so those readers would otherwise miss the change.
        """
        for reader in [user for user in changed.users if self._places[user] > self._places[by]]:
            if (
                by not in self._layers
                or changed not in by.all_input_nodes
                or self._values[changed] is not self._values[by]
            ):
                raise InputError(
                    f"The layer {name} changes a view of {self._layers[changed].name} in place; make a copy."
                )
            reader.replace_input_with(changed, by)

    def _new_layer(
        self, out: Tensor, name: str, nodes: list[fx.Node], inputs: list[Layer], measured: list[Layer]
    ) -> Layer:
        return Layer(
            name=name,
            inputs=inputs,
            shape=tuple(out.shape[1:]),
            dtype=out.dtype,
            requires_grad=out.requires_grad,
            root=self._model,
            nodes=nodes,
            measured=measured,
        )

    def _reach(self, node: fx.Node) -> tuple[list[fx.Node], list[Layer], list[Layer]]:
        """Walks back from a node to the nearest layers.

        It returns the nodes on the way, the layers that they read, and the layers of which they read only the shape.
        """
        nodes, inputs, measured = [node], dict[Layer, None](), dict[Layer, None]()
        for reader in nodes:
            for source in reader.all_input_nodes:
                if source in self._layers:
                    (measured if _reads_only_shape(reader) else inputs)[self._layers[source]] = None
                elif source.op == "placeholder":
                    reader.replace_input_with(source, self._values[source])
                elif source not in nodes:
                    nodes.append(source)
        return sorted(nodes, key=self._places.__getitem__), list(inputs), list(measured)

    def _name_of(self, node: fx.Node) -> str:
        """Names a layer by its module's path.

        Plans are saved, and fx's own names may change between releases of torch.
        """
        if node.op == "call_module":
            return str(node.target)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return ".".join([*paths[-1:], operation_of(self._model, node)])


@torch.no_grad()
def _maps_samples(layer: Layer, inputs: list[Tensor]) -> bool:
    """Whether the output's first axis really is the samples, and not of length two by chance.

    It raises for a layer that would give other results when the batch is split over ranks.
    """
    others = [
        torch.cat([x[:1], (3 * torch.randn(x[1:].shape) + 1).to(x)]) if x.is_floating_point() else x.clone()
        for x in inputs
    ]
    try:
        more, is_random = _replayed(layer, [torch.cat([x, x[:1]]) for x in inputs])
    except Exception as error:
        raise InputError(
            f"The layer {layer.name} must take any number of samples, but fails on three: {first_line(error)}."
        ) from error
    if more.shape != (_SAMPLES + 1, *layer.shape):
        return False
    first, beside_others = (_replayed(layer, given)[0][0] for given in (inputs, others))
    if not torch.allclose(first, beside_others, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(f"The layer {layer.name} mixes the samples of a batch, which only batch norm may do.")
    # The comparison is loose, since another batch size may use another kernel.
    if layer.measured and not is_random and (first - more[0]).norm() > 0.01 * first.norm():
        raise InputError(f"The layer {layer.name} computes with the number of samples, which differs between ranks.")
    return True


def _replayed(layer: Layer, inputs: list[Tensor]) -> tuple[Tensor, bool]:
    """Runs a layer with the same random numbers at each call. Returns the output, and whether it drew any."""
    gpus = [inputs[0].device] if inputs[0].is_cuda else []

    def state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

    with torch.random.fork_rng(gpus):
        before, out = state(), layer(*inputs)
        return out.to(torch.promote_types(out.dtype, torch.float64)), not state().equal(before)
