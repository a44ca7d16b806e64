"""Turns free text into features: hashed words, or the embedding of a sentence-transformers model."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.data._features import Encoding
from fast_trainer.importers.tables._cells import NO_VALUE, as_texts, is_any_of

HASHED_WIDTH = 256


def text_encoding(model: str | None) -> Encoding:
    if model is None:
        return {"kind": "text", "width": HASHED_WIDTH}
    return {"kind": "text", "width": _embedded(["text"], model).shape[1], "model": model}


def text_features(column: pa.Array, encoding: Encoding, model: str | None) -> np.ndarray:
    """Returns [width, rows]. Each row has length 1, or is all zeros for an empty cell."""
    coded = as_texts(column).dictionary_encode()
    texts = coded.dictionary.to_pylist()
    rows = _hashed(texts, encoding["width"]) if model is None else _embedded(texts, model)
    if rows.shape[1] != encoding["width"]:
        raise InputError(
            f"The text model {shown(model)} gives {rows.shape[1]} numbers, but --like has {encoding['width']}."
        )
    rows[is_any_of(coded.dictionary, NO_VALUE)] = 0
    return rows[coded.indices.to_numpy()].T


def _hashed(texts: list[str], width: int) -> np.ndarray:
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(n_features=width, token_pattern=r"\w+", strip_accents="unicode").transform(texts).toarray()


def _embedded(texts: list[str], model: str) -> np.ndarray:
    """Embeds each text by itself: in a padded batch, its last bits would depend on the other rows."""
    return _loaded(model).encode(texts, batch_size=1, normalize_embeddings=True, show_progress_bar=False)


@lru_cache(maxsize=1)
def _loaded(model: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(
            f"--text-model needs sentence-transformers ({first_line(error)}); install fast-trainer[text]."
        ) from error
    try:
        return SentenceTransformer(model, trust_remote_code=False)
    except Exception as error:  # The hub, the tokenizer and the weights each fail in their own way.
        raise InputError(f"--text-model is {shown(model)}, which could not be loaded: {first_line(error)}.") from error
