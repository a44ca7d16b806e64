"""A sheet gives the same dataset as the same table in CSV."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from fast_trainer.importers.tables import _workbook_table
from tests.helpers import all_features, named_edges, named_labels, node_ids

EDGES = [["source", "target", "weight"], [12, 7.0, 0.5], [7, "007", 1.25], ["007", 123456789012345, 2]]
MARCH, MAY = datetime.date(2024, 3, 1), datetime.datetime(2024, 5, 2, 10, 30)
NODES = [
    ["id", "size", "town", "since", "active", "label"],
    [12, 1.5, "Köln, Rhein", MARCH, True, "a"],
    [7, None, "Москва", MAY, False, "b"],
    ["007", -4, "Köln, Rhein", MARCH, True, None],
    [123456789012345, 1e-7, "Москва", MAY, True, "a"],
]
EDGES_CSV = "source,target,weight\n12,7,0.5\n7,007,1.25\n007,123456789012345,2\n"
NODES_CSV = """id,size,town,since,active,label
12,1.5,"Köln, Rhein",2024-03-01,True,a
7,,Москва,2024-05-02 10:30:00,False,b
007,-4,"Köln, Rhein",2024-03-01,True,
123456789012345,0.0000001,Москва,2024-05-02 10:30:00,True,a
"""
FLAGS = ("--label-column", "label", "--weight-column", "weight", "--fill-missing", "0")


def xlsx(hidden=(), **sheets):
    workbook, sink = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(sink)
    return sink.getvalue()


def packed(parts):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as package:
        for name, content in parts.items():
            package.writestr(name, content)
    return sink.getvalue()


def with_sheet_xml(workbook, change):
    with zipfile.ZipFile(io.BytesIO(workbook)) as package:
        parts = {name: package.read(name) for name in package.namelist()}
    return packed(parts | {"xl/worksheets/sheet2.xml": change(parts["xl/worksheets/sheet2.xml"])})


def ods(rows, repeats=1):
    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        repeated = f'table:number-columns-repeated="{min(repeats, 1000)}"'
        return f'<table:table-cell {repeated} office:value-type="float" office:value="{value}"/>'

    row_tag = f'<table:table-row table:number-rows-repeated="{repeats}">'
    body = "".join(f"{row_tag}{''.join(map(cell, row))}</table:table-row>" for row in rows)
    return packed(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<office:spreadsheet><table:table table:name="A">{body}</table:table></office:spreadsheet>',
        }
    )


SHAPES = {
    "plain": lambda rows: rows,
    "title": lambda rows: [["Export of March"], [], *rows],
    "offset": lambda rows: [[], *([None, *row] for row in rows)],
    "offset below a title": lambda rows: [["Export of March"], [], *([None, *row] for row in rows)],
    "blank rows": lambda rows: [*rows[:2], [], *rows[2:]],
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_sheets_named_for_edges_and_nodes_equal_their_csv(importer, shape):
    expected = importer(EDGES_CSV, *FLAGS, nodes=NODES_CSV)._fingerprint
    workbook = xlsx(Notes=[["Read me"]], Nodes=shape(NODES), Edges=shape(EDGES))
    dataset = importer(workbook, *FLAGS, nodes=workbook)
    assert (node_ids(dataset), dataset._fingerprint) == (["12", "7", "007", "123456789012345"], expected)
    assert "sheet 'Edges'" in importer.printed


def test_an_opendocument_sheet_equals_its_csv(importer):
    assert importer(ods(EDGES))._fingerprint == importer(EDGES_CSV)._fingerprint


@pytest.mark.parametrize("flags", [(), ("--decimal", ","), ("--delimiter", ";", "--encoding", "gbk")])
def test_features_and_labels_come_from_sheets(importer, flags):
    workbook = xlsx(features=[[0.5, 2.101], [1, 3]], labels=[["id", "label"], [1, "é"], [0, "b"]])
    dataset = importer(xlsx(one=[[0, 1]]), *flags, features=workbook, labels=workbook)
    assert all_features(dataset).ravel().tolist() == pytest.approx([0.5, 2.101, 1, 3])
    assert named_labels(dataset) == ["b", "é"]


def test_several_sheets_are_asked_about(importer):
    workbook = xlsx(May=[[1, 2]], June=[[3, 4]])
    assert "'May', 'June'; choose the edges' with --sheet" in importer.refuses(workbook)
    assert named_edges(importer(workbook, "--sheet", "june")) == [("3", "4")]
    assert "no sheet 'July'" in importer.refuses(workbook, "--sheet", "July")
    assert "the name 'nodes'" in importer.refuses(workbook, "--sheet", "May", nodes=workbook)
    assert named_edges(importer(xlsx(hidden=["May"], May=[[1, 2]], June=[[3, 4]]))) == [("3", "4")]
    assert "no rows" in importer.refuses(xlsx())
    assert "--sheet goes only with" in importer.refuses("1,2\n", "--sheet", "May")


def test_a_message_names_the_row_of_the_sheet(importer):
    rows = [[], ["from", "to", "note"], ["a,\nb", "c", "one\ntwo\r\nthree"], ["c", None, "x\ny"], ["d", "e", ""]]
    assert "row 4, column 'to': the id is empty" in importer.refuses(xlsx(one=rows))


def test_xml_entities_are_refused(importer):
    doctype = b'<!DOCTYPE worksheet [<!ENTITY e "expanded">]>'
    workbook = with_sheet_xml(xlsx(one=EDGES), lambda xml: doctype + xml.replace(b"<v>12</v>", b"<v>&e;</v>"))
    assert "XML entities" in importer.refuses(workbook)


@pytest.mark.parametrize("limit", ["MAX_WORKBOOK_BYTES", "MAX_UNPACKED_BYTES", "MAX_SHEET_CELLS"])
def test_a_workbook_past_a_limit_is_refused(importer, monkeypatch, limit):
    monkeypatch.setattr(_workbook_table, limit, 5)
    for workbook in (xlsx(one=EDGES), ods(EDGES)):
        assert "the limit" in importer.refuses(workbook)


def test_a_small_file_that_spans_a_huge_sheet_is_refused(importer):
    workbook = with_sheet_xml(xlsx(one=EDGES), lambda xml: xml.replace(b'r="C4"', b'r="XFD1048576"'))
    assert "stray cells" in importer.refuses(workbook)
    assert "save it as CSV" in importer.refuses(ods([[1]], repeats=1_000_000))


def test_a_damaged_workbook_is_refused(importer):
    workbook = xlsx(one=EDGES)
    for damaged in (workbook[:-50], with_sheet_xml(workbook, lambda xml: xml[:-90]), b"\xd0\xcf\x11\xe0" + bytes(600)):
        assert "save it as CSV" in importer.refuses(damaged)


def test_a_sheet_of_prose_is_passed_over(importer):
    edges, nodes = xlsx(one=[["Edges of May"]], two=[[1, 2]]), xlsx(ReadMe=[["By", "me"]], two=[["id"], [2], [1]])
    assert node_ids(importer(edges, nodes=nodes)) == ["2", "1"]
