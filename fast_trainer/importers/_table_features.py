"""Fits the encodings of a node table, and writes its features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import shown
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import MEAN, Encoding, Features, check_feature_count, encoded_width
from fast_trainer.data._graph_data import GraphData
from fast_trainer.importers._columns import Moments
from fast_trainer.importers._encoders import Encoder
from fast_trainer.importers._fitting import Means, rows_outside_test
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows

_YEAR, _WEEK, _DAY = 365.2425, 7.0, 1.0


class TableFeatures:
    """These are the features that some encoders make of a table's rows."""

    def __init__(self, rows: KeyedRows, encoders: Sequence[Encoder], job: ImportJob) -> None:
        self._rows, self._encoders, self._job = rows, encoders, job
        fill = job.config.fill_missing
        self._fill = None if fill is None or fill == MEAN else float(fill)

    def write(self, num_nodes: int) -> Features | None:
        """Writes the features. Nodes that the table does not list get zeros."""
        table, encoders = self._rows.table, self._encoders
        widths = [encoded_width(encoder.encoding) for encoder in encoders]
        check_feature_count(sum(widths))
        owners = np.repeat([encoder.position for encoder in encoders], widths).tolist()
        features = replace(self._job.features, fill=self._fill).write(
            self._encoded(len(owners)),
            lambda row, column: table.place(self._rows.lines[row], owners[column]),
            num_nodes,
        )
        for encoder in encoders:
            if encoder.unseen and self._job.config.like:
                self._job.warnings.append(
                    f"the column {table.label(encoder.position)} has values that {self._job.config.like} lacks, "
                    f"taken as {'other' if encoder.encoding.get('other') else 'empty'}: {shown(sorted(encoder.unseen))}"
                )
        return features

    def add_to(self, data: GraphData) -> GraphData:
        """Fits the encodings outside the test split, unless `--like` gave them, and writes the features."""
        if self._job.config.like is None:
            self._fit(rows_outside_test(data))
        encodings = [encoder.encoding for encoder in self._encoders]
        return data.with_nodes(features=self.write(data.nodes.count), encodings=encodings)

    def _fit(self, counted: np.ndarray) -> None:
        config, start = self._job.config, 0
        fits = [_Fit(encoder) for encoder in self._encoders if encoder.is_numeric]
        for chunk in self._rows.later_pass([fit.encoder.position for fit in fits]) if fits else ():
            for fit, column in zip(fits, chunk.columns, strict=True):
                fit.add(column, chunk.lines, counted[start : start + len(column)])
            start += len(chunk.lines)
        for fit in fits:
            fit.encoder.encoding |= fit.result(config.standardize, self._fill, config.encode_all)
        if with_gaps := [fit.encoder.position for fit in fits if fit.has_gaps]:
            value = "the mean outside the test split" if self._fill is None else f"{self._fill:g}"
            flagged = ", and flagged" if config.encode_all else ""
            self._job.notes.append(f"gaps in {self._rows.table.labels(with_gaps)} are filled with {value}{flagged}")

    def _encoded(self, width: int) -> Iterator[np.ndarray]:
        step = rows_per_chunk(8 * width)
        for chunk in self._rows.later_pass([encoder.position for encoder in self._encoders]):
            for start in range(0, len(chunk.lines), step):
                part = slice(start, start + step)
                columns = [
                    encoder.features(column[part], chunk.lines[part], self._fill)
                    for encoder, column in zip(self._encoders, chunk.columns, strict=True)
                ]
                yield np.concatenate(columns, dtype=np.float64).T


class _Fit:
    """A fit collects the statistics of a numeric column, without its gaps."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.has_gaps = encoder, False
        self._kind, self._has_times = encoder.encoding["kind"], False
        self._moments, self._means = Moments(), Means(encoder.encoding.get("width", 1))

    def add(self, column: pa.Array, lines: np.ndarray, counted: np.ndarray) -> None:
        numbers = self.encoder.numbers(column, lines)
        self.has_gaps |= not np.isfinite(numbers).all()
        if self._kind == "vector":
            self._means.add(numbers.T[counted])
        else:
            values = numbers[0, counted & np.isfinite(numbers[0])]
            self._moments.add(values)
            self._has_times |= self._kind == "date" and bool((values % 1).any())

    def result(self, standardize: bool, fill: float | None, flags_gaps: bool) -> Encoding:
        entries: Encoding = {"flag": True} if flags_gaps and self.has_gaps else {}
        if self._kind == "vector":
            return entries | {"fill": [mean if fill is None else fill for mean in self._means.result()]}
        mean, scale = self._moments.standardization(self.encoder.table, self.encoder.position)
        # A number that suits the other columns is no date.
        entries["fill"] = mean if fill is None or self._kind == "date" else fill
        if self._kind == "date":
            entries["periods"] = [_YEAR, _WEEK, _DAY] if self._has_times else [_YEAR, _WEEK]
        is_scaled = standardize and self._kind != "boolean"
        return entries | {"mean": mean if is_scaled else 0.0, "scale": scale if is_scaled else 1.0}
