"""One random graph, written in every supported form, must give the same edges, features and labels by id."""

import gzip
from dataclasses import dataclass
from functools import partial

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import fast_trainer as ft
from fast_trainer.cli._main import main
from tests.helpers import all_features, named_labels, node_ids, stored_edges
from tests.importers.ogb_folders import write_ogb_folder

FEATURES = ["f0", "f1", "f2"]
NUM_NODES, NUM_EDGES, NUM_SHUFFLES = 14, 30, 3
ID_KINDS = {
    "words": lambda random: [f"n{number}" for number in random.permutation(NUM_NODES)],
    "from 0": lambda random: list(map(str, range(NUM_NODES))),
    "from 1": lambda random: list(map(str, range(1, NUM_NODES + 1))),
    "sparse": lambda random: list(map(str, random.choice(900, NUM_NODES, replace=False) + 20)),
}


@dataclass
class Sample:
    """A sample is a random directed graph with an isolated node, and a folder to write it in."""

    nodes: pd.DataFrame
    edges: pd.DataFrame
    folder: object
    random: np.random.Generator | None
    """This shuffles rows and columns. Without it, they keep their plain order."""

    @classmethod
    def draw(cls, seed, id_kind, folder, shuffles):
        random = np.random.default_rng(seed)
        ids = np.array(ID_KINDS[id_kind](random))
        nodes = pd.DataFrame(random.integers(-40, 40, (NUM_NODES, 3)) / 4 + 0.125, columns=FEATURES)
        nodes.insert(0, "id", ids)
        nodes["kind"] = random.permutation(np.arange(NUM_NODES) % 3)
        linked = random.permutation(ids)[1:]
        sources, targets = np.divmod(random.choice(len(linked) ** 2, NUM_EDGES, replace=False), len(linked))
        edges = pd.DataFrame({"source": linked[sources], "target": linked[targets]})
        edges["amount"] = random.integers(1, 9, NUM_EDGES) + 0.5
        return cls(nodes, edges, folder, random if shuffles else None)

    def rows(self, table):
        return table if self.random is None else table.iloc[self.random.permutation(len(table))]

    def mixed(self, table):
        return table if self.random is None else self.rows(table).iloc[:, self.random.permutation(table.shape[1])]

    def csv(self, name, table, **options):
        table.to_csv(self.folder / name, index=False, **options)
        return self.folder / name

    def numbered_edges(self):
        number_of = pd.Series(range(NUM_NODES), self.nodes["id"])
        edges = self.rows(self.edges)
        return np.column_stack([number_of[edges["source"]], number_of[edges["target"]]])

    def adjacency(self):
        return scipy.sparse.coo_matrix((np.ones(NUM_EDGES), self.numbered_edges().T), (NUM_NODES, NUM_NODES))


def tables(suffix, write, sample):
    paths = [sample.folder / f"{name}.{suffix}" for name in ("edges", "nodes")]
    for path, table in zip(paths, (sample.edges, sample.nodes), strict=True):
        write(sample.mixed(table), path, index=False)
    return [paths[0], "--nodes", paths[1], "--label-column", "kind"]


def headerless(sample):
    edges = sample.csv("edges.txt", sample.rows(sample.edges)[["source", "target"]], sep=" ", header=False)
    nodes = sample.csv("nodes.txt", sample.rows(sample.nodes), sep=" ", header=False)
    return [edges, "--nodes", nodes, "--label-column", "-1"]


def headers(edge_names, node_names, sample):
    edges = sample.edges.assign(amount="KNOWS").set_axis(edge_names, axis=1)
    if "relation" in edge_names:
        edges = edges.iloc[:, [0, 2, 1]]
    edges = sample.csv("edges.csv", sample.mixed(edges))
    nodes = sample.csv("nodes.csv", sample.mixed(sample.nodes.rename(columns=node_names)))
    return [edges, "--nodes", nodes, "--label-column", node_names.get("kind", "kind")]


def keyed_files(sample):
    features = sample.csv("features.csv", sample.mixed(sample.nodes[["id", *FEATURES]]))
    labels = sample.csv("labels.csv", sample.mixed(sample.nodes[["id", "kind"]].rename(columns={"kind": "label"})))
    return ["--features", features, "--labels", labels]


def separate_files(sample):
    return [sample.csv("edges.csv", sample.mixed(sample.edges)), *keyed_files(sample)]


def nodes_and_labels(sample):
    nodes = sample.csv("nodes.csv", sample.mixed(sample.nodes[["id", *FEATURES]]))
    return [sample.csv("edges.csv", sample.mixed(sample.edges)), "--nodes", nodes, *keyed_files(sample)[2:]]


def networkx_file(suffix, write, sample):
    graph = networkx.DiGraph()
    for node in sample.mixed(sample.nodes).to_dict("records"):
        # networkx writes only text attributes to Pajek.
        graph.add_node(node.pop("id"), **{name: str(v) if suffix == "net" else v for name, v in node.items()})
    graph.add_edges_from(sample.rows(sample.edges)[["source", "target"]].to_numpy().tolist())
    write(graph, sample.folder / f"graph.{suffix}")
    return [sample.folder / f"graph.{suffix}", "--label-column", "kind"]


def matrix_market(sample):
    with gzip.open(sample.folder / "graph.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, sample.adjacency())
    nodes = sample.csv("nodes.csv", sample.mixed(sample.nodes))
    return [sample.folder / "graph.mtx.gz", "--nodes", nodes, "--label-column", "kind"]


def matlab(sample):
    x, y = sample.nodes[FEATURES].to_numpy(), sample.nodes[["kind"]].to_numpy()
    scipy.io.savemat(sample.folder / "graph.mat", {"Network": sample.adjacency(), "Attributes": x, "Label": y})
    return [sample.folder / "graph.mat"]


def npz(is_csr, sample):
    csr = sample.adjacency().tocsr()
    edges = {f"adj_{part}": getattr(csr, part) for part in ("indptr", "indices", "data", "shape")}
    edges = edges if is_csr else {"edge_index": sample.numbered_edges().T}
    np.savez(sample.folder / "graph.npz", x=sample.nodes[FEATURES], y=sample.nodes["kind"], **edges)
    return [sample.folder / "graph.npz"]


def ogb(binary, sample):
    arrays = {
        "edge": sample.numbered_edges(),
        "node-feat": sample.nodes[FEATURES],
        "node-label": sample.nodes[["kind"]],
        "num-node-list": [[NUM_NODES]],
        "num-edge-list": [[NUM_EDGES]],
    }
    return [write_ogb_folder(sample.folder / "ogb", binary, **arrays)]


FORMS = {
    "csv": partial(tables, "csv", pd.DataFrame.to_csv),
    "tsv": partial(tables, "tsv", partial(pd.DataFrame.to_csv, sep="\t")),
    "whitespace": partial(tables, "txt", partial(pd.DataFrame.to_csv, sep=" ")),
    "gzip": partial(tables, "csv.gz", pd.DataFrame.to_csv),
    "parquet": partial(tables, "parquet", pd.DataFrame.to_parquet),
    "xlsx": partial(tables, "xlsx", partial(pd.DataFrame.to_excel, engine="openpyxl")),
    "headerless": headerless,
    "neo4j": partial(headers, [":START_ID", ":END_ID", ":TYPE"], {"id": "personId:ID", "kind": ":LABEL"}),
    "head-relation-tail": partial(headers, ["head", "tail", "relation"], {}),
    "subject-relation-object": partial(headers, ["subject", "object", "relation"], {}),
    "separate-files": separate_files,
    "nodes-and-labels": nodes_and_labels,
    "graphml": partial(networkx_file, "graphml", networkx.write_graphml),
    "gml": partial(networkx_file, "gml", networkx.write_gml),
    "pajek": partial(networkx_file, "net", networkx.write_pajek),
    "matrix-market": matrix_market,
    "matlab": matlab,
    "npz-csr": partial(npz, True),
    "npz-edges": partial(npz, False),
    "ogb-text": partial(ogb, False),
    "ogb-binary": partial(ogb, True),
}
# These forms have no ids of their own, and number the nodes.
NUMBERED = {"matrix-market": "from 1", "matlab": "from 1"} | {f: "from 0" for f in FORMS if f[:3] in ("npz", "ogb")}


def feature_order(sample, dataset):
    """Returns the features' names as they are stored, which is the order of the file's columns."""
    if encodings := dataset._data.nodes.encodings:
        names = [encoding["column"] for encoding in encodings]
        return FEATURES if names == ["1", "2", "3"] else names
    path = sample.folder / "features.csv"
    return [name for name in pd.read_csv(path) if name != "id"] if "--features" in sample.arguments else FEATURES


def check(sample, dataset):
    ids = node_ids(dataset) if dataset._data.nodes.ids else list(map(str, range(dataset.num_nodes)))
    assert sorted(ids) == sorted(sample.nodes["id"])
    edges = sorted((ids[source], ids[target]) for source, target in stored_edges(dataset))
    assert edges == sorted(zip(sample.edges["source"], sample.edges["target"], strict=True))
    wanted, order = sample.nodes.set_index("id").loc[ids], feature_order(sample, dataset)
    assert sorted(order) == FEATURES
    assert all_features(dataset).tolist() == wanted[order].to_numpy().tolist()
    assert named_labels(dataset) == list(map(str, wanted["kind"]))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_graph_or_a_refusal(form, tmp_path, capsys):
    for kind_number, id_kind in enumerate([NUMBERED[form]] if form in NUMBERED else ID_KINDS):
        for shuffle in range(NUM_SHUFFLES + 1):
            folder = tmp_path / f"{kind_number}-{shuffle}"
            folder.mkdir()
            sample = Sample.draw([kind_number, shuffle], id_kind, folder, shuffles=shuffle > 0)
            sample.arguments = list(map(str, FORMS[form](sample)))
            status = main(["import", *sample.arguments, "--no-standardize", "--out", str(folder / "out")])
            message = capsys.readouterr().err
            # The plain order must be accepted, so that refusing everything cannot pass.
            assert status in ((0, 2) if shuffle else (0,)), f"ids {id_kind}: {message}"
            if status == 0:
                check(sample, ft.Dataset.open(folder / "out"))
            else:
                assert not (folder / "out").exists()
