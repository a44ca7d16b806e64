"""SALIENT's folder of `torch.save` files, and SALIENT++'s partitioned one."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import as_numpy, whole_numbers
from fast_trainer.data._features import Features, check_table
from fast_trainer.data._from_memory import graph_from_csr
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import labels_from_array
from fast_trainer.data._splits import checked_splits, select
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._torch_file import load_torch_file, split_dict


def is_salient_folder(folder: Path) -> bool:
    return (folder / "rowptr.pt").is_file()


def read_salient(folder: Path, job: ImportJob) -> GraphData:
    indptr, indices = (load_torch_file(folder / name, required=True) for name in ("rowptr.pt", "col.pt"))
    try:
        graph = job.sorted_copy(graph_from_csr(indptr, indices, None))
    except InputError as error:
        raise InputError(f"{folder / 'rowptr.pt'} and col.pt are not a graph: {error}") from error
    count = graph.num_nodes
    x, y, splits = (load_torch_file(folder / name) for name in ("x.pt", "y.pt", "split_idx.pt"))
    splits = {} if splits is None else split_dict(splits, folder / "split_idx.pt")
    x_name = str(folder / "x.pt")
    data = GraphData.plain(
        graph,
        None if x is None else job.features.write_array(as_numpy(x, x_name), count, x_name),
        None if y is None else labels_from_array(y, count, str(folder / "y.pt"), job.config.task),
        checked_splits(
            splits if any(nodes.size for nodes in splits.values()) else _joined(folder, count) or splits, count
        ),
    )
    if x is not None or not any((folder / name).exists() for name in ("part_offsets.pt", "num_parts.pt", "x0.pt")):
        return data
    book = _book(folder, count)
    job.notes.append(f"the folder's {len(book)} part(s) are kept, and ids are the node numbers in its files")
    return data.with_nodes(features=_features(folder, book, job), parts=book, original_index=np.arange(count))


def _book(folder: Path, count: int) -> RangePartitionBook:
    path = folder / "part_offsets.pt"
    offsets = whole_numbers(as_numpy(load_torch_file(path, required=True), str(path)), str(path)).tolist()
    if len(offsets) < 2 or offsets != sorted(offsets) or (offsets[0], offsets[-1]) != (0, count):
        raise InputError(f"{path} holds {shown(offsets)}, but must ascend from 0 to the number of nodes, {count:,}.")
    stated = load_torch_file(folder / "num_parts.pt")
    if stated is not None and as_numpy(stated, "num_parts.pt").reshape(-1).tolist() != [len(offsets) - 1]:
        raise InputError(f"{path} has {len(offsets) - 1} parts, but num_parts.pt says {shown(stated)}.")
    return RangePartitionBook(tuple(offsets))


def _features(folder: Path, book: RangePartitionBook, job: ImportJob) -> Features | None:
    paths = [folder / f"x{part}.pt" for part in range(len(book))]
    if absent := [path for path in paths if not path.is_file()]:
        raise InputError(f"{absent[0]} is missing; copy the features of all {len(book)} parts into this folder.")
    written = {}
    for part, (path, size) in enumerate(zip(paths, book.sizes, strict=True)):
        rows = check_table(as_numpy(load_torch_file(path), str(path)), size, str(path))
        writer = replace(job.features, path=job.scratch / f"features-{part}.npy")
        if size:
            written[part] = writer.write_array(rows, size, str(path))
    if len({features and (features.width, features.dtype) for features in written.values()}) > 1:
        raise InputError(f"The parts' features in {folder} differ in width or type; take them from one partitioning.")
    if (first := next(iter(written.values()), None)) is None:
        return None
    arrays = [own.part(0) if (own := written.get(part)) else first.part(0)[:0].copy() for part in range(len(book))]
    return Features(arrays, book, first.width, first.dtype)


def _joined(folder: Path, count: int) -> dict[str, np.ndarray]:
    """Joins the splits that SALIENT++ keeps for each part. They hold the graph's node numbers, not the part's."""
    path = folder / "split_idx_parts.pt"
    by_part = load_torch_file(path)
    if not isinstance(by_part, dict | None):
        raise InputError(f"{path} must hold a dict of splits for each part's number.")
    pieces: dict[str, list[np.ndarray]] = {}
    for part, splits in (by_part or {}).items():
        book = _book(folder, count)
        for name, selection in split_dict(splits, f"{path}, part {shown(part)},").items():
            nodes = select(selection, count, f"{path}: {shown(name)}")
            if len(strays := nodes[book.owners(nodes) != part]):
                raise InputError(
                    f"{path} lists node {strays[0]} for part {shown(part)}, which part_offsets.pt does not give it; "
                    "take both files from one partitioning."
                )
            pieces.setdefault(name, []).append(nodes)
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}
