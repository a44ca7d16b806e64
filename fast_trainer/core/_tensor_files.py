"""Versioned safetensors files."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._files import check_version, staged_file

FORMAT_VERSION = 1
# All metadata goes under one key, because safetensors would write several keys in a random order.
_METADATA_KEY = "fast_trainer"


def save_tensors(path: Path, tensors: dict[str, Tensor], **facts: Any) -> None:
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **facts})}
    with staged_file(path) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            facts = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); restore it, or train with --overwrite.") from error
    check_version(path, facts.get("format_version"), FORMAT_VERSION)
    return tensors, facts


def load_weights(module: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    if odd := sorted(module.state_dict().keys() ^ weights.keys()):
        raise InputError(f"{origin} do not fit the model: only one of them has {shown(odd[0].removeprefix('model.'))}.")
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).splitlines()[-1]))
        raise InputError(f"{origin} do not fit the model: {detail}.") from error
