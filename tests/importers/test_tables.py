from itertools import pairwise

import numpy as np
import pytest

from tests.helpers import all_features, named_edges, named_labels, node_ids

EDGES = "source,target\na,b\nb,c\n"


def table(header, *columns, ids="abcdefghijklmnopqrstuvwxyz"):
    return f"{header}\n" + "".join(",".join(map(str, row)) + "\n" for row in zip(ids, *columns, strict=False))


def test_ids_stay_as_written(importer):
    ids = ["007", "7", "NA", "null", "12345678901234567890"]
    edges = "".join(f"{source},{target}\n" for source, target in pairwise(ids))
    assert node_ids(importer(edges)) == node_ids(importer(edges, nodes=table("id", ids=ids))) == ids


def test_whole_number_ids_are_numbered_in_order(importer):
    assert node_ids(importer("10,2\n2,-1\n")) == ["-1", "2", "10"]


def test_a_blank_label_is_no_class(importer):
    dataset = importer(EDGES, "--label-column", -1, nodes=table("id,x,label", [1, 2, 3], [1, "", 0]))
    assert (dataset.task, named_labels(dataset), len(all_features(dataset))) == ("binary", ["1", None, "0"], 3)
    assert sorted(np.concatenate(list(dataset.splits.values()))) == [0, 2]


def test_unknown_endpoints_are_refused_dropped_or_added(importer):
    edges, nodes = EDGES + "\nc,x\ny,x\n", table("id,x,label", [1, 2, 3], "pqp")
    message = importer.refuses(edges, nodes=nodes)
    assert all(part in message for part in ("2 edge(s)", "edges.csv, line 5, 'x'", "--dangling"))
    assert named_edges(importer(edges, "--dangling", "drop", nodes=nodes)) == [("a", "b"), ("b", "c")]
    added = importer(edges, "--dangling", "add", "--label-column", "label", "--no-standardize", nodes=nodes)
    assert (sorted(node_ids(added)), added.num_edges) == (list("abcxy"), 4)
    assert (all_features(added)[:, 0].tolist(), named_labels(added)) == ([1, 2, 3, 0, 0], [*"pqp", None, None])


def test_repeated_node_rows_must_agree(cli, importer):
    def nodes(last):
        return table("id,x,note", [1, 2, 3, last], ["one thing", "and another", "a third", "differs here"], ids="abca")

    assert all_features(importer(EDGES, "--no-standardize", nodes=nodes("1.0"))).tolist() == [[1], [2], [3]]
    assert "warning" in cli.warnings
    assert "'a' is on line 2 and, with other values, on line 5" in importer.refuses(EDGES, nodes=nodes(9))


@pytest.mark.parametrize("cell", ["", "NaN", "NA", "inf"])
def test_a_feature_that_is_not_finite_is_refused_or_filled(importer, cell):
    nodes = table("id,x", [1, cell, 3])
    message = importer.refuses(EDGES, nodes=nodes)
    assert all(part in message for part in ("line 3, column 'x'", "--fill-missing"))
    filled = all_features(importer(EDGES, "--fill-missing", 2, nodes=nodes))
    assert filled[:, 0].tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])
    assert "line 2, column 1" in importer.refuses("0,1\n", features=f"1,2\n3,{cell}\n")


def test_a_feature_too_large_for_float16_is_refused(importer):
    message = importer.refuses(
        EDGES, "--no-standardize", "--feature-dtype", "float16", nodes=table("id,x", [1, 1e6, 3])
    )
    assert all(part in message for part in ("line 3, column 'x'", "--feature-dtype float32"))


def test_a_node_in_two_splits_is_refused(importer):
    nodes = table("id,part", ["train", "train", "test", "test"], ids="abca")
    assert "'a' is on line 2" in importer.refuses(EDGES, "--split-column", "part", nodes=nodes)


def test_columns_get_their_roles_and_the_roles_are_printed(importer):
    nodes = table(
        "id,n,same,flag,colour,zip,bio,Split",
        [1, 2, 3, 6],
        [5] * 4,
        ["yes", "No", "TRUE", "false"],
        ["red", "", "NA", "red"],
        [10, 20, 10, 20],
        ["likes cats", "has a dog", "reads a lot", "runs far"],
        ["train", "dev", "", "test"],
    )
    dataset = importer(EDGES + "a,a\na,b\n", "--categorical-columns", "zip", "--ignore-columns", "N", nodes=nodes)
    assert all_features(dataset).tolist() == [
        [0, 1, 0, 1, 1, 0],
        [0, 0, 0, 0, 0, 1],
        [0, 1, 1, 0, 1, 0],
        [0, 0, 0, 1, 0, 1],
    ]
    assert {name: ids.tolist() for name, ids in dataset.splits.items()} == {"train": [0], "valid": [1], "test": [3]}
    for fact in ("free text or empty: 'bio'", "booleans: 'flag'", "unused: 'n'", "1 loops, 1 repeats", "1 isolated"):
        assert fact in importer.printed


def test_values_that_differ_only_in_spelling_earn_a_warning(cli, importer):
    importer(EDGES, "--label-column", "y", nodes=table("id,c,y", ["red", "Red", "red"], ["p", "p.", "q"]))
    assert "'Red' and 'red' in the column 'c'" in cli.warnings
    assert "'p' and 'p.' in the labels" in cli.warnings


def test_what_pandas_and_r_add_to_a_table_shifts_nothing(importer):
    nodes = ",user_id,split\n0,2,train\n1,0,NA\n2,1,test\n"
    dataset = importer("0,1\n", nodes=nodes, features="0,1,2\n" + "0.5,1,2\n" * 3, labels='label\n""\n1\n0\n')
    assert (node_ids(dataset), named_labels(dataset)) == (["2", "0", "1"], [None, "1", "0"])
    assert (dataset.splits["test"].tolist(), all_features(dataset)[0].tolist()) == ([2], [0.5, 1, 2])


def test_array_labels_follow_the_rules_of_columns(importer, tmp_path):
    def labels(values, *flags):
        np.save(tmp_path / "y.npy", values)
        return importer("0,1\n", *flags, labels=tmp_path / "y.npy")

    assert labels(np.arange(30) ** 2).task == "regression"
    np.testing.assert_array_equal(labels([1.5, -999, 2.5], "--missing-label", "-999.0").y, [1.5, np.nan, 2.5])
    assert labels([0.0, 1.0, np.nan], "--positive-class", "0").y.tolist() == [1, 0, -1]


def test_a_word_among_numbers_is_not_a_category(importer):
    assert "'no' is not a number" in importer.refuses(EDGES, nodes=table("id,x", [52, "no", 61]))
    assert "line 3, column 'x': '2 kg' is not a number" in importer.refuses(EDGES, nodes=table("id,x", [1, "2 kg", 3]))


@pytest.mark.parametrize(
    ("labels", "flags", "task", "names"),
    [
        ([10, 2, 5], [], "multiclass", ("2", "5", "10")),
        (["1.0", "NaN", "0.0"], [], "binary", ("0", "1")),
        (["True", "false", "TRUE"], [], "binary", ("false", "True")),
        (["fraud", "ok", "ok", "ok"], [], "binary", ("ok", "fraud")),
        (["x", "y", "y"], ["--positive-class", "x"], "binary", ("y", "x")),
        ([1, "unknown", 2], ["--missing-label", "unknown"], "binary", ("1", "2")),
        ([0.5, "", 2], [], "regression", ("label",)),
        ([n * n for n in range(26)], [], "regression", ("label",)),
        ([1, 2, 3], ["--task", "regression"], "regression", ("label",)),
        (["x;y", "", "z"], ["--task", "multilabel"], "multilabel", ("x", "y", "z")),
    ],
)
def test_the_task_is_inferred_or_chosen(importer, labels, flags, task, names):
    dataset = importer(EDGES, "--label-column", "label", *flags, nodes=table("id,label", labels))
    assert (dataset.task, dataset._data.examples.labels.names) == (task, names)


def test_several_label_columns_may_have_gaps(importer):
    dataset = importer(EDGES, "--label-column", "p,q", nodes=table("id,p,q", [1, "", 0], ["true", "false", ""]))
    assert dataset.task == "multilabel"
    np.testing.assert_array_equal(dataset.y, [[1, 1], [np.nan, 0], [0, np.nan]])


@pytest.mark.parametrize("form", ["npy", "table", "json", "json list"])
def test_features_come_only_from_their_file(importer, tmp_path, form):
    rows = [[0, 1, 1], [0, 0, 0], [1, 0, 0]]
    np.save(tmp_path / "x.npy", np.asfortranarray(rows))
    features = {
        "npy": tmp_path / "x.npy",
        "table": "0 1 1\n0 0 0\n1 0 0\n",
        "json": '{"2": [0], "0": [2, 1, 1], "1": []}',
        "json list": "[[1, 2], [], [0]]",
    }[form]
    assert all_features(importer("0,1\n", features=features)).tolist() == rows
    assert all_features(importer("0,1\n", features=features, nodes="id,x\n0,7\n1,8\n2,9\n")).tolist() == rows


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("1,2\n3,4\n", "has 2 rows, but needs one for each of the 3 nodes"),
        ("id,x\na,1\nb,2\na,3\n", "keep one"),
        ('{"a": [1.5]}', "the id 'a' holds [1.5]"),
        ('{"a": [1000000000000]}', "from 0 to 999,999"),
        ('{"a": [0, 1, 0]}', "vectors of 0 and 1"),
        ('{"a": [[1]]}', "nested"),
        ('{"a": [1], "a": [2]}', "given twice"),
        ('{"z": [1]}', "--dangling"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": [1', "not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_feature_file_is_explained(importer, features, message):
    assert message in importer.refuses(EDGES, nodes="id\na\nb\nc\n", features=features)


@pytest.mark.parametrize("labels", ["id,target\n2,x\n0,y\n1,y\n", "2,x\n0,y\n1,y\n", "y\ny\nx\n", "label\ny\ny\nx\n"])
def test_labels_come_by_id_or_by_row(importer, labels):
    dataset = importer("0,1\n", labels=labels)
    assert (node_ids(dataset), named_labels(dataset), dataset.num_features) == (["0", "1", "2"], ["y", "y", "x"], 0)


def test_a_blank_line_among_labels_by_row_never_shifts_them(importer):
    assert "line 2: a blank line" in importer.refuses("0,1\n", labels="1\n\n0\n")
    assert named_labels(importer("0,1\n", labels="1\n\n0\n", features="5\n6\n7\n")) == ["1", None, "0"]
    assert named_labels(importer("0,1\n", labels="1\n\n0\n", features="5\n6\n")) == ["1", "0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label-column", "absent"], "no column 'absent' for --label-column; it has 'id', 'x'"),
        (["--label-column", "5"], "0 to 1"),
        (["--split-column", "x"], "no row is in train, valid or test"),
        (["--weight-column", "target"], "a column for each end"),
    ],
)
def test_a_wrong_column_is_explained(importer, flags, message):
    assert message in importer.refuses(EDGES, *flags, nodes=table("id,x", [1, 2, 3]))
