"""How measures are written in tables."""

from fast_trainer.core._sizes import decimal_size


def written(name: str, mean: float | None, deviation: float | None = None) -> str:
    if mean is None:
        return ""
    if name.endswith("bytes"):
        return " ± ".join(decimal_size(value) for value in (mean, deviation) if value is not None)
    digits = 0 if abs(mean) >= 1000 or name.endswith("rows") else 2 if abs(mean) >= 1 else 3
    form = ".2g" if 0 < abs(mean) < 0.001 else f",.{digits}f"
    return " ± ".join(format(value, form) for value in (mean, deviation) if value is not None)
