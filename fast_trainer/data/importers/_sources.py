"""Recognises a source and runs its importer."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from fast_trainer.core._errors import InputError
from fast_trainer.data._contents import Contents
from fast_trainer.data._format import staged_dataset, write_contents
from fast_trainer.data._splits import DEFAULT_FRACTIONS, random_splits
from fast_trainer.data.importers._config import ImportConfig
from fast_trainer.data.importers._job import ImportJob
from fast_trainer.data.importers._ogb import is_ogb_folder, read_ogb_by_name, read_ogb_folder
from fast_trainer.data.importers._pyg import read_pyg
from fast_trainer.data.importers._synthetic import read_synthetic

_NAMED_SOURCES: dict[str, Callable[[str, ImportJob], Contents]] = {
    "ogb": read_ogb_by_name,
    "pyg": read_pyg,
    "synthetic": read_synthetic,
}


def import_dataset(source: str, out: Path, config: ImportConfig, overwrite: bool = False) -> list[str]:
    """Writes the dataset folder `out`, and returns notes on how the source was understood."""
    for path in (source, config.root):
        if path is not None and Path(path).exists() and Path(path).resolve().is_relative_to(out.resolve()):
            raise InputError(f"{path} is inside {out}, which the import would replace; choose another --out.")
    with staged_dataset(out, overwrite) as folder:
        job = ImportJob(config, folder / "scratch")
        job.scratch.mkdir()
        contents = _with_splits(_read(source, job), job)
        if contents.graph.num_nodes == 0:
            raise InputError(f"{source} holds no nodes.")
        contents.check()
        write_contents(contents, folder)
        shutil.rmtree(job.scratch)
    return job.notes


def _read(source: str, job: ImportJob) -> Contents:
    scheme, colon, name = source.partition(":")
    if colon and scheme in _NAMED_SOURCES:
        return _NAMED_SOURCES[scheme](name, job)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{source} does not exist, and is not ogb:NAME, pyg:CLASS/NAME or synthetic:NAME.")
    if is_ogb_folder(path):
        return read_ogb_folder(path, job)
    raise InputError(f"{source} is not an OGB folder: it has no raw/edge.csv.gz or raw/data.npz.")


def _with_splits(contents: Contents, job: ImportJob) -> Contents:
    fractions = job.config.random_split
    if fractions is None and (contents.splits or contents.labels is None):
        return contents
    fractions = fractions or DEFAULT_FRACTIONS
    job.notes.append(f"the split is random ({','.join(map(str, fractions))}, seed {job.config.seed})")
    splits = random_splits(contents.labels, contents.num_examples, fractions, job.config.seed)
    return dataclasses.replace(contents, splits=splits)
