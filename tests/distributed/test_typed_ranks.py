"""Several ranks on graphs with types, times and edge features."""

import json
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fast_trainer as ft
from fast_trainer.distributed._exchange import Channel
from tests.helpers import partitioned, read_metrics
from tests.ranks import own_copy, place, refusal

KINDS = ["typed", "timed", "task table", "one type"]
CACHES = ["none", "degree", "halo", "paths", "random-walk", "simulation", "vip", "lookahead"]
TRAFFIC = ("local_rows", "cached_rows", "remote_rows", "remote_bytes")
SMALL = {"fanouts": [3, 2], "hidden": 8, "dropout": 0, "batch_size": 24, "epochs": 2, "progress": False}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    # The ranks import this module, and would take seconds to import PyG.
    from tests.partition.typed_kinds import graph_of

    folder = tmp_path_factory.mktemp("typed-ranks")
    for kind in KINDS:
        partitioned(graph_of(kind), folder / kind, 4, strategy="random")
    return folder


def by_type(values):
    return values if isinstance(values, dict) else {"node": values}


def checker(path):
    inputs = ft.Dataset.open(path)._data.model_inputs

    def has_its_rows(batch):
        x, n_id = by_type(batch.x), by_type(batch.n_id)
        return all(np.array_equal(x[name], table.take(n_id[name].numpy())) for name, table in inputs.items())

    return has_its_rows


def traffic_of_each_cache(path):
    found, has_its_rows = [], checker(path)
    for number, cache in enumerate(CACHES):
        options = {"cache": cache, "cache_window": 3, "prefetch": 2 * (number % 2), "device_fraction": number % 3 / 2}
        loader = ft.Loader(own_copy(path), "train", [3, 2], 16, seed=5, **options)
        assert all(map(has_its_rows, [*loader, *loader]))
        traffic = loader._stream.meter.take().traffic
        found.append([traffic[name] for name in TRAFFIC])
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_cache_gives_the_right_rows_and_moves_what_simulate_predicts(cli, on_ranks, parts, kind):
    flags = ("--fanouts", "3,2", "--batch-size", 16, "--epochs", 2, "--seed", 5, "--ranks", 2, "--cache-window", 3)
    flags += ("--cache", ",".join([*CACHES, "oracle"]), *(("--neighbours", "uniform") if kind != "typed" else ()))
    *predicted, oracle = json.loads(cli("simulate", parts / kind, *flags, "--json"))
    counted = np.sum(on_ranks(2, traffic_of_each_cache, parts / kind), axis=0)
    assert counted.tolist() == [[row[name] for name in TRAFFIC] for row in predicted]
    assert 0 < oracle["remote_bytes"] <= min(row["remote_bytes"] for row in predicted[:-1])
    assert oracle["local_rows"] == predicted[0]["local_rows"]


def messages_and_rows(path):
    loader = ft.Loader(own_copy(path), "train", [3, 2], 16, cache="none", prefetch=0)
    with mock.patch.object(Channel, "start", autospec=True, side_effect=Channel.start) as start:
        batches = list(loader)
    sets, remote = loader._dataset._data.node_sets, []
    for batch in batches:
        for name in ("author", "paper"):
            nodes = batch.n_id[name].numpy()
            remote.append(nodes[sets[name].book.merged(2).owners(nodes) != place()[0]])
    counts = sum(len(np.unique(nodes)) for nodes in remote), sum(map(len, remote))
    return start.call_count / len(batches), loader._stream.meter.take().traffic["remote_rows"], *counts


def test_all_types_share_one_exchange_and_a_repeated_row_travels_once(on_ranks, parts):
    for messages, fetched, distinct, used in on_ranks(2, messages_and_rows, parts / "task table"):
        # As for a plain graph: the counts, the ids and the rows.
        assert messages == 3 and fetched == distinct < used


def leave_early(path):
    """Only the papers' cache looks ahead, since the authors' holds all that it could."""
    fanouts = {key: [3, 3] if key[1] == "cites" else [0, 0] for key in ft.Dataset.open(path).edge_types}
    results = []
    for each in (fanouts, [3, 2]):
        loader = ft.Loader(own_copy(path), "train", each, 4, cache="lookahead", cache_window=5)
        results += [all(map(checker(path), islice(loader, stop))) for stop in (1, 7, None, 16, None)]
    message = refusal(list, loader, kind=ft.TrainingError) if place()[0] == 0 else next(iter(loader)) and ""
    return all(results), message[:20], all(map(checker(path), loader))


def test_passes_may_be_left_early(on_ranks, parts):
    assert on_ranks(2, leave_early, parts / "typed") == [(True, "Rank 1 left its pass", True), (True, "", True)]


class SeedsAlone(nn.Module):
    """A user's model, for which `train` and `simulate` must choose the same defaults."""

    def __init__(self, in_channels, hidden_channels, out_channels, num_layers):
        super().__init__()
        self.output = nn.Linear(in_channels["paper"], out_channels)

    def forward(self, x, blocks):
        return self.output(x["paper"][: blocks[-1]["paper", "cites", "paper"].num_dst])


def trained(path, options, out=None, model=None):
    torch.manual_seed(0)
    trainer = ft.Trainer(own_copy(path), model and model(), ft.TrainConfig(**SMALL | options, device="cpu"), out)
    summary = trainer.fit()
    return trainer.model.state_dict(), summary


def assert_two_ranks_equal_one(on_ranks, path, options, out=None, model=None):
    expected, scores = trained(path, options, None, model)
    for weights, summary in on_ranks(2, trained, path, options, out, model):
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
        for split in ("valid", "test"):
            assert summary[split] == pytest.approx(scores[split], abs=1e-4)
    return expected


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("typed", {}),
        ("timed", {"model": "gat", "cache": "lookahead"}),
        ("task table", {"freeze_at": "12"}),
        ("task table", {"freeze_at": "12", "model": f"{__name__}:SeedsAlone"}),
        ("one type", {"cache": "none"}),
    ],
)
def test_two_ranks_equal_one_and_move_what_simulate_predicts(cli, on_ranks, parts, tmp_path, kind, options):
    assert_two_ranks_equal_one(on_ranks, parts / kind, options, tmp_path / "run")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--fanouts", "3,2", "--batch-size", 24, "--epochs", 2, "--ranks", 2]
    (predicted,) = json.loads(cli("simulate", parts / kind, *flags, "--json"))
    for name in TRAFFIC:
        assert sum(epoch[name] for epoch in read_metrics(tmp_path / "run")) == predicted[name]


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Only two users of part 0 have a tag. Nothing leads from a log to a user. Part 1 has few training users."""
    from torch_geometric.data import HeteroData

    folder, data, users = tmp_path_factory.mktemp("lopsided"), HeteroData(), torch.arange(40)
    generator = torch.Generator().manual_seed(0)
    for name, count in (("user", 40), ("tag", 2), ("log", 4)):
        data[name].x = torch.randn(count, 3, generator=generator)
    data["user"].y = users % 2
    data["user"].train_mask, data["user"].val_mask, data["user"].test_mask = users < 22, users // 2 == 11, users >= 24
    data["user", "knows", "user"].edge_index = torch.stack([users ^ 1, users])
    data["tag", "marks", "user"].edge_index = torch.tensor([[0, 1], [0, 1]])
    data["user", "causes", "log"].edge_index = torch.stack([users, users % 4])
    rows = (
        [f"user,{user},{user // 20}" for user in range(40)] + ["tag,0,0", "tag,1,1"] + [f"log,{n},1" for n in range(4)]
    )
    (folder / "parts.csv").write_text("\n".join(["type,id,part", *rows]))
    partitioned(ft.Dataset.from_pyg(data), folder / "parts", 2, assignment=str(folder / "parts.csv"))
    return folder / "parts"


class SkipsEmptyRelations(nn.Module):
    """A layer for each relation, which gets no gradient in a step that has none of its edges."""

    def __init__(self):
        super().__init__()
        self.own = nn.Linear(3, 2)
        self.relations = nn.ModuleDict({name: nn.Linear(3, 2) for name in ("knows", "marks", "causes")})

    def forward(self, x, blocks):
        out = self.own(x["user"][: blocks[-1]["user", "knows", "user"].num_dst])
        for (source, name, target), block in blocks[-1].items():
            if target == "user" and len(block.indices):
                destinations = torch.repeat_interleave(block.indptr.diff())
                out = out.index_add(0, destinations, self.relations[name](x[source][block.indices]))
        return out


class SkipsEmptyBatches(SkipsEmptyRelations):
    """On a rank without examples, no weight at all gets a gradient."""

    def forward(self, x, blocks):
        return super().forward(x, blocks) if len(x["user"]) else x["user"].new_zeros(0, 2)


@pytest.mark.parametrize(
    "options", [{"model": "sage"}, {"model": "gat", "fanouts": {"knows": [0, 0], "marks": [1, 1], "causes": [2, 2]}}]
)
def test_a_relation_that_one_rank_samples_and_one_that_never_reaches_the_seeds(on_ranks, lopsided, options):
    assert_two_ranks_equal_one(on_ranks, lopsided, options | {"batch_size": 4, "weight_decay": 0.01})


@pytest.mark.parametrize("model", [SkipsEmptyRelations, SkipsEmptyBatches])
def test_a_model_of_ones_own_whose_weights_get_no_gradient_on_some_or_all_ranks(on_ranks, lopsided, model):
    options = {"batch_size": 4, "weight_decay": 0.01, "select_by": "loss"}
    weights = assert_two_ranks_equal_one(on_ranks, lopsided, options, model=model)
    torch.manual_seed(0)
    changed = {name for name, first in model().state_dict().items() if not torch.equal(first, weights[name])}
    assert "relations.marks.weight" in changed and "relations.causes.weight" not in changed
