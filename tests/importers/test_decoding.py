"""A text file is read in one encoding, and a doubtful reading is never silent."""

# ruff: noqa: RUF001

import gzip
import json

import pytest

import fast_trainer as ft
from fast_trainer.importers.tables import _encoding, _text_table
from tests.helpers import all_features, named_edges, named_labels, node_ids

IDS = {"cp1251": ("Москва", "Казань"), "shift-jis": ("東京", "大阪"), "gbk": ("北京", "上海")}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_encoding, "_SCAN_CHARS", 100)
    monkeypatch.setattr(_text_table, "_BLOCK_CHARS", 100)


@pytest.mark.parametrize("encoding", IDS)
def test_another_encoding_warns_with_an_id_and_is_read_when_named(importer, cli, encoding):
    first, second = IDS[encoding]
    edges = f"# {second}\nnote,source,target\n{second},{first},{second}\n".encode(encoding)
    garbled = named_edges(importer(edges))[0][0]
    assert f"Windows-1252, as in {garbled!r}" in cli.warnings and cli.warnings.count("--encoding") == 1
    assert named_edges(importer(edges, "--encoding", encoding)) == [(first, second)]
    assert "--encoding" not in cli.warnings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_flag_and_gives_no_warning(importer, cli, encoding):
    edges = "Москва,12\r\n12,😊\r\n".encode(encoding)
    assert named_edges(importer(edges)) == [("12", "😊"), ("Москва", "12")]
    assert "--encoding" not in cli.warnings


@pytest.mark.slow
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r"])
def test_windows_1252_is_found_late_in_a_file(importer, cli, small_blocks, pack, line_end):
    edges = ("a,b\n" * 20_000 + "a,Köln €\n").replace("\n", line_end)
    assert node_ids(importer(pack(edges.encode("cp1252")))) == ["a", "b", "Köln €"]
    assert "'Köln €'" in cli.warnings


@pytest.mark.parametrize(("early", "late", "line"), [("utf-8", "cp1252", 3002), ("cp1252", "utf-8", 1)])
def test_a_file_in_two_encodings_is_refused_with_its_line(importer, small_blocks, early, late, line):
    message = importer.refuses("a,Köln\n".encode(early) + b"a,b\n" * 3000 + "b,Köln\n".encode(late))
    assert f"line {line}: " in message and "is not UTF-8" in message


def test_a_named_encoding_must_exist_and_fit(importer):
    assert "line 2: " in importer.refuses("a,b\nb,Köln\n".encode("cp1252"), "--encoding", "utf-8")
    assert "UTF-16" in importer.refuses("a,b\nb,c\n", "--encoding", "utf-16")
    assert "line 2: " in importer.refuses("a,b\nb,c\n".encode("utf-16")[:-1])
    for name in ("klingon", "base64", "idna"):
        assert "must be an encoding" in importer.refuses("1,2\n", "--encoding", name)


def test_a_named_encoding_yields_to_a_mark_and_warns_of_utf8(importer, cli):
    edges, nodes = "from,to\nМосква,x\n".encode("cp1251"), "id\nМосква\nx\n"
    assert node_ids(importer(edges, "--encoding", "cp1251", nodes=nodes.encode("utf-8-sig"))) == ["Москва", "x"]
    importer("from,to\nМосква,x\n", "--encoding", "cp1251")
    assert "looks like UTF-8" in cli.warnings


def test_every_file_of_an_import_is_decoded_alike(importer, cli):
    texts = {
        "edges": "from,to\nМосква,Казань\n",
        "nodes": "id\nМосква\nКазань\n",
        "labels": "id,label\nКазань,да\nМосква,нет\n",
        "features": json.dumps({"Казань": [0], "Москва": [1]}, ensure_ascii=False),
    }
    files = {name: text.encode("cp1251") for name, text in texts.items()}
    edges = files.pop("edges")
    importer(edges, **files)
    assert cli.warnings.count("read as Windows-1252") == 4
    dataset = importer(edges, "--encoding", "cp1251", **files)
    assert (named_labels(dataset), all_features(dataset).tolist()) == (["нет", "да"], [[0, 1], [1, 0]])


def test_an_assignment_takes_an_encoding(importer, cli, tmp_path):
    importer("from,to\nМосква,Казань\n")
    (tmp_path / "parts.csv").write_bytes("id,part\nМосква,1\nКазань,0\n".encode("cp1251"))
    command = ["partition", tmp_path / "out", "--parts", 2, "--assignment", tmp_path / "parts.csv"]
    assert "--encoding" in cli.refuses(*command, "--out", tmp_path / "cut")
    cli(*command, "--out", tmp_path / "cut", "--encoding", "cp1251")
    assert node_ids(ft.Dataset.open(tmp_path / "cut")) == ["Казань", "Москва"]
