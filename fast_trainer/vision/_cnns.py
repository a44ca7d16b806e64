"""The built-in CNNs. VGG and the ResNets have torchvision's parameter names."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _unit(inputs: int, outputs: int, size: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return _named(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))


def _halving() -> nn.Module:
    """Returns a pooling that halves each side. It rounds up, so that no image shrinks to nothing."""
    return nn.MaxPool2d(2, ceil_mode=True)


def _places(input_shape: Sequence[int], shrink: int) -> int:
    return -(input_shape[1] // -shrink) * -(input_shape[2] // -shrink)


def _with_he_weights(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model


def small_cnn(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    stages = [part for pair in ((input_shape[0], 16), (16, 32), (32, 64)) for part in (_unit(*pair, 3), _halving())]
    head = nn.Sequential(
        nn.Linear(64 * _places(input_shape, 8), 128), nn.ReLU(inplace=True), nn.Linear(128, num_classes)
    )
    return _named(features=nn.Sequential(*stages), flatten=nn.Flatten(), classifier=head)


def vgg16(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    features, width = nn.Sequential(), input_shape[0]
    for outputs, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            features.extend([nn.Conv2d(width, outputs, 3, padding=1), nn.ReLU(inplace=True)])
            width = outputs
        features.append(_halving())
    head = nn.Sequential()
    for inputs in (width * _places(input_shape, 32), 4096):
        head.extend([nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout(0.5)])
    head.append(nn.Linear(4096, num_classes))
    return _with_he_weights(_named(features=features, flatten=nn.Flatten(), classifier=head))


class Residual(nn.Module):
    """A residual block is a series of convolutions with batch norm and ReLU. The last ReLU comes after the shortcut."""

    def __init__(self, convs: Sequence[nn.Conv2d], downsample: nn.Module | None) -> None:
        super().__init__()
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
        self.relu, self.downsample, self._depth = nn.ReLU(inplace=True), downsample, len(convs)

    def forward(self, x: Tensor) -> Tensor:
        out = x
        for number in range(1, self._depth + 1):
            out = getattr(self, f"conv{number}")(out if number == 1 else self.relu(out))
            out = getattr(self, f"bn{number}")(out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def projection(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


def bottleneck(
    inputs: int, width: int, outputs: int, stride: int, groups: int = 1, dilation: int = 1
) -> list[nn.Conv2d]:
    middle = nn.Conv2d(width, width, 3, stride, dilation, dilation, groups, bias=False)
    return [nn.Conv2d(inputs, width, 1, bias=False), middle, nn.Conv2d(width, outputs, 1, bias=False)]


def _resnet(in_channels: int, num_classes: int, depths: Sequence[int], expansion: int) -> nn.Module:
    stem = nn.Conv2d(in_channels, 64, 7, 2, 3, bias=False)
    model = _named(conv1=stem, bn1=nn.BatchNorm2d(64), relu=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    inputs = 64
    for stage, depth in enumerate(depths):
        blocks, width = nn.Sequential(), 64 << stage
        for stride in (2 if stage else 1, *[1] * (depth - 1)):
            outputs = width * expansion
            if expansion > 1:
                convs = bottleneck(inputs, width, outputs, stride)
            else:
                convs = [
                    nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
                    nn.Conv2d(width, width, 3, 1, 1, bias=False),
                ]
            blocks.append(Residual(convs, None if inputs == outputs else projection(inputs, outputs, stride)))
            inputs = outputs
        model.add_module(f"layer{stage + 1}", blocks)
    return _with_he_weights(_with_pooled_head(model, inputs, num_classes))


def _with_pooled_head(model: nn.Sequential, width: int, num_classes: int) -> nn.Module:
    head = {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(width, num_classes)}
    return _named(**dict(model.named_children()), **head)


def resnet18(in_channels: int, num_classes: int) -> nn.Module:
    return _resnet(in_channels, num_classes, (2, 2, 2, 2), 1)


def resnet50(in_channels: int, num_classes: int) -> nn.Module:
    return _resnet(in_channels, num_classes, (3, 4, 6, 3), 4)


class _Mixed(nn.Module):
    """This Inception block concatenates four branches of `width` channels each."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.point = _unit(inputs, width, 1)
        self.near = nn.Sequential(_unit(inputs, width // 2, 1), _unit(width // 2, width, 3))
        self.far = nn.Sequential(_unit(inputs, width // 2, 1), _unit(width // 2, width, 5))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), _unit(inputs, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.point(x), self.near(x), self.far(x), self.pooled(x)], 1)


def inception(in_channels: int, num_classes: int) -> nn.Module:
    body = _named(
        stem=_unit(in_channels, 32, 3), pool1=_halving(), mixed1=_Mixed(32, 16), pool2=_halving(), mixed2=_Mixed(64, 32)
    )
    return _with_pooled_head(body, 128, num_classes)
