"""Rows that come after every example's time change no prediction, whatever they hold and wherever they stand."""

import csv
import random

import pyarrow.parquet
import pytest

SCHEMA = """
nodes:
  user: {file: users.csv, id_column: id, time_column: joined}
  shop: {}
  order: {file: orders.csv, id_column: id, time_column: placed, keys: {user: user}}
edges:
  pays: {file: payments.csv, source: user, target: shop, source_column: user, target_column: shop, time_column: at}
examples: {nodes: user, file: task.csv, id_column: user, time_column: at, label_column: label, split_column: split}
"""
LAST_EXAMPLE, END, USERS = 60, 100, 20
HEADERS = {
    "users": ["id", "age", "plan", "joined"],
    "orders": ["id", "user", "total", "kind", "placed"],
    "payments": ["user", "shop", "amount", "at"],
    "task": ["user", "label", "split", "at"],
}


def rows_between(draw, first, last, prefix, users, scale=1):
    """Rows of each table with times in a range. A large `scale` brings outliers, and new categories and shops."""

    def time():
        return draw.randint(first, last)

    def word(stem):
        return f"{stem}{draw.randrange(3 * scale)}"

    new_users = [[f"{prefix}u{k}", draw.gauss(40, 10 * scale), word("plan"), time()] for k in range(USERS)]
    users = users + [row[0] for row in new_users]
    orders = [[f"{prefix}o{k}", draw.choice(users), draw.gauss(9, scale), word("kind"), time()] for k in range(150)]
    payments = [[draw.choice(users), word("shop"), draw.gauss(0, scale), time()] for _ in range(150)]
    return {"users": new_users, "orders": orders, "payments": payments}


def write_tables(folder, past, draw, scale):
    """The past keeps its order. The future's rows go anywhere between, so they renumber the nodes and the edges."""
    future = rows_between(draw, LAST_EXAMPLE + 1, END * scale, "late", [row[0] for row in past["users"]], scale)
    folder.mkdir()
    (folder / "schema.yaml").write_text(SCHEMA)
    for name, header in HEADERS.items():
        rows = list(past[name])
        for row in future.get(name, [])[: None if name == "users" else 50 * scale]:
            rows.insert(draw.randint(0, len(rows)), row)
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return folder / "schema.yaml"


def predictions(cli, run, dataset):
    cli("predict", run, "--dataset", dataset, "--out", dataset.with_suffix(".parquet"), "--overwrite")
    return pyarrow.parquet.read_table(dataset.with_suffix(".parquet")).to_pydict()


@pytest.mark.parametrize(("seed", "model", "neighbours"), [(0, "sage", "latest"), (1, "gat", "uniform")])
def test_changed_and_appended_later_rows_change_no_prediction(cli, tmp_path, seed, model, neighbours):
    draw, run = random.Random(seed), tmp_path / "run"
    past = rows_between(draw, 0, LAST_EXAMPLE, "", [])
    splits = {LAST_EXAMPLE - 20: "train", LAST_EXAMPLE - 10: "valid", LAST_EXAMPLE: "test"}
    past["task"] = [[f"u{k}", k % 2, split, time] for time, split in splits.items() for k in range(USERS)]
    options = ["--model", model, "--neighbours", neighbours, "--fanouts", "3,3,2", "--hidden", 8, "--epochs", 1]
    cli("import", write_tables(tmp_path / "first", past, draw, 1), "--out", tmp_path / "data")
    cli("train", tmp_path / "data", "--out", run, *options)
    expected = predictions(cli, run, tmp_path / "data")
    assert list(zip(expected["id"], expected["time"], strict=True)) == [(row[0], str(row[3])) for row in past["task"]]
    assert len(set(expected["score_1"])) > 2 * USERS

    for scale in (2, 3):
        schema = write_tables(tmp_path / f"later-{scale}", past, draw, scale)
        cli("import", schema, "--like", run, "--out", tmp_path / f"data-{scale}")
        assert predictions(cli, run, tmp_path / f"data-{scale}") == expected

    # Nor does training see them: its statistics, categories and time scales come from the past.
    cli("import", schema, "--out", tmp_path / "afresh")
    cli("train", tmp_path / "afresh", "--out", tmp_path / "again", *options)
    assert predictions(cli, tmp_path / "again", tmp_path / "afresh") == expected

    # The control: a payment at the last examples' own time is seen.
    past["payments"].append(["u0", "shop0", 50.0, LAST_EXAMPLE])
    cli("import", write_tables(tmp_path / "seen", past, draw, 1), "--like", run, "--out", tmp_path / "control")
    changed = predictions(cli, run, tmp_path / "control")["score_1"]
    assert changed[: 2 * USERS] == expected["score_1"][: 2 * USERS]
    assert changed[2 * USERS] != expected["score_1"][2 * USERS]


def test_without_times_learned_rows_follow_their_ids_into_another_import(cli, tmp_path):
    draw, run = random.Random(0), tmp_path / "run"
    rows = [(f"u{draw.randrange(30)}", f"s{draw.randrange(8)}") for _ in range(90)]
    (tmp_path / "users.csv").write_text("id,x,label\n" + "".join(f"u{k},{k % 7},{k % 2}\n" for k in range(31)))
    (tmp_path / "schema.yaml").write_text(
        "nodes: {user: {file: users.csv, id_column: id}, shop: {}}\n"
        "edges: {visits: {file: visits.csv, source: user, target: shop, source_column: user, target_column: shop}}\n"
        "examples: {nodes: user, label_column: label, random_split: [0.6, 0.2, 0.2]}\n"
    )

    def import_visits(rows, out, *flags):
        (tmp_path / "visits.csv").write_text("user,shop\n" + "".join(f"{user},{shop}\n" for user, shop in rows))
        cli("import", tmp_path / "schema.yaml", "--out", tmp_path / out, *flags)

    import_visits(rows, "data")
    cli("train", tmp_path / "data", "--out", run, "--fanouts", "-1,-1", "--hidden", 8, "--epochs", 2, "--lr", 0.1)
    expected = predictions(cli, run, tmp_path / "data")["score_1"]
    import_visits([("u30", "new"), *rows[::-1]], "other", "--like", run)
    assert predictions(cli, run, tmp_path / "other")["score_1"][:30] == pytest.approx(expected[:30], abs=1e-6)
    assert "has 1 new node" in cli.warnings
