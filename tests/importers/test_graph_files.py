"""Matrix Market, GraphML, GML, Pajek and MATLAB files."""

import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from fast_trainer.importers.graph_files import _formats, _matlab
from tests.helpers import all_features, named_edges, named_labels, node_ids, stored_edges


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def pairs(dataset):
    return " ".join(source + target for source, target in named_edges(dataset))


def weights(dataset):
    ids = node_ids(dataset)
    edges = zip(stored_edges(dataset), dataset._data.graph.weights.tolist(), strict=True)
    return {ids[source] + ids[target]: weight for (source, target), weight in edges}


def mtx(kind, body):
    return f"%%MatrixMarket matrix {kind}\n% a comment\n{body}"


GENERAL = mtx("coordinate real general", "4 4 2\n1 2 -0.5\n3 1 +2e0\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("graph.mtx", GENERAL),
        ("graph.txt", GENERAL.replace("\n", "\r\n").rstrip()),
        ("graph.mtx", GENERAL[1:]),
        ("graph.mtx", GENERAL.encode("utf-16")),
        ("graph", gzip.compress(GENERAL.encode(), mtime=0)),
    ],
    ids=["plain", "misnamed", "one per cent sign", "utf-16", "gzip"],
)
def test_matrix_market_values_are_weights_only_on_request(importer, file, name, content):
    dataset = importer(file(name, content))
    assert (node_ids(dataset), pairs(dataset), dataset._data.graph.weights) == (list("1234"), "12 31", None)
    assert "(Matrix Market)" in importer.printed and "parquet" not in importer.printed.lower()
    for column in ("value", "weight", "2"):
        assert weights(importer(file(name, content), "--weight-column", column)) == {"12": -0.5, "31": 2}


@pytest.mark.parametrize(
    ("kind", "body", "wanted"),
    [
        ("coordinate integer symmetric", "2 2 2\n2 1 3\n2 2 4\n", {"12": 3, "21": 3, "22": 4}),
        ("array real symmetric", "2 2\n0\n3\n4\n", {"12": 3, "21": 3, "22": 4}),
        ("coordinate real skew-symmetric", "2 2 1\n2 1 3\n", {"12": -3, "21": 3}),
        ("array real general", "2 2\n0\n3\n0\n0\n", {"21": 3}),
    ],
)
def test_a_matrix_gets_the_half_that_its_file_implies(importer, file, kind, body, wanted):
    path = file("graph.mtx", mtx(kind, body))
    assert weights(importer(path, "--weight-column", "value")) == wanted
    if " symmetric" in kind:
        assert weights(importer(path, "--weight-column", "value", "--undirected")) == wanted


def test_other_files_join_a_matrix_by_its_own_numbers(importer, file):
    path = file("graph.mtx", GENERAL)
    from_one, from_zero = "id,label\n4,d\n2,b\n1,a\n3,c\n", "id,label\n3,d\n1,b\n0,a\n2,c\n"
    assert named_labels(importer(path, labels=from_one)) == list("abcd")
    assert "--first-id 0" in importer.refuses(path, labels=from_zero)
    assert "--first-id 0" in importer.refuses(path, "--label-column", "label", nodes=from_zero)
    assert "--first-id 0" in importer.refuses(path, "--dangling", "add", labels=from_zero)
    dataset = importer(path, "--first-id", 0, labels=from_zero)
    assert (pairs(dataset), named_labels(dataset)) == ("01 20", list("abcd"))


def graphml(body, keys="", default="directed", head=""):
    return (
        f'<?xml version="1.0"?>{head}\n<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{keys}\n'
        f'<graph edgedefault="{default}">{body}</graph></graphml>'
    )


NODES = '<node id="a"/><node id="b"/><node id="c"/>'
EDGES = '<edge id="e" source="a" target="b"/><edge id="e" source="a" target="b"/>'
GML_NODES = 'node [ id 7 label "a" ] node [ id 8 label "b" ] node [ id 9 label "c" ]'
GML_EDGES = "edge [ source 7 target 8 ] edge [ source 7 target 8 ]"
VERTICES = '*Vertices 3\n1 "a"\n2 "b"\n3 "c"\n'


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (graphml(NODES + EDGES), "ab ab"),
        (graphml(NODES + EDGES, default="undirected"), "ab ba"),
        (graphml(NODES + EDGES + '<edge source="b" target="c" directed="false"/>'), "ab ab bc cb"),
        (graphml('<node id="a"><graph><node id="b"/><node id="c"/></graph></node>' + EDGES), "ab ab"),
        (f'<graphml><graph edgedefault="directed">{NODES}{EDGES}</graph></graphml>', "ab ab"),
        (f'Creator "me"\ngraph\n[ directed 1 {GML_NODES} {GML_EDGES} ]', "ab ab"),
        (f'# a 3" comment\ngraph [ {GML_NODES} {GML_EDGES} ]', "ab ba"),
        (f"% a comment\n*Network n\n{VERTICES}*Arcs\n1 2\n% 2 3\n1 2 4\n*Edges\n", "ab ab"),
        (f"{VERTICES}*Arcs\n*Edges\n1 2\n", "ab ba"),
        (f"{VERTICES}*Edges\n2 3\n*Arcs\n1 2\n", "ab bc cb"),
        (f"{VERTICES}*Arcslist\n1 2 3\n", "ab ac"),
        (f"{VERTICES}*Matrix\n0 0.5 0\n0 0 0\n1 0 0\n", "ab ca"),
    ],
)
def test_a_file_keeps_its_ids_directions_parallel_edges_and_isolated_nodes(importer, file, content, wanted):
    for path in (file("graph.txt", content), file("graph.gz", gzip.compress(content.encode()))):
        dataset = importer(path)
        assert (node_ids(dataset), pairs(dataset)) == (list("abc"), wanted)


def test_graphml_attributes_and_their_defaults_are_columns(importer, file):
    keys = (
        '<key id="0" for="node" attr.name="age" attr.type="int"><default>5</default></key>'
        '<key id="1" for="node" attr.name="kind" attr.type="string"/>'
        '<key id="2" for="node" attr.name="part" attr.type="string"/>'
        '<key id="3" for="all" attr.name="w" attr.type="double"><default>2</default></key>'
    )
    body = (
        '<node id="007"><data key="0">1</data><data key="1">x</data><data key="2">test</data></node>'
        '<node id="7"><data key="1">y</data><data key="2">train</data></node>'
        '<edge source="7" target="007"/><edge source="007" target="7"><data key="3">0.5</data></edge>'
    )
    path = file("graph.graphml", graphml(body, keys))
    flags = ["--label-column", "kind", "--split-column", "part", "--weight-column", "w", "--no-standardize"]
    dataset = importer(path, *flags)
    assert (all_features(dataset).tolist(), named_labels(dataset)) == ([[1, 2], [5, 2]], ["x", "y"])
    assert (weights(dataset), dataset.splits["train"].tolist()) == ({"7007": 2, "0077": 0.5}, [1])
    assert pairs(importer(path, "--id-column", "kind")) == "xy yx"
    assert f"{path} has no column 'colour'" in importer.refuses(path, "--label-column", "colour")
    assert f"{path}, node number 1, column 'kind'" in importer.refuses(path, *flags, "--task", "regression")


def test_gml_ids_are_its_labels_only_where_those_tell_the_nodes_apart(importer, file):
    path = file("graph.gml", f"graph [ directed 1 {GML_NODES} {GML_EDGES} ]")
    assert pairs(importer(path, "--id-column", "id")) == "78 78"
    dataset = importer(path, "--label-column", "label")
    assert (node_ids(dataset), named_labels(dataset)) == (list("789"), list("abc"))
    assert node_ids(importer(file("graph.gml", path.read_text().replace('"c"', '"a"')))) == list("789")


def test_gml_numbers_and_vectors_keep_their_values(importer, file):
    text = 'graph [ node [ id 0 v 25e-2 v 3 graphics [ x 1 ] ]\nnode [ id 1 v 1.5E+1 v -1e1 t "Москва 1e5" ] ]'
    dataset = importer(file("graph.gml", text), "--no-standardize", "--label-column", "t")
    assert (all_features(dataset).tolist(), named_labels(dataset)) == ([[0.25, 3], [15, -10]], [None, "Москва 1e5"])


def test_pajek_vertices_may_share_a_name_or_have_no_line(importer, file):
    assert pairs(importer(file("graph.net", "*Vertices 3\n*Arcs\n1 3\n"))) == "13"
    text = '*Vertices 2\n2 "a" 0.5 1 age 3\n1 "a" 0.25 2 box age 4\n*Arcs\n2 1\n1 2 0.5 c Blue\n'
    text += "*Partition kind.clu\n*Vertices 2\n8\n9\n"
    flags = [
        "--label-column",
        "kind",
        "--weight-column",
        "weight",
        "--no-standardize",
        "--ignore-columns",
        "name,shape",
    ]
    dataset = importer(file("graph.paj", text), *flags)
    assert (weights(dataset), named_labels(dataset)) == ({"21": 1, "12": 0.5}, ["8", "9"])
    assert all_features(dataset).tolist() == [[0.25, 2, 4], [0.5, 1, 3]]


def mat(variables, **options):
    content = io.BytesIO()
    scipy.io.savemat(content, variables, **options)
    return content.getvalue()


A = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 0]])
X = [[1, 0], [0, 2], [3, 0]]
sparse = scipy.sparse.csc_matrix


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"Network": sparse(A), "Attributes": sparse(X), "Label": [[2], [1], [2]]}, {"do_compression": True}),
        ({"network": A, "features": np.transpose(X), "group": sparse([[0, 1], [1, 0], [0, 1]])}, {}),
        ({"Problem": {"name": "text", "A": sparse(A)}, "X": X, "gnd": [2, 1, 2]}, {}),
        ({"mine": sparse(A * 1.0), "X": X, "label": [2, 1, 2]}, {"format": "4"}),
    ],
)
def test_matlab_variables_are_found_by_their_usual_names(importer, file, variables, options):
    dataset = importer(file("graph.mat", mat(variables, **options)), "--weight-column", "value")
    assert (weights(dataset), all_features(dataset).tolist()) == ({"12": 2, "31": 3}, X)
    assert named_labels(dataset) == ["2", "1", "2"]


def test_matlab_groups_that_overlap_are_several_labels(importer, file):
    groups = [[1, 1], [0, 1], [1, 0]]
    dataset = importer(file("graph.mat", mat({"network": sparse(A), "group": sparse(groups)})))
    assert (dataset.task, dataset.y.tolist()) == ("multilabel", groups)


def test_facebook_codes_are_categories_and_zero_is_unknown(importer, file):
    info = np.zeros((3, 7), np.uint16)
    info[:, 1], info[:, 5] = [2, 0, 1], [2008, 2009, 0]
    dataset = importer(file("school.mat", mat({"A": sparse(A + A.T), "local_info": info})), "--label-column", "gender")
    assert (pairs(dataset), named_labels(dataset)) == ("12 13 21 31", ["2", None, "1"])
    assert all_features(dataset).tolist() == [[1, 0], [0, 1], [0, 0]]


def test_sheet_chooses_among_matlab_variables(importer, file):
    path = file("graph.mat", mat({"one": A, "other": A.T}))
    assert "--sheet. It has 'one' (3 by 3), 'other' (3 by 3)" in importer.refuses(path)
    assert pairs(importer(path, "--sheet", "other")) == "13 21"


REFUSALS = [
    ("g.mtx", mtx("coordinate pattern general", "2 3 1\n1 3\n"), "2 by 3, but an adjacency matrix must be square"),
    ("g.mtx", mtx("coordinate pattern general", "2000000000 2000000000 1\n1 3\n"), "claims 2,000,000,000 nodes"),
    ("g.mtx", mtx("coordinate pattern general", "9 9 90000000\n1 3\n"), "too short"),
    ("g.mtx", mtx("array real general", "90000 90000\n1\n"), "the limit for Matrix Market"),
    ("g.mtx", mtx("coordinate pattern general", "3 3 2\n1 3\n"), "Truncated"),
    ("g.mtx", mtx("coordinate pattern general", "3 3 1\n0 2\n"), "Line 4"),
    ("g.mtx", mtx("coordinate real general", "3 3 1\n1 2 2,5\n"), "line 4: '1 2 2,5'"),
    ("g.mtx", "3 3 1\n1 2 1\n", "must start with"),
    ("g.xml", graphml('<node id="&e;"/>', head='<!DOCTYPE graphml [<!ENTITY e "a">]>'), "XML entities"),
    ("g.graphml", graphml(NODES)[:-5], "could not be read as GraphML"),
    ("g.graphml", graphml(NODES + "</graph><graph>"), "holds 2 graphs"),
    ("g.graphml", graphml(NODES + "<hyperedge/>"), "hyperedges"),
    ("g.graphml", graphml(NODES + '<edge source="a" target="z"/>'), "edge number 1, 'z'"),
    ("g.gml", f"graph [ {GML_NODES} edge [ source 7 target 1 ] ]", "an edge at '1', but no such node"),
    ("g.gml", "graph [ " + "a [ " * 5000, "could not be read as GML"),
    ("g.net", "*Vertices 2000000000\n", "claims 2,000,000,000 vertices"),
    ("g.net", f"{VERTICES}*Arcs\n0 1\n", "line 6: '0' is no vertex"),
    ("g.net", f"{VERTICES}*Arcs\n1 2 2,5\n", "line 6: '1 2 2,5'"),
    ("g.net", "*Vertices 1\n1 New York\n", "quote text with spaces"),
    ("g.net", VERTICES * 2, "a second network"),
    ("g.mat", b"MATLAB 7.3 MAT-file".ljust(600), "v7.3"),
    ("g.mat", mat({"A": A})[:-9], "truncated"),
    ("g.mat", mat({"A": X}), "3 by 2, but an adjacency matrix must be square"),
    ("g.mat", mat({"A": A, "Label": [1, 2]}), "a row for each of the 3 nodes"),
    ("g.mat", mat({"A": A, "X": np.multiply(X, np.nan)}), "g.mat: X, row 0"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_bad_graph_file_is_explained(importer, file, name, content, message):
    refusal = importer.refuses(file(name, content))
    assert message in refusal and name in refusal and "scratch" not in refusal


def test_limits_apply_to_the_unpacked_size(importer, file, monkeypatch):
    monkeypatch.setattr(_formats, "FORMATS", [form._replace(max_bytes=1 << 20) for form in _formats.FORMATS])
    monkeypatch.setattr(_matlab, "MAX_BYTES", 1 << 20)
    for start in (GENERAL, graphml(NODES), f"graph [ {GML_NODES} ]", VERTICES):
        assert "over 1 MB" in importer.refuses(file("graph.gz", gzip.compress(start.encode() + b"\n" * (1 << 20))))
    assert "over 1 MB" in importer.refuses(file("graph.mat", mat({"A": np.eye(400)}, do_compression=True)))


@pytest.mark.parametrize("name", ["edges.mtx", "edges.net", "edges.gml", "edges.mat", "edges.graphml"])
def test_an_edge_table_stays_one_whatever_its_name(importer, file, name):
    assert pairs(importer(file(name, "1 2\n2 3\n"))) == "12 23"


def test_pajek_words_may_be_parted_by_no_break_spaces(importer, file):
    text = '*Vertices 2\n1 "a\xa0b" 0 0 box\xa0 kind\xa0 x\n2 c 0 0 box kind\xa0y\n*Arcs\n1\xa02\n'
    dataset = importer(file("graph.net", text), "--label-column", "kind")
    assert (dataset.ids_of([0, 1]), named_labels(dataset), dataset.num_edges) == (["a\xa0b", "c"], ["x", "y"], 1)
