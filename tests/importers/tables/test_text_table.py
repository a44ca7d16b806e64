import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fast_trainer.core._errors import InputError
from fast_trainer.data._texts import TextNumbers
from fast_trainer.importers.tables import _text_table
from fast_trainer.importers.tables._table import Expectation

cells = st.sampled_from(["1", "ab", "é", "", " x ", "#", "# y", '"q"', '"a,b c"', '"l\nm"', '"', 'in"ch', '""', "\t"])


def read(path, delimiter):
    try:
        table = _text_table.TextTable(path, Expectation(header=True, delimiter=delimiter))
        chunks = [(chunk.lines.tolist(), *(c.to_pylist() for c in chunk.columns)) for chunk in table.chunks([0, 1])]
        return [row for chunk in chunks for row in zip(*chunk, strict=True)]
    except InputError as error:
        return str(error)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from([",", "\t", " "]), st.sampled_from([1, 9, 999]))
def test_the_fast_reader_equals_the_record_reader(rows, delimiter, block_chars):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(_text_table, "_BLOCK_CHARS", block_chars):
        path = Path(folder) / "table"
        path.write_text("".join(delimiter.join(row) + "\n" for row in [("u", "v"), *[("1", "2")] * 5, *rows]), "utf-8")
        fast = read(path, delimiter)
        with mock.patch.object(_text_table.TextTable, "_parse_regular", return_value=None):
            assert fast == read(path, delimiter)


@given(st.lists(st.lists(st.text(max_size=3), max_size=200), max_size=4))
def test_text_numbers_equal_a_dict(chunks):
    numbers, expected = TextNumbers(), {}
    for chunk in chunks:
        texts = pa.array(["sliced off", *chunk])[1:]
        assert numbers.find(texts).tolist() == [expected.get(text, -1) for text in chunk]
        assert numbers.add(texts).tolist() == [expected.setdefault(text, len(expected)) for text in chunk]
    assert numbers.release().to_pylist() == list(expected)
