"""Which rows of each node type a rank holds, and which it has to fetch."""

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.data._graph_data import GraphData
from fast_trainer.sampling._workload import Workload


def divided_sets(data: GraphData) -> list[str]:
    """The node types whose rows are divided among the parts. Every rank works out the others' stand-ins itself.

    A plain graph's stand-in is divided like features, so that its traffic can be studied without any.
    """
    return [name for name, nodes in data.node_sets.items() if nodes.features is not None or data.is_plain]


def fetched_sets(workload: Workload) -> dict[str, RangePartitionBook]:
    """The node types of which other ranks hold rows, each with the range of every rank."""
    names = divided_sets(workload.data) if workload.fetches else ()
    return {name: workload.data.node_sets[name].book.merged(workload.num_ranks) for name in names}


def own_parts(workload: Workload, name: str) -> range:
    """The parts of a node type whose rows this rank holds."""
    book = workload.data.node_sets[name].book
    return book.parts_of(workload.rank, workload.num_ranks) if name in fetched_sets(workload) else range(len(book))


def own_nodes(workload: Workload, name: str) -> slice:
    parts, offsets = own_parts(workload, name), workload.data.node_sets[name].book.offsets
    return slice(offsets[parts.start], offsets[parts.stop])
