"""Times, splits by time, what statistics may see, and new tables read with `--like`."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fast_trainer.data._outline import outline_of
from fast_trainer.data._time_order import _order_by
from fast_trainer.data._times import NO_TIME
from fast_trainer.importers.tables import _text_table
from tests.importers.schema_files import edges, ids, rows, splits

EVENTS = "nodes: {user: {}}\nedges: {sends: {file: events.csv, source: user, target: user, time_column: at, %s}}\n"
SHOP = """
nodes:
  user: {}
  item: {}
  order: {file: orders.csv, time_column: at, keys: {user: user}}
edges:
  acts: {file: acts.csv, source: user, target: item, time_column: at, relation_column: how}
  similar: {file: similar.csv, source: item, target: item, source_column: a, target_column: b}
examples: {nodes: user, file: task.csv, time_column: at, label_column: label}
split_times: [20, 30]
"""


def events(*times):
    return " / ".join(["src;dst;at", *(f"a;b;{time}" for time in times)])


def read_times(data):
    return [time for _, _, time in edges(data, "sends")]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["1700000060", "1700000000", "-5"], None),
        (["1700000000.000001", "1700000000.25", "-0.5"], None),
        (["1700000000000000001", "1700000000000000002"], None),
        (["1700000000,5", "+3", "1.7e9", ",5"], ["1700000000.5", "3", "1700000000", "0.5"]),
        (["1950-05-13", "1600-01-01T00:00:00.000001", "2024-02-29T23:59:59.500000"], None),
        (["2020-01-01T02:00:00+02:00", "2020-01-01 00:00:00 UTC", "2019-12-31 19:00:00-05"], ["2020-01-01"] * 3),
        (["2020-01-01 02:00 +0200", "2020-01-01T00:00:00.000000000Z", "2020/1/1"], ["2020-01-01"] * 3),
        (["01/02/1969", "13/02/1969 14:30"], ["1969-02-01", "1969-02-13T14:30:00"]),
        (["1/2/2024 1:05 PM", "1/13/2024"], ["2024-01-02T13:05:00", "2024-01-13"]),
        (["5 Mar 2021"], ["2021-03-05"]),
    ],
)
def test_times_are_exact_in_the_forms_that_people_have(schema, monkeypatch, written, read):
    monkeypatch.setattr(_text_table, "_BLOCK_CHARS", 8)
    options = "decimal: ','" if "+3" in written else ""
    written = [time.replace("1.7", "1,7") if options else time for time in written]
    assert read_times(schema(EVENTS % options, events=events(*written))) == (read or written)


@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("s"), pa.date32()])
def test_parquet_timestamps_are_dates(schema, kind):
    moments = pa.array([datetime.datetime(1950, 5, 13), datetime.datetime(2024, 1, 2)], pa.timestamp("s")).cast(kind)
    pq.write_table(pa.table({"src": [1, 2], "dst": [2, 1], "at": moments}), schema.folder / "events.parquet")
    assert read_times(schema(EVENTS.replace(".csv", ".parquet") % "")) == ["1950-05-13", "2024-01-02"]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (["01/02/2024", "03/04/2024"], "can be read in two ways; set date_format: '%d/%m/%Y'"),
        (["01/02/24"], "is not a date"),
        (["2024-01-01", "2024-02-30"], "line 3, column 'at': '2024-02-30' is not a date"),
        (["2024-01-01", "now"], "'now' is not a date"),
        (["2024-01-01", "1700000000"], "'1700000000' is not a date"),
        (["5", "2024-01-01"], "'2024-01-01' is not a number"),
        (["5", "NULL"], "line 3, column 'at': the time is empty"),
        (["1e30"], "too large"),
        (["1700000000000000000", "0.5"], "must be whole"),
    ],
)
def test_doubtful_times_are_refused_with_the_cause(schema, written, cause):
    assert cause in schema.refuses(EVENTS % "", events=events(*written))


def test_a_date_format_settles_the_order_and_makes_digits_a_date(schema):
    assert read_times(schema(EVENTS % "date_format: '%m/%d/%Y'", events=events("01/02/2024"))) == ["2024-01-02"]
    assert read_times(schema(EVENTS % "date_format: '%Y%m%d'", events=events("20240102"))) == ["2024-01-02"]


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_the_order_of_time_equals_a_lexsort(count):
    rng = np.random.default_rng(count)
    times = rng.choice([NO_TIME, -(2**62), -1, 0, 1, 2**62 - 1], count)
    targets, positions = rng.integers(9, size=count), rng.integers(99, size=count)
    assert _order_by(targets, times, positions).tolist() == np.lexsort((positions, times, targets)).tolist()


def shop(later=0):
    """Nothing after the time 35 is asked about. Each value of `later` writes those rows differently."""
    rng, other = np.random.default_rng(0), np.random.default_rng(later)
    tables = {
        "orders": ["id,user,at,total,shop", *(f"o{i},u{i % 6},{i},{rng.integers(9)},{'ab'[i % 2]}" for i in range(36))],
        "acts": ["user,item,at,how,stars"],
        "similar": ["a,b", *(f"i{a},i{b}" for a in range(8) for b in range(8) if a != b)],
        "task": ["user,at,label", *(f"u{i % 6},{i},{'xyz'[i % 3]}" for i in range(5, 36))],
    }
    for i in range(5 + later):
        at, new = 36 + other.integers(9), other.integers(12)
        tables["orders"].insert(1, f"late{i},u{new},{at},{other.choice(['', '1000'])},c{new}")
        tables["acts"].append(f"u{other.integers(12)},i{new},{at},{other.choice(['buys', 'views'])},{100 * new}")
    tables["acts"] += [f"u{i % 6},i{rng.integers(8)},{i},{('buys', 'views')[i % 2]},{i % 5}" for i in range(36)]
    return {name: " / ".join(lines) for name, lines in tables.items()}


def test_a_task_table_is_split_at_the_times_and_a_node_occurs_at_many(schema):
    data = schema(SHOP, **shop())
    examples = data.examples
    assert splits(data) == {"train": list(range(15)), "valid": list(range(15, 25)), "test": list(range(25, 31))}
    assert [ids(data, "user")[node] for node in examples.nodes] == [f"u{i % 6}" for i in range(5, 36)]
    assert list(map(data.clock.text, examples.times.tolist())) == list(map(str, range(5, 36)))
    assert "similar.csv has no time, so its edges may leak" in schema.cli.warnings


def test_timed_examples_are_split_by_time_unless_the_user_asks_for_a_random_split(schema):
    text = SHOP.replace("split_times: [20, 30]", "")
    assert splits(schema(text, **shop())) == {
        "train": [*range(18)],
        "valid": [*range(18, 24)],
        "test": [*range(24, 31)],
    }
    schema(text, "--random-split", "0.5,0,0.5")
    assert "test example(s) are earlier than the last training example" in schema.cli.warnings


def test_nodes_are_asked_at_their_own_time_or_at_that_of_a_column(schema):
    text = "nodes: {user: {file: users.csv, %s}}\nedges: {e: {file: e.csv, source: user, target: user}}\n"
    text += "examples: {nodes: user, label_column: y, %s}\nsplit_times: [2, 3]"
    for places in (("time_column: at", ""), ("", "time_column: at")):
        data = schema(text % places, users="id,at,y / a,3,0 / b,1,1 / c,2,0 / d,1,", e="src,dst / a,b")
        assert splits(data) == {"train": [1], "valid": [2], "test": [0]}
        assert (data.nodes.features, data.nodes.times is not None) == (None, bool(places[0]))
    assert "but they have none" in schema.refuses(
        text.replace("target: user", "target: user, time_column: 2") % ("", ""), e="a,b,1"
    )


def test_dates_and_numbers_cannot_share_a_clock(schema):
    message = schema.refuses(SHOP, **shop() | {"task": "user,at,label / u1,2020-01-01,x"})
    assert "task.csv, column 'at' holds dates" in message and "holds numbers" in message


def test_statistics_and_vocabularies_come_only_from_rows_that_training_sees(schema):
    data, other = schema(SHOP, **shop()), schema(SHOP, out="other", **shop(later=3))
    assert outline_of(data) == outline_of(other)
    totals = [int(line.split(",")[3]) for line in shop()["orders"].split(" / ") if line.startswith("o")][:20]
    total, shops = data.node_sets["order"].encodings
    assert (total["mean"], total["scale"]) == pytest.approx((np.mean(totals), np.std(totals)))
    assert shops["values"] == ["a", "b"] and rows(data, "order")["late0"][1:] == [0, 0]
    assert next(iter(data.edge_sets.values())).encodings[0]["mean"] == 2


def test_like_keeps_the_encodings_classes_and_order_of_sets(schema):
    first = schema(SHOP, out="first", **shop())
    reordered = SHOP.replace("  user: {}\n  item: {}", "  item: {}\n  user: {}")
    tables = {
        "acts": "how,item,user,at,stars / views,i1,u1,1,4 / hides,i2,u1,2,1",
        "task": "user,at,label / u1,40,z / u1,41,w",
    }
    data = schema(reordered, "--like", schema.folder / "first", **tables)
    assert outline_of(data) == outline_of(first)
    assert (edges(data, "buys"), edges(data, "rev_views")) == ([], [("i1", "u1", "1", [pytest.approx(2**0.5)])])
    assert (data.examples.labels.names, data.examples.labels.values.tolist()) == (("x", "y", "z"), [2, -1])
    assert (
        "lacks the relations ['hides', 'rev_hides']" in schema.cli.warnings and "classes ['w']" in schema.cli.warnings
    )


def test_like_keeps_the_unit_of_the_clock(schema):
    schema(EVENTS % "", out="first", events=events(1700000000000000001))
    assert schema(EVENTS % "", "--like", schema.folder / "first", events=events(5)).clock.ticks_per_unit == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("item", "thing", "has the node types"),
        ("similar:", "near:", "lacks the relation 'near'"),
        (", keys: {user: user}", "", "has the relation 'user' from 'order' to 'user', which this import lacks"),
        ("orders.csv, time_column: at", "orders.csv", "The type 'order' has times in"),
    ],
)
def test_like_refuses_another_graph(schema, importer, old, new, cause):
    schema(SHOP, out="first", **shop())
    assert cause in schema.refuses(SHOP.replace(old, new), "--like", schema.folder / "first")
    assert "has types, times or edge features" in importer.refuses("1,2\n", "--like", schema.folder / "first")


def test_no_prediction_changes_when_later_rows_do(schema):
    cli, run = schema.cli, schema.folder / "run"
    schema(SHOP, **shop())
    cli("train", schema.folder / "out", "--out", run, "--epochs", "1", "--hidden", "8", "--fanouts", "2,2,2")
    assert json.loads((run / "run.json").read_text())["outline"] is not None

    def predictions(**tables):
        schema(SHOP, "--like", run, out="new", **tables)
        cli("predict", run, "--dataset", schema.folder / "new", "--out", schema.folder / "p.csv", "--overwrite")
        return (schema.folder / "p.csv").read_text()

    expected = predictions()
    assert [predictions(**shop(later)) for later in (1, 2)] == [expected] * 2
    assert predictions(orders=shop()["orders"].replace("o34,u4,34,", "o34,u4,34,7")) != expected
