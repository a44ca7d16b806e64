from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._options import boolean, check_options, number, one_of, option, random_seed, text


def _fractions(name: str, value: Any) -> Sequence[float]:
    if len(value) != 3 or not all(0 <= part <= 1 for part in value) or not 0 < sum(value) <= 1 + 1e-9:
        raise InputError(
            f"--random-split is {shown(value)}, but must be three fractions for train, valid and test "
            "that add up to at most 1, such as 0.6,0.2,0.2."
        )
    return tuple(value)


@dataclass(frozen=True, kw_only=True)
class ImportConfig:
    undirected: bool = option(False, "add every edge's reverse, and merge repeats", boolean)
    random_split: Sequence[float] | None = option(
        None, "replace the splits by random ones of these sizes", _fractions, "TRAIN,VALID,TEST"
    )
    seed: int = option(0, "for random splits and synthetic graphs", random_seed)
    split_name: str | None = option(
        None, "which of several shipped splits to take: OGB's folder name, or a number from 0", text, "NAME"
    )
    task: str | None = option(
        None,
        "multiclass, binary, multilabel or regression (default: judged from the labels)",
        one_of("multiclass", "binary", "multilabel", "regression"),
    )
    feature_dtype: str | None = option(
        None,
        "store features as float32, float16 or bfloat16 (default: float32, or float16 if they are)",
        one_of("float32", "float16", "bfloat16"),
        "TYPE",
    )
    fill_missing: float | None = option(
        None, "replace empty, NaN and infinite features by this number", number("a number", lambda _: True)
    )
    root: str | None = option(
        None, "where ogb: and pyg: sources keep their downloads (default: ~/.cache/fast-trainer)", text, "DIR"
    )
    mirror: str | None = option(None, "download ogb: archives from this folder URL", text, "URL")

    def __post_init__(self) -> None:
        check_options(self)
