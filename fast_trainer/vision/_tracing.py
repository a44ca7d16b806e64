"""From a module to its layers, with torch.fx and one run on two samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.vision._layers import INPUT, Layer, evaluated, operation_of

_SAMPLES = 2
_SAMPLE_WISE = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.MaxPool2d, nn.ReLU)


def trace_layers(model: nn.Module, input_shape: Sequence[int]) -> list[Layer]:
    """The input comes first, and the scores last. They are the layers of training, whatever the model's mode."""
    was_training, like = model.training, next(model.parameters(), torch.zeros(()))
    with torch.random.fork_rng([like.device] if like.is_cuda else []), torch.enable_grad():
        try:
            graph = fx.Tracer().trace(model.train())
        except Exception as error:
            raise InputError(f"torch.fx cannot trace the model: {first_line(error)}.") from error
        try:
            return _Probe(model.eval(), graph).layers(torch.randn(_SAMPLES, *input_shape).to(like))
        finally:
            model.train(was_training)


def _reads_only_shape(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")


class _Probe:
    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self._model, self._places = model, {node: place for place, node in enumerate(graph.nodes)}
        self._values: dict[fx.Node, Any] = {}
        self._layers: dict[fx.Node, Layer] = {}
        self._names = Counter([INPUT])

    def layers(self, x: Tensor) -> list[Layer]:
        first, *middle, last = self._places
        if first.op != "placeholder" or any(node.op == "placeholder" and not node.args for node in middle):
            raise InputError("The model's forward must take the images, and require nothing else.")
        self._keep(first, x, INPUT, [first], [], [])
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
        is_trusted = nodes == [node] and node.op == "call_module" and self._is_sample_wise(node)
        copies = [] if is_trusted else [self._values[layer.nodes[-1]].detach().clone() for layer in inputs]
        versions = {other: self._values[other]._version for other in self._layers}
        try:
            self._values[node] = out = evaluated(self._model, node, self._values)
        except Exception as error:
            shapes = " and ".join(str(list(layer.shape)) for layer in inputs)
            raise InputError(f"The layer {name} fails on samples of shape {shapes}: {first_line(error)}.") from error
        if inputs and isinstance(out, Tensor) and out.shape[:1] == (_SAMPLES,):
            self._names[name] += 1
            name += f"#{self._names[name]}" if self._names[name] > 1 else ""
            layer = self._keep(node, out, name, nodes, inputs, measured)
            if copies and _mixes_samples(layer, copies):
                raise InputError(f"The layer {name} mixes the samples of a batch, which only batch norm may do.")
        for changed in (other for other, version in versions.items() if self._values[other]._version != version):
            self._follow_change(changed, node, name)

    def _is_sample_wise(self, node: fx.Node) -> bool:
        return type(self._model.get_submodule(str(node.target))) in _SAMPLE_WISE

    def _follow_change(self, changed: fx.Node, by: fx.Node, name: str) -> None:
        """Ranks have copies of a tensor, so later readers must take it from the layer that changed it."""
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

    def _keep(
        self, node: fx.Node, out: Tensor, name: str, nodes: list[fx.Node], inputs: list[Layer], measured: list[Layer]
    ) -> Layer:
        self._values[node] = out
        self._layers[node] = Layer(
            name=name,
            inputs=inputs,
            shape=tuple(out.shape[1:]),
            dtype=out.dtype,
            requires_grad=out.requires_grad,
            root=self._model,
            nodes=nodes,
            measured=measured,
        )
        return self._layers[node]

    def _reach(self, node: fx.Node) -> tuple[list[fx.Node], list[Layer], list[Layer]]:
        """The nodes back to the nearest layers, the layers that they read, and those of which they read the shape."""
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
        """From the modules' paths. fx's own names may change with torch, and plans are kept."""
        if node.op == "call_module":
            return str(node.target)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return ".".join([*paths[-1:], operation_of(self._model, node)])


@torch.no_grad()
def _mixes_samples(layer: Layer, inputs: list[Tensor]) -> bool:
    others = [
        torch.cat([x[:1], (3 * torch.randn(x[1:].shape) + 1).to(x)]) if x.is_floating_point() else x.clone()
        for x in inputs
    ]
    firsts = []
    for given in (inputs, others):
        with torch.random.fork_rng([inputs[0].device] if inputs[0].is_cuda else []):
            firsts.append(layer(*given)[0].double())
    return not torch.allclose(firsts[0], firsts[1], rtol=1e-4, atol=1e-6, equal_nan=True)
