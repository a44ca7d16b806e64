"""How long each layer and the link take, and the file that keeps this. See docs/formats.md."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import check_version, write_json
from fast_trainer.core._options import not_negative, positive, text, whole
from fast_trainer.vision._documents import Entry, list_of, read_json
from fast_trainer.vision._layers import Layer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Link:
    """A link is the connection between two ranks, described by its bandwidth and its latency in seconds."""

    bytes_per_second: float
    latency: float

    def seconds(self, num_bytes: float) -> float:
        return self.latency + num_bytes / self.bytes_per_second if num_bytes else 0.0


@dataclass(frozen=True)
class LayerTimes:
    """These are one layer's times in seconds. `forward` and `backward` have one for each of the profile's counts."""

    name: str
    shape: Sequence[int]
    forward: Sequence[float]
    backward: Sequence[float]
    update: float


@dataclass(frozen=True)
class Profile:
    """A profile holds the measured times of a model's layers at several sample counts, and the link's speed."""

    samples: Sequence[int]
    link: Link | None
    """The link is None if the profile was made for one rank."""
    layers: Sequence[LayerTimes]

    def at(self, times: Sequence[float], count: int) -> float:
        """Interpolates a time for `count` samples. Fewer samples never take longer; such a measurement is noise."""
        rising = np.minimum.accumulate(np.array(times)[::-1])[::-1]
        return float(np.interp(count, [0, *self.samples], [0, *rising]))

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})


def read_profile(path: Path, layers: Sequence[Layer], needed: Sequence[int]) -> Profile:
    """Reads a profile, whose sample counts must span the `needed` ones.

    Below its smallest count, every layer would seem to scale perfectly.
    """
    document = Entry(read_json(path), str(path))
    check_version(path, document.content.get("format_version"), FORMAT_VERSION)
    samples, link = document.get("samples", list_of(whole(1))), None
    if list(samples) != sorted(set(samples)) or not (
        samples and samples[0] <= min(needed) <= max(needed) <= samples[-1]
    ):
        raise document.error(
            f"samples is {shown(list(samples))}, but must ascend from {min(needed)} or fewer to {max(needed)} or more; "
            "make a profile with these --ranks and --batch-size"
        )
    if "link" in document:
        entry = Entry(document.content["link"], f"{path}, link")
        link = Link(entry.get("bytes_per_second", positive), entry.get("latency", not_negative))
    times = [_times_of(content, path, len(samples)) for content in document.get("layers", list_of())]
    by_name = {each.name: each for each in times}
    for layer in layers:
        if layer.name not in by_name or by_name[layer.name].shape != layer.shape:
            raise InputError(
                f"{path} has no layer {layer.name} of shape {list(layer.shape)}; it is of another model or input."
            )
    return Profile(samples, link, [by_name[layer.name] for layer in layers])


def _times_of(content: Any, path: Path, length: int) -> LayerTimes:
    name = Entry(content, f"{path}, a layer").get("name", text)
    entry = Entry(content, f"{path}, layer {shown(name, 200)}")
    forward, backward = (entry.get(key, list_of(not_negative)) for key in ("forward", "backward"))
    if not len(forward) == len(backward) == length:
        raise entry.error(f"forward and backward need a time for each of the {length} sample counts")
    return LayerTimes(name, entry.get("shape", list_of(whole(0))), forward, backward, entry.get("update", not_negative))
