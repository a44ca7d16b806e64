"""Features and labels reach the nodes that they belong to, or the import asks or warns."""

import numpy as np
import pytest

from tests.helpers import all_features, named_labels, node_ids

EDGES = "1,2\n2,3\n"
FEATURES = {"1": [1.5], "2": [2.5], "3": [3.5]}
LABELS = {"1": "x", "2": "x", "3": "y"}


def features_by_id(dataset):
    return dict(zip(node_ids(dataset), all_features(dataset).tolist(), strict=True))


def labels_by_id(dataset):
    return dict(zip(node_ids(dataset), named_labels(dataset), strict=True))


@pytest.mark.parametrize("nodes", [{}, {"nodes": "user_id,age\n2,7\n1,7\n3,9\n"}])
@pytest.mark.parametrize("flags", [[], ["--id-column", "user_id"]])
def test_features_and_labels_are_joined_by_id(cli, importer, flags, nodes):
    files = {"features": "user_id,f\n3,3.5\n2,2.5\n1,1.5\n", "labels": "label,user_id\ny,3\nx,1\nx,2\n"}
    dataset = importer(EDGES, *flags, **files, **nodes)
    assert (features_by_id(dataset), labels_by_id(dataset), cli.warnings) == (FEATURES, LABELS, "")


@pytest.mark.parametrize(
    ("features", "flags"),
    [
        ("f,id\n3.5,3\n1.5,1\n2.5,2\n", []),
        ("f:float,:ID(User)\n3.5,3\n1.5,1\n2.5,2\n", []),
        (",f,userId\n0,3.5,3\n1,1.5,1\n2,2.5,2\n", []),
        (",f\n3,3.5\n1,1.5\n2,2.5\n", []),
        ("id,f\n3,3.5\n1,1.5\n3.0,3.50\n2,2.5\n", []),
        ("f,who\n3.5,3\n1.5,1\n2.5,2\n", ["--id-column", "who"]),
        ("3.5,3\n1.5,1\n2.5,2\n", ["--id-column", "-1"]),
    ],
)
def test_the_id_column_of_features_may_have_any_name_and_place(importer, features, flags):
    assert features_by_id(importer(EDGES, *flags, features=features)) == FEATURES


def test_a_column_of_words_among_features_holds_the_ids(importer):
    assert features_by_id(importer("a,b\n", features="1.5,b\n2.5,a\n")) == {"a": [2.5], "b": [1.5]}


def test_a_node_without_a_feature_row_earns_a_warning(cli, importer):
    assert features_by_id(importer(EDGES, features="id,f\n3,3.5\n1,1.5\n")) == FEATURES | {"2": [0]}
    assert "1 node(s) have no row" in cli.warnings


def test_a_bad_feature_is_reported_on_its_own_line(importer):
    assert "line 2, column 'f'" in importer.refuses(EDGES, features="id,f\n3,\n1,1.5\n2,2.5\n")


@pytest.mark.parametrize("features", ["2,0.5\n0,1.5\n1,2.5\n", ",a,b\n7,2,0.5\n3,0,1.5\n9,1,2.5\n"])
def test_a_column_that_may_hold_ids_earns_a_warning(cli, importer, features):
    assert all_features(importer("0,1\n", features=features)).tolist() == [[2, 0.5], [0, 1.5], [1, 2.5]]
    assert "name it id" in cli.warnings


@pytest.mark.parametrize("flags", [[], ["--dangling", "add"], ["--dangling", "drop"]])
@pytest.mark.parametrize("file", [{"labels": "x\nx\ny\n"}, {"features": "1.5\n2.5\n3.5\n"}])
def test_rows_that_start_at_another_id_are_asked_about(importer, file, flags):
    message = importer.refuses(EDGES, *flags, **file)
    assert "--first-id 1" in message
    assert "--dangling" not in message


def test_the_first_id_places_the_rows(cli, importer):
    dataset = importer(EDGES, "--first-id", 1, labels="x\nx\ny\n", features="1.5\n2.5\n3.5\n")
    assert (features_by_id(dataset), labels_by_id(dataset), cli.warnings) == (FEATURES, LABELS, "")


def test_an_unused_id_0_earns_a_warning(cli, importer):
    assert labels_by_id(importer(EDGES, labels="z\nx\nx\ny\n")) == LABELS | {"0": "z"}
    assert "--first-id" in cli.warnings
    assert labels_by_id(importer(EDGES, "--first-id", 0, labels="z\nx\nx\ny\n")) == LABELS | {"0": "z"}
    assert cli.warnings == ""


@pytest.mark.parametrize("form", ["table", "array"])
def test_rows_follow_an_unsorted_node_table_unless_a_first_id_is_given(cli, importer, tmp_path, form):
    np.save(tmp_path / "x.npy", [[1.5], [2.5], [3.5]])
    features = tmp_path / "x.npy" if form == "array" else "1.5\n2.5\n3.5\n"
    files = {"nodes": "id\n3\n1\n2\n", "features": features, "labels": "x\nx\ny\n"}
    assert features_by_id(importer(EDGES, **files))["3"] == [1.5]
    assert "--first-id 1" in cli.warnings
    dataset = importer(EDGES, "--first-id", 1, **files)
    assert (features_by_id(dataset), labels_by_id(dataset), cli.warnings) == (FEATURES, LABELS, "")


@pytest.mark.parametrize(
    ("edges", "nodes", "cure"),
    [
        (EDGES, "id,new_id\n3,1\n70,2\n80,3\n", "--id-column 'new_id'"),
        ("from,to\nANN,bob\n", "id\nann\nbob\n", "the nodes have 'ann'"),
        (EDGES, "id\na\nb\n", "none of the ids"),
    ],
)
def test_misread_ids_are_not_called_dangling(cli, importer, edges, nodes, cure):
    message = importer.refuses(edges, nodes=nodes)
    assert cure in message
    assert "--dangling" not in message
    importer(edges, "--dangling", "add", nodes=nodes)
    assert cure in cli.warnings


def test_two_columns_with_the_same_ids_earn_a_warning(cli, importer):
    importer(EDGES, nodes="rank,user_id\n1,3\n2,1\n3,2\n")
    assert "--id-column" in cli.warnings


def test_labels_of_other_nodes_than_the_edges_have_earn_a_warning(cli, importer):
    importer(EDGES, labels="id,label\nu1,x\nu2,y\n")
    assert "no edge" in cli.warnings


def test_the_row_counter_of_labels_is_no_id_of_named_nodes(importer):
    dataset = importer("a,b\n", nodes="id\nc\nb\na\n", labels=",label\n0,x\n1,x\n2,y\n")
    assert labels_by_id(dataset) == {"c": "x", "b": "x", "a": "y"}


@pytest.mark.parametrize("option", ["nodes", "features", "labels"])
def test_a_file_option_given_twice_is_refused(importer, option):
    assert f"--{option} is given twice" in importer.refuses(EDGES, f"--{option}", "other.csv", **{option: "id\n1\n"})


@pytest.mark.parametrize("header", ["id", "user_id,age", "name,age", "name:ID,:LABEL"])
def test_a_header_alone_makes_no_node(importer, header):
    assert "has no rows" in importer.refuses(EDGES, "--dangling", "add", nodes=f"{header}\n")


@pytest.mark.parametrize(
    "labels",
    [
        "label,id\ny,3\nx,1\nx,2\n",
        "id,label,Remarks\n3,y,checked twice\n1,x,\n2,x,new\n",
        "Remarks,Class,ID\n,y,3\n,x,1\n,x,2\n",
        ":LABEL,:ID\ny,3\nx,1\nx,2\n",
    ],
)
def test_labels_are_read_among_other_columns(cli, importer, labels):
    assert (labels_by_id(importer(EDGES, labels=labels)), cli.warnings) == (LABELS, "")


def test_an_unclear_label_column_is_asked_about(cli, importer):
    labels = "id,kind,Remarks\n3,y,old\n1,x,\n2,x,new\n"
    assert "--label-column" in importer.refuses(EDGES, labels=labels)
    assert labels_by_id(importer(EDGES, "--label-column", "kind", labels=labels)) == LABELS
    importer(EDGES, labels="id,label,year\n3,1,2001\n1,0,2001\n2,0,2003\n")
    assert "--label-column" in cli.warnings


def test_targets_that_do_not_repeat_are_not_taken_for_ids(importer):
    dataset = importer(EDGES, "--task", "regression", labels="price,user_id\n30,3\n10,1\n20,2\n")
    assert (node_ids(dataset), dataset.y.tolist()) == (["1", "2", "3"], [10, 20, 30])


@pytest.mark.parametrize("word", ["unknown", "?", "n.d."])
def test_a_class_that_may_mean_no_label_earns_a_warning(cli, importer, word):
    labels = f"id,class\n1,1\n2,2\n3,{word}\n4,{word}\n5,{word}\n"
    assert named_labels(importer(EDGES, labels=labels)) == ["1", "2", word, word, word]
    assert f"--missing-label '{word}'" in cli.warnings
    assert named_labels(importer(EDGES, "--missing-label", word, labels=labels)) == ["1", "2", None, None, None]
    assert cli.warnings == ""


def test_the_columns_of_an_elliptic2_folder_may_come_in_any_order(importer, tmp_path):
    def fingerprint(name, change):
        files = {
            "background_nodes.csv": "clId,feat#1\n3,1\n1,2\n2,3",
            "background_edges.csv": "clId1,clId2,txId\n1,2,7\n3,2,8",
            "nodes.csv": "clId,ccId\n2,1\n3,2\n1,1",
            "connected_components.csv": "ccId,ccLabel\n1,suspicious\n2,licit",
        }
        (tmp_path / name).mkdir()
        for file, text in files.items():
            rows = (change(i, line.split(",")) for i, line in enumerate(text.splitlines()))
            (tmp_path / name / file).write_text("".join(",".join(row) + "\n" for row in rows))
        return importer(tmp_path / name)._fingerprint

    plain = fingerprint("plain", lambda i, row: row)
    assert fingerprint("reversed", lambda i, row: row[::-1]) == plain
    assert fingerprint("indexed", lambda i, row: [str(i - 1) if i else "", *row]) == plain


@pytest.mark.parametrize("other", ["ZOË", "Zoe\u0308", "Zoë.", "\uff3aoë"])
def test_two_spellings_of_an_id_stay_apart_with_a_warning(cli, importer, other):
    dataset = importer("source,target\nZoë,Bo\nBo,Cy\n", labels=f"id,label\n{other},x\nBo,y\nCy,y\n")
    assert labels_by_id(dataset) == {other: "x", "Bo": "y", "Cy": "y", "Zoë": None}
    assert "in the ids count as different values" in cli.warnings


@pytest.mark.parametrize("kind", ["features", "labels", "nodes"])
def test_a_last_row_of_totals_earns_a_warning(cli, importer, kind):
    importer(EDGES, **{kind: "id,value\n1,1.5\n2,2.5\n3,3.5\nTotal,7.5\n"})
    assert "line 5: 'Total' counts as a node" in cli.warnings


def test_a_json_file_with_a_comment_is_refused_as_json(cli, tmp_path):
    edges, features = tmp_path / "edges.csv", tmp_path / "features.json"
    edges.write_text(EDGES)
    features.write_text('// Saved by hand.\n{"1": [0], "2": [1], "3": [2]}')
    assert "is not JSON" in cli.refuses("import", edges, "--features", features, "--out", tmp_path / "data")
