"""Translates between the user's ids and node numbers. Without stored ids, a node's id is its original number."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._sets import NodeSet
from fast_trainer.data._splits import select
from fast_trainer.data._texts import ABSENT, to_arrow


def ids_of(nodes: NodeSet, selection: Any) -> list[str] | list[int]:
    numbers = select(selection, nodes.count, "nodes")
    if nodes.ids is not None:
        return [nodes.ids.text(number) for number in numbers.tolist()]
    return (numbers if nodes.original_index is None else nodes.original_index[numbers]).tolist()


def index_of(nodes: NodeSet, ids: Any) -> np.ndarray:
    """Scans the stored ids once, and keeps a hash table of only the wanted ones."""
    texts = _texts(ids)
    if nodes.ids is not None:
        nodes.ids.check("ids")
        wanted = pa.array([text.encode(errors="surrogatepass") for text in texts], pa.large_binary())
        found = _positions(wanted, to_arrow(nodes.ids).view(pa.large_binary()))
    else:
        found = np.array([_number(text, nodes.count) for text in texts], np.int64)
        if nodes.original_index is not None:
            found = _positions(pa.array(found), pa.array(nodes.original_index))
    if len(unknown := np.flatnonzero(found == ABSENT)):
        others = f", nor {len(unknown) - 1:,} more of those given" if len(unknown) > 1 else ""
        cure = f"its ids are 0 to {nodes.count - 1}" if nodes.ids is None else "write ids as they were imported"
        raise InputError(f"The dataset has no node with the id {shown(texts[unknown[0]])}{others}; {cure}.")
    return found


def _texts(ids: Any) -> list[str]:
    values = ids.to_pylist() if hasattr(ids, "to_pylist") else ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"ids must be a list, such as [{shown(values)}].")
    return [_text(value) for value in values]


def _text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    # From 2 ** 53 on, a float may have been rounded to another node's id.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"An id must be text or an integer, but one is {shown(value)}; write it as text.")
    return value if isinstance(value, str) else str(value)


def _number(text: str, count: int) -> int:
    is_plain = text.isdecimal() and len(text) < 20 and str(int(text)) == text
    return int(text) if is_plain and int(text) < count else ABSENT


def _positions(wanted: pa.Array, stored: pa.Array) -> np.ndarray:
    """The position in `stored` of each wanted value, or ABSENT."""
    matches = pc.indices_nonzero(pc.is_in(stored, value_set=wanted)).cast(pa.int64())
    found = matches.take(pc.index_in(wanted, value_set=stored.take(matches)))
    return found.fill_null(ABSENT).to_numpy().copy()
