"""The ends of the edges are the right columns, or the import asks or warns."""

from itertools import permutations

import pytest

from tests.helpers import all_features, named_edges, named_labels, node_ids

TRIPLES = [("a", "likes", "b"), ("b", "likes", "c"), ("c", "knows", "d")]
EDGES = [(head, tail) for head, _, tail in TRIPLES]


@pytest.mark.parametrize(
    "header",
    [
        "head,relation,tail",
        "Subject,Predicate,Object",
        "head_id,relation_id,tail_id",
        "h,r,t",
        "node1,relation,node2",
        ":START_ID,:TYPE,:END_ID",
        "who:START_ID(Person),:TYPE,whom:END_ID(Person)",
    ],
)
def test_named_ends_are_found_in_any_order(cli, importer, header):
    for order in permutations(range(3)):
        text = "".join(",".join(row[i] for i in order) + "\n" for row in [header.split(","), *TRIPLES])
        assert (named_edges(importer(text)), cli.warnings) == (EDGES, "")


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("id,node1,node2\n0,5,6\n1,6,7\n", [("5", "6"), ("6", "7")]),
        (":END_ID,:START_ID\n1,2\n", [("2", "1")]),
        ("node1,node2\nnode2,node3\n", [("node1", "node2"), ("node2", "node3")]),
        ("u,v,start,end\n5,6,100,200\n5,7,150,300\n", [("5", "6"), ("5", "7")]),
        ("u,v,weight\n0,1,5\n1,2,3\n2,3,1\n", [("0", "1"), ("1", "2"), ("2", "3")]),
        ("0,1,0.5\n1,2,0.3\n2,3,1\n", [("0", "1"), ("1", "2"), ("2", "3")]),
    ],
)
def test_plain_ends_get_no_warning(cli, importer, text, edges):
    assert (named_edges(importer(text)), cli.warnings) == (edges, "")


@pytest.mark.parametrize("header", ["id,u,v\n", "edge_id,u,v\n", ""])
def test_a_row_number_is_asked_about(importer, header):
    text = header + "1,5,6\n0,6,7\n2,7,5\n"
    assert "--source-column and --target-column" in importer.refuses(text)
    assert "row number" in importer.refuses(text, "--source-column", 1)
    assert named_edges(importer(text, "--source-column", 1, "--target-column", 2)) == [*zip("567", "675", strict=True)]


@pytest.mark.parametrize(
    ("text", "first_edge"),
    [
        ("tail,head\n1,2\n", ("1", "2")),
        ("id,boss,name\n1,2,Ann\n2,3,Bob\n3,3,Cy\n", ("1", "2")),
        ("0,1,2\n1,2,7\n2,0,1\n", ("0", "1")),
        ("1\t_hypernym\t2\n2\t_hypernym\t7\n2\t_hypernym\t8\n", ("1", "_hypernym")),
    ],
)
def test_doubtful_ends_are_kept_with_a_warning(cli, importer, text, first_edge):
    assert named_edges(importer(text))[0] == first_edge
    assert "--source-column" in cli.warnings


def test_choosing_the_source_keeps_the_named_target(importer):
    assert named_edges(importer("source,target,via\na,b,c\n", "--source-column", "via")) == [("c", "b")]


@pytest.mark.parametrize("header", ["userId,movieId", "user,item", "shop_id,city_id", ":START_ID(A),:END_ID(B)"])
def test_ids_shared_by_different_things_earn_a_warning(cli, importer, header):
    assert importer(f"{header}\n1,1\n1,2\n2,3\n").num_nodes == 3
    assert "2 id(s)" in cli.warnings and "--source-type" in cli.warnings
    assert (importer(f"{header}\n1,m1\n1,m2\n2,m3\n").num_nodes, cli.warnings) == (5, "")


@pytest.mark.parametrize("header", ["user_id,friend_id", "payerId,payeeId", "id_1,id_2", "citing,cited", "user1,user2"])
def test_two_roles_of_one_thing_earn_no_warning(cli, importer, header):
    importer(f"{header}\n1,2\n2,3\n")
    assert cli.warnings == ""


def test_a_neo4j_node_table(importer):
    nodes = "age:int,:LABEL,name:ID(Person),old:IGNORE,split:string\n30,A,b,1,train\n20,B,a,2,test\n"
    edges = ":START_ID(Person),:END_ID(Person)\na,b\n"
    dataset = importer(edges, "--label-column", ":LABEL", "--no-standardize", nodes=nodes)
    assert (node_ids(dataset), named_labels(dataset)) == (["b", "a"], ["A", "B"])
    assert (all_features(dataset).tolist(), dataset.splits["test"].tolist()) == ([[30], [20]], [1])
    assert named_labels(importer(edges, "--label-column", "age", nodes=nodes)) == ["30", "20"]
