"""CNNs whose layers each run on as many ranks as they can use."""

from typing import TYPE_CHECKING

from fast_trainer.core._exports import lazy_names as _lazy_names

if TYPE_CHECKING:
    from fast_trainer.vision._config import CnnConfig
    from fast_trainer.vision._idle import BackgroundJob
    from fast_trainer.vision._problem import train
    from fast_trainer.vision._registry import build_model
del TYPE_CHECKING

__all__ = ["BackgroundJob", "CnnConfig", "build_model", "train"]

_HOMES = {"BackgroundJob": "_idle", "CnnConfig": "_config", "build_model": "_registry", "train": "_problem"}
__getattr__ = _lazy_names(__name__, _HOMES)
