"""Pajek files.

networkx reads the lines. The sections are told apart here, since it would take all that follows the first
`*Arcs` or `*Edges` for more of the same, and would merge vertices that share a name.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import networkx
import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import Contents, Edge, from_records
from fast_trainer.importers.graph_files._source import blaming, text_blocks

MOST_UNLISTED_VERTICES = 1_000_000
_LINES_PER_CALL = 10_000
_NUMBER = r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
_EDGE = re.compile(rf"[0-9]++\s++[0-9]++(?:\s++{_NUMBER})?(?:\s++[A-Za-z_\"].*)?")
_VERTEX = re.compile(rf'([0-9]++)(?:\s++("(?:[^"\\]|\\.)*+"|[^\s"]++)((?:\s++{_NUMBER}(?!\S))*+)(\s++[A-Za-z_].*)?)?')
_ODD_SPACE = re.compile(r'("[^"]*+")|\s')
_SHAPES = ("ellipse", "box", "diamond", "triangle", "cross", "empty", "house", "man", "woman")


class _Section(NamedTuple):
    """A section is a line such as `*Arcs`, and the numbered lines below it."""

    line: int
    kind: str
    title: str
    rows: list[tuple[int, str]]


def read_pajek(path: Path, size: int, job: ImportJob) -> Contents:
    reader = _PajekReader(path, size)
    for section in _sections(path, job):
        with blaming(f"{path}, below line {section.line},", "Pajek"):
            reader.add(section)
    return from_records(path, reader.nodes(), reader.edges, job, "name")


def _sections(path: Path, job: ImportJob) -> list[_Section]:
    sections = [_Section(0, "network", "", [])]
    text = "".join(text_blocks(path, job))
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        # networkx splits words only at ASCII spaces.
        line = line if line.isascii() else _ODD_SPACE.sub(lambda found: found[1] or " ", line)
        if heading := re.fullmatch(r"\*\s*(\w*)\s*(.*)", line):
            sections.append(_Section(number, heading[1].lower(), heading[2], []))
        elif line and not line.startswith(("%", "#")):
            sections[-1].rows.append((number, line))
    return sections


class _PajekReader:
    """This reader collects a network's vertices and edges, section by section."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size
        self._vertices: dict[str, dict[str, Any]] = {}
        self._vector: str | None = None
        """After `*Partition` or `*Vector`, this names the attribute whose values the next `*Vertices` lists."""
        self.edges: list[Edge] = []

    def add(self, section: _Section) -> None:
        kind = section.kind
        if kind in ("partition", "vector") and not section.rows:
            self._vector = section.title.strip('"').removesuffix(".clu").removesuffix(".vec") or kind
        elif kind == "vertices" and self._vector is not None:
            self._add_vector(section, self._vector)
        elif kind == "vertices":
            self._add_vertices(section)
        elif kind in ("arcs", "edges"):
            for start in range(0, len(section.rows), _LINES_PER_CALL):
                self.edges += self._listed_edges(section._replace(rows=section.rows[start : start + _LINES_PER_CALL]))
        elif kind in ("arcslist", "edgeslist"):
            for line, text in section.rows:
                source, *targets = (self._vertex(line, word) for word in text.split())
                self.edges += (Edge(source, target, kind == "arcslist", {"weight": 1}) for target in targets)
        elif kind == "matrix":
            self.edges += self._matrix_edges(section)
        elif kind != "network" or section.rows:
            raise self._error(section.line, f"this {shown('*' + kind)} section cannot be read; delete it")

    def nodes(self) -> list[tuple[str, dict[str, Any]]]:
        """Returns the vertices, without the positions and shapes that writers fill in alike for all."""
        for name in ("x", "y", "z", "shape"):
            if len({vertex.get(name) for vertex in self._vertices.values()}) == 1:
                for vertex in self._vertices.values():
                    vertex.pop(name, None)
        return list(self._vertices.items())

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {problem}.")

    def _vertex(self, line: int, word: str) -> str:
        if (key := word.lstrip("0")) not in self._vertices:
            count = len(self._vertices)
            raise self._error(line, f"{shown(word)} is no vertex; `*Vertices` numbers them from 1 to {count:,}")
        return key

    def _add_vertices(self, section: _Section) -> None:
        if self._vertices:
            raise self._error(section.line, "a second network starts, but a dataset is one graph; save each on its own")
        count = int(section.title.split()[0])
        if count > self._size // 2 + MOST_UNLISTED_VERTICES:
            problem = f"the file claims {count:,} vertices; the limit is {MOST_UNLISTED_VERTICES:,} that it never names"
            raise self._error(section.line, problem)
        self._vertices = {str(number): {} for number in range(1, count + 1)}
        for line, text in section.rows:
            if (parts := _VERTEX.fullmatch(text)) is None:
                raise self._error(line, f"{shown(text)} is not a vertex's number, quoted name and attributes")
            number, name, position, rest = parts.groups("")
            if vertex := self._vertices[self._vertex(line, number)]:
                raise self._error(line, f"the vertex {number} is given twice; keep one")
            vertex["name"] = name.removeprefix('"').removesuffix('"')
            vertex |= zip("xyz", position.split(), strict=False)
            if rest:
                vertex |= self._attributes(line, rest)

    def _attributes(self, line: int, text: str) -> dict[str, Any]:
        """Reads what follows a vertex's position: perhaps a shape, and then pairs of a name and a value."""
        shape = "" if text.split()[0].lower() in _SHAPES else "''"
        # The last pair comes back whole only if every name before it has its value.
        attributes = networkx.parse_pajek(["*vertices 1", f"1 v 0 0 {shape} {text} . ."]).nodes["v"]
        if attributes.pop(".", None) != ".":
            raise self._error(line, f"{shown(text.strip())} is not pairs of name and value; quote text with spaces")
        filled_in = (("id", "1"), ("x", 0.0), ("y", 0.0), ("shape", ""))
        return {
            "name_attribute" if name == "name" else name: value
            for name, value in attributes.items()
            if (name, value) not in filled_in
        }

    def _add_vector(self, section: _Section, name: str) -> None:
        if len(section.rows) != len(self._vertices):
            problem = f"{len(section.rows):,} values follow, but there are {len(self._vertices):,} vertices"
            raise self._error(section.line, problem)
        for vertex, (_, text) in zip(self._vertices.values(), section.rows, strict=True):
            vertex[f"{name}_{section.line}" if name in vertex else name] = text
        self._vector = None

    def _listed_edges(self, section: _Section) -> Iterator[Edge]:
        for line, text in section.rows:
            if not _EDGE.fullmatch(text):
                raise self._error(line, f"{shown(text)} is not two vertex numbers and perhaps a weight; correct it")
        # With its line number in front, each source is new to networkx, which then keeps the edges in order.
        graph = networkx.parse_pajek(["*vertices 0", "*arcs", *(f"{line}:{text}" for line, text in section.rows)])
        for start, target, attributes in graph.edges(data=True):
            line, source = start.split(":")
            ends = self._vertex(int(line), source), self._vertex(int(line), target)
            yield Edge(*ends, section.kind == "arcs", {"weight": 1} | attributes)

    def _matrix_edges(self, section: _Section) -> Iterator[Edge]:
        values, count = np.array(" ".join(text for _, text in section.rows).split(), float), len(self._vertices)
        if len(values) != count * count:
            raise self._error(section.line, f"the matrix has {len(values):,} values, but must be {count} by {count}")
        for cell in np.flatnonzero(values).tolist():
            yield Edge(str(cell // count + 1), str(cell % count + 1), True, {"weight": values[cell]})
